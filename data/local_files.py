"""Read one local file, by the kind that its extension names."""

from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TextIO

from ..runtime.system.errors import HotcoldError, first_line
from .columns import documents
from .csv_records import csv_rows
from .decoding import CHUNK, NOT_TEXT, open_text
from .json_records import json_values
from .reading import NoTextError, Reading
from .records import Document

MIN_PASSAGE, MAX_PASSAGE = 2000, 4000
PLAIN_TEXT = (
    ".txt .text .md .markdown .rst .tex .org .adoc .log .html .xml .css .yaml .yml .toml .sql .sh "
    ".py .c .h .cc .cpp .hpp .cu .cs .go .rs .java .kt .scala .swift .js .jsx .ts .tsx .rb .php "
    ".pl .lua .r .jl .hs"
)
RECORD_READERS: dict[str, Callable[[TextIO, Reading], Iterator[object]]] = {
    ".json": lambda text, _: json_values(text, open_arrays=True),
    ".jsonl": lambda text, _: json_values(text, open_arrays=False),
    ".ndjson": lambda text, _: json_values(text, open_arrays=False),
    ".csv": csv_rows,
    ".tsv": lambda text, reading: csv_rows(text, reading, "\t"),
}
SUPPORTED = {"", ".parquet", *RECORD_READERS, *PLAIN_TEXT.split()}
NOT_PLAIN_TEXT = ".pdf .doc .docx .odt .rtf .epub .xls .xlsx .ods .png .jpg .jpeg .gif .arrow"
UNSUPPORTED = {*NOT_PLAIN_TEXT.split(), ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z"}


class EmptyFileError(NoTextError):
    """Nothing is lost by skipping it."""


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return kind_of(path) in (".parquet", *RECORD_READERS)


def check_kind(path: Path) -> None:
    if kind_of(path) in UNSUPPORTED:
        raise NoTextError(NOT_TEXT)


def check_file(path: Path, encoding: str | None) -> None:
    if not path.is_file():
        raise HotcoldError("not a regular file; save the data to a file first")
    check_kind(path)
    if kind_of(path) == ".parquet" and path.stat().st_size:
        return
    with open_text(path, Reading(path.name, encoding=encoding, quiet=True)) as text:
        start = next(filter(str.strip, iter(lambda: text.read(CHUNK), "")), "")
    if not start:
        raise EmptyFileError("the file is empty; give one that holds some text")
    if start.startswith("{\\rtf"):
        raise NoTextError(NOT_TEXT)


def read_file(path: Path, reading: Reading) -> Iterator[Document]:
    if is_table(path):
        yield from documents(table_values(path, reading), reading)
        return
    if reading.columns:
        reading.tell("no columns", "plain text has no columns, so all of it is read")
    with open_text(path, reading) as text:
        yield from _passages(text)


def table_values(path: Path, reading: Reading) -> Generator[object, None, None]:
    if kind_of(path) == ".parquet":
        yield from _parquet_rows(path)
        return
    with open_text(path, reading) as text:
        yield from RECORD_READERS[kind_of(path)](text, reading)


def _passages(text: TextIO) -> Iterator[str]:
    """The `datasets` text loader gives single lines or paragraphs, of any length."""
    buffer = ""
    while len(buffer := buffer + text.read(MAX_PASSAGE + 1 - len(buffer))) > MAX_PASSAGE:
        ends = (buffer.rfind(mark, MIN_PASSAGE, MAX_PASSAGE) + 1 for mark in "\n ")
        end = next(filter(None, ends), MAX_PASSAGE)
        yield buffer[:end]
        buffer = buffer[end:]
    yield buffer


def _parquet_rows(path: Path) -> Iterator[object]:
    """Leaving the `datasets` loader early can abort Python at exit: its threads read on."""
    import pyarrow as pa  # not part of the install that only runs bundles
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as file:
            table = pq.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
            for batch in table.iter_batches(batch_size=64, use_threads=False):
                yield from batch.to_pylist()
    except (OSError, ValueError, pa.ArrowException) as error:
        raise HotcoldError(
            f"damaged Parquet file ({first_line(error)}); download or export it again"
        ) from error
