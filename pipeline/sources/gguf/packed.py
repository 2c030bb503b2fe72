"""A tensor as a GGUF file stores it, of which any rows can be read without the rest."""

from dataclasses import dataclass, replace
from functools import cache
from math import prod

import gguf
import numpy as np

from ....runtime.system.errors import HotcoldError
from .header import File, GgufHeader

Kind = gguf.GGMLQuantizationType
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Packed:
    file: File
    start: int
    kind: Kind
    shape: tuple[int, ...]  # in NumPy's order

    @property
    def size(self) -> int:
        """In bytes."""
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return prod(self.shape) // block * block_bytes

    def rows(self, first: int, count: int) -> "Packed":
        if first < 0 or count < 1 or first + count > self.shape[0]:
            raise ValueError(f"a tensor has {self.shape[0]} rows, and not {first + count}")
        before = replace(self, shape=(first, *self.shape[1:]))
        return replace(self, start=self.start + before.size, shape=(count, *self.shape[1:]))

    def expert(self, index: int) -> "Packed":
        return replace(self.rows(index, 1), shape=self.shape[1:])

    def __call__(self) -> np.ndarray:
        """Its exact values, as float32."""
        values = np.empty(self.shape, np.float32)
        rows = values.reshape(-1, self.shape[-1])
        step, row_bytes = max(1, _VALUES_AT_ONCE // self.shape[-1]), self.size // len(rows)
        with self.file.open() as stream, np.errstate(all="ignore"):
            stream.seek(self.start)
            for some in np.split(rows, range(step, len(rows), step)):
                content = np.frombuffer(stream.read(len(some) * row_bytes), np.uint8)
                if len(content) < len(some) * row_bytes:
                    raise HotcoldError(f"{self.file} was cut short while it was being read.")
                some[:] = gguf.dequantize(content.reshape(len(some), -1), self.kind)
        return values


def tensors_of(header: GgufHeader) -> dict[str, Packed]:
    """Refuses a file that is cut short, or that holds a type which cannot be read."""
    tensors = {}
    for name, shape, number, offset in header.records:
        if (kind := _readable_kinds().get(number)) is None:
            known = {each.value: each.name for each in Kind}
            raise HotcoldError(
                f"{header.file} stores {name[:64]} as type {known.get(number, number)}, which "
                "hotcold cannot read. Choose another quantisation, such as Q4_0, Q4_K_M or Q8_0."
            )
        if name in tensors or 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise header.damaged(f"{name[:64]!r} is listed twice, or with an impossible shape")
        tensors[name] = Packed(header.file, header.start + offset, kind, shape)
    if (end := max((t.start + t.size for t in tensors.values()), default=0)) > header.size:
        raise header.damaged(f"it is cut short, at {header.size:,} of {end:,} bytes")
    return tensors


@cache
def _readable_kinds() -> dict[int, Kind]:
    """The library names more types than it dequantises."""
    kinds = {}
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        try:
            gguf.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
        except NotImplementedError:
            continue
        kinds[kind.value] = kind
    return kinds
