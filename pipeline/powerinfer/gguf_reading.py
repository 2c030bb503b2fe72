"""Reading PowerInfer's GGUF files, with every count and offset checked against the file's size.

The gguf library refuses their magic number, and trusts what a file says of itself.
"""

import struct
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np

from ...runtime.system.errors import HotcoldError, NewerFormat

T = TypeVar("T")
Kind = gguf.GGMLQuantizationType

MAGIC = b"PWRI"
_VERSION = 3
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # as `struct` spells them
_TEXT, _ARRAY = 8, 9
_MOST_ITEMS = 2**21  # in any list
_KINDS = {kind.value: kind for kind in Kind if kind <= Kind.Q6_K and kind != Kind.Q8_1}
_REQUIRED: Any = object()


@dataclass(frozen=True)
class StoredTensor:
    kind: Kind
    shape: tuple[int, ...]  # in NumPy's order
    data: np.ndarray  # bytes, with a row for each of its rows

    def floats(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return gguf.dequantize(self.data, self.kind).reshape(self.shape)


class GgufHeader:
    """All that comes before the tensors' data."""

    most_dimensions: int

    def __init__(self, path: Path) -> None:
        self.path, self._position = path, len(MAGIC)
        with path.open("rb") as file:
            self.check_magic(file.read(len(MAGIC)))
        self._bytes = np.asarray(np.memmap(path, np.uint8, "r"))
        self._check_version(self._number("I"))
        tensors, settings = self._count(), self._count()
        self.settings = {self._text(): self._value(self._number("I")) for _ in range(settings)}
        self.records = [self._record() for _ in range(tensors)]
        if (alignment := self.get("general.alignment", int, 32)) < 1:
            raise self.damaged("its alignment is not positive")
        self.start = self._position + -self._position % alignment

    def get(self, key: str, kind: type[T], default: Any = _REQUIRED) -> T:
        if key not in self.settings:
            if default is _REQUIRED:
                raise self.damaged(f"{key} is missing")
            return default
        if type(value := self.settings[key]) is not kind:
            raise self.damaged(f"{key} is not of type {kind.__name__}")
        return value

    def list_of(self, key: str, kind: type[T], default: Any = _REQUIRED) -> list[T]:
        values = self.get(key, list, default)
        if values and type(values[0]) is not kind:
            raise self.damaged(f"{key} is not a list of {kind.__name__}")
        return values

    def damaged(self, reason: str) -> HotcoldError:
        return HotcoldError(f"{self.path} is damaged ({reason}). Download it again.")

    def check_magic(self, magic: bytes) -> None:
        raise NotImplementedError

    def _check_version(self, version: int) -> None:
        if version >= 2**24:
            raise self.damaged("its version is garbled, or it is big-endian")
        if version > _VERSION:
            raise NewerFormat(
                f"{self.path} has GGUF version {version}, and this hotcold reads up to "
                f"{_VERSION}. Upgrade hotcold."
            )
        if version < 2:
            raise self.damaged(f"PowerInfer never wrote GGUF version {version}")

    def _take(self, size: int) -> bytes:
        if self._position + size > len(self._bytes) or size > 2**27:
            raise self.damaged("its header is cut short or garbled")
        self._position += size
        return self._bytes[self._position - size : self._position].tobytes()

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _count(self) -> int:
        if (count := self._number("Q")) > _MOST_ITEMS:
            raise self.damaged(f"it claims a list of {count:,} items")
        return count

    def _text(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _TEXT:
            return self._text()
        if kind == _ARRAY and (item := self._number("I")) != _ARRAY:
            return [self._value(item) for _ in range(self._count())]
        raise self.damaged("a setting has an unknown type")

    def _record(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, shape, type and offset."""
        name, rank = self._text(), self._number("I")
        if not 1 <= rank <= self.most_dimensions:
            raise self.damaged(f"{name[:64]!r} has {rank} dimensions")
        shape = tuple(self._number("Q") for _ in range(rank))[::-1]
        return name, shape, self._number("I"), self._number("Q")


class GgufFile(GgufHeader):
    most_dimensions = 2

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.tensors = {
            name: self._tensor(name, shape, kind, self.start + offset)
            for name, shape, kind, offset in self.records
        }

    def check_magic(self, magic: bytes) -> None:
        if magic == b"GGUF":
            raise HotcoldError(
                f"{self.path} is a llama.cpp file, which has no predictors. Give a "
                ".powerinfer.gguf, or run `hotcold prepare` on the model's Hugging Face checkpoint."
            )
        if magic != MAGIC:
            raise HotcoldError(
                f"{self.path} is not a PowerInfer GGUF file. Check the path and the download."
            )

    def _tensor(self, name: str, shape: tuple[int, ...], kind: int, start: int) -> StoredTensor:
        if kind not in _KINDS:
            raise self.damaged(f"{name[:64]!r} has the unknown type {kind}")
        block, block_bytes = gguf.GGML_QUANT_SIZES[_KINDS[kind]]
        stop = start + prod(shape) // block * block_bytes
        if 0 in shape or shape[-1] % block or stop > len(self._bytes):
            raise self.damaged(f"{name[:64]!r} does not fit in it")
        data = self._bytes[start:stop].reshape(*shape[:-1], -1)
        return StoredTensor(_KINDS[kind], shape, data)
