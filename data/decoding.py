"""Open a file as text, whatever its encoding, line ends and gzip compression."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import chardet

from ..runtime.system.errors import HotcoldError, first_line
from .reading import NoTextError, Reading

CHUNK = 1 << 16
MAX_RECORD_CHARS = 16_000_000
TOO_LONG = f"a record is longer than {MAX_RECORD_CHARS:,} characters; split it, or save it as .txt"
NOT_TEXT = "not a supported kind of file; save it as plain text, JSONL, CSV or Parquet"
# With rarer code pages to choose from, chardet misreads English that has few accents.
ENCODINGS = (
    *("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("utf-8-sig", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874"),
    *("iso8859-5", "iso8859-6", "iso8859-7", "koi8-r", "koi8-u", "cp866"),
    *("cp932", "euc_jp", "gb18030", "big5", "cp949"),
)
SAMPLE_BYTES = 1 << 12  # more guesses no better, and one damaged byte in it rules out UTF-8
SEARCHED_BYTES, PIPED_BYTES = 1 << 26, 1 << 28
LONG_ASCII = re.compile(rb"([\x01-\x7f]{100})[\x01-\x7f]+([\x01-\x7f]{100})")
TERMINAL_CODES = bytes.maketrans(b"\x08\x1a\x1b\x7f", b"    ")  # chardet takes them for binary
# In capitals, it takes an opening word such as GIF89a for a binary file's signature.
OPENING_WORDS = re.compile(rb"^[A-Z][\t\n\r -~]{15}")
UNDECODED = "\udfff"  # half of a surrogate pair, which no decoded text holds

codecs.register_error("hotcold-mark", lambda error: (UNDECODED, error.end))


def check_encoding(encoding: str | None) -> str | None:
    try:
        "a".encode("utf-8" if encoding is None else encoding)
    except (LookupError, ValueError):
        raise HotcoldError(
            f"{encoding!r} is not a known encoding. "
            "Give --encoding a name such as utf-8, utf-16 or windows-1252."
        ) from None
    return encoding


@contextmanager
def open_text(path: Path, reading: Reading) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            raw: Any = file if path.is_file() else _held(file)
            if raw.peek(2)[:2] == b"\x1f\x8b":
                raw = gzip.GzipFile(fileobj=raw)
            encoding = _encoding(_sample(raw), reading)
            raw.seek(0)
            with _Text(raw, encoding, reading) as text:
                yield text
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HotcoldError(
            f"damaged gzip file ({first_line(error)}); download or compress it again"
        ) from error
    except UnicodeError as error:
        raise HotcoldError(f"cannot be decoded ({first_line(error)}); check --encoding") from error


def _held(pipe: io.BufferedReader) -> io.BufferedReader:
    """A pipe cannot be rewound."""
    if len(content := pipe.read(PIPED_BYTES + 1)) > PIPED_BYTES:
        raise HotcoldError(f"the pipe gives more than {PIPED_BYTES >> 20} MiB; split its text")
    return io.BufferedReader(io.BytesIO(content))


def _sample(raw: io.BufferedReader) -> bytes:
    """Long runs of ASCII say nothing, and the first accent may come after megabytes of them."""
    sample = b""
    while len(sample) < SAMPLE_BYTES and raw.tell() < SEARCHED_BYTES and (chunk := raw.read(CHUNK)):
        sample = LONG_ASCII.sub(rb"\1\2", sample + chunk)
    return sample


def _encoding(sample: bytes, reading: Reading) -> str:
    shown = OPENING_WORDS.sub(lambda words: words[0].lower(), sample).translate(TERMINAL_CODES)
    found = chardet.detect(shown, max_bytes=SAMPLE_BYTES, include_encodings=ENCODINGS)
    is_known_binary = not found["encoding"] and found["mime_type"] != "application/octet-stream"
    if is_known_binary or not (name := reading.encoding or found["encoding"]):
        raise NoTextError(NOT_TEXT)
    if name == "ascii" or codecs.lookup(name).name in ("utf-8", "utf-8-sig"):
        return "utf-8"
    if not reading.encoding:
        words = sample.decode(name, "replace").split()
        example = next((f" ({word[:20]!r})" for word in words if not word.isascii()), "")
        reading.tell(name, f"read as {name}{example}; if that is wrong, give --encoding")
    return name


class _Text(io.TextIOWrapper):
    """Starts after any byte-order mark, and tells of bytes that cannot be decoded."""

    def __init__(self, raw: io.BufferedReader, encoding: str, reading: Reading) -> None:
        super().__init__(raw, encoding, errors="hotcold-mark")
        self._reading = reading
        self.seek(0)

    def seek(self, cookie: int, whence: int = 0, /) -> int:
        super().seek(cookie, whence)
        if self.tell() == 0 and super().read(1) != "\ufeff":
            super().seek(0)
        return self.tell()

    def read(self, size: int | None = -1, /) -> str:
        return self._checked(super().read(size))

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return self._checked(super().readline(size))

    def _checked(self, text: str) -> str:
        if (place := text.find(UNDECODED)) >= 0:
            self._reading.tell(
                "undecoded",
                f"bytes that are not {self.encoding} are read as U+FFFD, first after "
                f"{text[max(0, place - 20) : place]!r}; mend them, or give another --encoding",
            )
        return text.replace(UNDECODED, "\ufffd")
