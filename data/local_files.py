"""Read one local file, by the kind that its extension names."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from ..runtime.errors import HotcoldError, first_line
from .csv_records import csv_rows
from .decoding import CHUNK, NOT_TEXT, open_text
from .json_records import json_values
from .records import Document, NoTextError, documents

MIN_PASSAGE, MAX_PASSAGE = 2000, 4000
PLAIN_TEXT = (
    ".txt .text .md .markdown .rst .tex .org .adoc .log .html .xml .css .yaml .yml .toml .sql .sh "
    ".py .c .h .cc .cpp .hpp .cu .cs .go .rs .java .kt .scala .swift .js .jsx .ts .tsx .rb .php "
    ".pl .lua .r .jl .hs"
)
RECORD_READERS: dict[str, Callable[[TextIO], Iterator[object]]] = {
    ".json": lambda text: json_values(text, open_arrays=True),
    ".jsonl": lambda text: json_values(text, open_arrays=False),
    ".ndjson": lambda text: json_values(text, open_arrays=False),
    ".csv": csv_rows,
    ".tsv": csv_rows,
}
SUPPORTED = {"", ".parquet", *RECORD_READERS, *PLAIN_TEXT.split()}
NOT_PLAIN_TEXT = ".pdf .doc .docx .odt .rtf .epub .xls .xlsx .ods .png .jpg .jpeg .gif .arrow"
UNSUPPORTED = {*NOT_PLAIN_TEXT.split(), ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z"}


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_file(path: Path) -> None:
    if not path.is_file():
        raise HotcoldError("not a regular file; save the data to a file first")
    if kind_of(path) in UNSUPPORTED:
        raise NoTextError(NOT_TEXT)
    if kind_of(path) == ".parquet" and path.stat().st_size:
        return
    with open_text(path) as text:
        if all(chunk.isspace() for chunk in iter(lambda: text.read(CHUNK), "")):
            raise NoTextError("the file is empty; give one that holds some text")


def read_file(path: Path) -> Iterator[Document]:
    if kind_of(path) == ".parquet":
        yield from documents(_parquet_rows(path))
        return
    with open_text(path) as text:
        reader = RECORD_READERS.get(kind_of(path))
        yield from documents(reader(text)) if reader else _passages(text)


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
    try:
        with pa.OSFile(str(path)) as file:
            table = pq.ParquetFile(file, buffer_size=CHUNK, pre_buffer=False)
            for batch in table.iter_batches(batch_size=64, use_threads=False):
                yield from batch.to_pylist()
    except (OSError, ValueError, pa.ArrowException) as error:
        raise HotcoldError(
            f"damaged Parquet file ({first_line(error)}); download or export it again"
        ) from error
