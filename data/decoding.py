"""Open a file as text, whatever its encoding, line ends and gzip compression."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import charset_normalizer

from ..runtime.errors import HotcoldError, first_line
from .records import NoTextError

CHUNK = 1 << 16
MAX_RECORD_CHARS = 16_000_000
TOO_LONG = f"a record is longer than {MAX_RECORD_CHARS:,} characters; split it, or save it as .txt"
NOT_TEXT = "not a supported kind of file; save it as plain text, JSONL, CSV or Parquet"
CONTROL_BYTES = re.compile(rb"[\x00-\x07\x0e-\x19\x1c-\x1f]")


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


# Falling back byte by byte also reads a file whose first accent comes long after the sample.
codecs.register_error("hotcold-cp1252", _as_windows_1252)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            encoding = _encoding(raw.read(CHUNK))
            raw.seek(0)
            with io.TextIOWrapper(raw, encoding, errors="hotcold-cp1252") as text:
                yield text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HotcoldError(
            f"damaged gzip file ({first_line(error)}); download or compress it again"
        ) from error


def _encoding(sample: bytes) -> str:
    if sample.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, low, high in ("utf-16-le", 0, 1), ("utf-16-be", 1, 0):
        letters, zeros = sample[low::2], sample[high::2].count(0)
        if zeros > len(letters) / 2 and len(CONTROL_BYTES.findall(letters)) < zeros / 20:
            return encoding
    controls = len(CONTROL_BYTES.findall(sample))
    if sample.startswith((b"%PDF", b"{\\rtf")) or controls > 1 + len(sample) / 100:
        raise NoTextError(NOT_TEXT)
    # Western text has accents here and there; other scripts have whole words outside ASCII.
    outside_ascii = re.findall(rb"[\x80-\xff]{4}", sample)
    invalid = len(sample) - len(sample.decode(errors="ignore").encode())  # bytes not UTF-8
    if invalid > len(outside_ascii) > invalid / 20:
        whole_lines = sample.rpartition(b"\n")[0] or sample
        if guess := charset_normalizer.from_bytes(whole_lines).best():
            return guess.encoding
    return "utf-8-sig"
