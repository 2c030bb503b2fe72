"""A GGUF file's header, with every count checked against the file's size.

The gguf library's reader trusts what a file says of itself, needs all of it on disk, and refuses
PowerInfer's magic number.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

from ....runtime.system.errors import HotcoldError, NewerFormat

T = TypeVar("T")

MAGIC, POWERINFER_MAGIC = b"GGUF", b"PWRI"
REQUIRED: Any = object()
_VERSION = 3
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # as `struct` spells them
_TEXT, _ARRAY = 8, 9
_MOST_ITEMS = 2**21  # in any list


class File(Protocol):
    """On disk or on the hub. As a string, it is what messages call it."""

    @property
    def size(self) -> int: ...

    def open(self) -> BinaryIO: ...


@dataclass(frozen=True)
class LocalFile:
    path: Path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def __str__(self) -> str:
        return str(self.path)


class GgufHeader:
    """All that comes before the tensors' data."""

    most_dimensions = 4

    def __init__(self, file: File | Path) -> None:
        if isinstance(file, Path):
            self.path, file = file, LocalFile(file)
        self.file, self.size, self._position = file, file.size, len(MAGIC)
        with file.open() as self._stream:
            self.check_magic(self._stream.read(len(MAGIC)))
            self._check_version(self._number("I"))
            tensors, settings = self._count(), self._count()
            self.settings = {self._text(): self._value(self._number("I")) for _ in range(settings)}
            self.records = [self._record() for _ in range(tensors)]
        if (alignment := self.get("general.alignment", int, 32)) < 1:
            raise self.damaged("its alignment is not positive")
        self.start = self._position + -self._position % alignment

    def get(self, key: str, kind: type[T], default: Any = REQUIRED) -> T:
        if key not in self.settings:
            if default is REQUIRED:
                raise self.damaged(f"{key} is missing")
            return default
        if type(value := self.settings[key]) is not kind:
            raise self.damaged(f"{key} is not of type {kind.__name__}")
        return value

    def list_of(self, key: str, kind: type[T], default: Any = REQUIRED) -> list[T]:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise self.damaged(f"{key} is not a list of {kind.__name__}")
        return values

    def damaged(self, reason: str) -> HotcoldError:
        return HotcoldError(f"{self.file} is damaged ({reason}). Download it again.")

    def check_magic(self, magic: bytes) -> None:
        raise NotImplementedError

    def _check_version(self, version: int) -> None:
        if version >= 2**24:
            raise self.damaged("its version is garbled, or it is big-endian")
        if version > _VERSION:
            raise NewerFormat(
                f"{self.file} has GGUF version {version}, and this hotcold reads up to "
                f"{_VERSION}. Upgrade hotcold."
            )
        if version < 2:
            raise HotcoldError(
                f"{self.file} has the obsolete GGUF version {version}. Download a newer conversion."
            )

    def _take(self, size: int) -> bytes:
        self._position += size
        fits = self._position <= self.size and size <= 2**27
        if not fits or len(content := self._stream.read(size)) < size:
            raise self.damaged("its header is cut short or garbled")
        return content

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _count(self) -> int:
        if (count := self._number("Q")) > _MOST_ITEMS:
            raise self.damaged(f"it claims a list of {count:,} items")
        return count

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _TEXT:
            return self._text()
        if kind == _ARRAY and (item := self._number("I")) in _NUMBERS:
            return list(self._numbers(_NUMBERS[item], self._count()))
        if kind == _ARRAY and item == _TEXT:
            return [self._text() for _ in range(self._count())]
        raise self.damaged("a setting has an unknown type")

    def _record(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, shape in NumPy's order, type and offset."""
        name, rank = self._text(), self._number("I")
        if not 1 <= rank <= self.most_dimensions:
            raise self.damaged(f"{name[:64]!r} has {rank} dimensions")
        return name, self._numbers("Q", rank)[::-1], self._number("I"), self._number("Q")
