"""Reading PowerInfer's GGUF files, with every offset checked against the file's size."""

from dataclasses import dataclass
from math import prod
from pathlib import Path

import gguf
import numpy as np

from ...runtime.system.errors import HotcoldError
from ..sources.gguf.header import POWERINFER_MAGIC, GgufHeader

Kind = gguf.GGMLQuantizationType

MAGIC = POWERINFER_MAGIC
_KINDS = {kind.value: kind for kind in Kind if kind <= Kind.Q6_K and kind != Kind.Q8_1}


@dataclass(frozen=True)
class StoredTensor:
    kind: Kind
    shape: tuple[int, ...]  # in NumPy's order
    data: np.ndarray  # bytes, with a row for each of its rows

    def floats(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return gguf.dequantize(self.data, self.kind).reshape(self.shape)


class GgufFile(GgufHeader):
    most_dimensions = 2

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._bytes = np.asarray(np.memmap(path, np.uint8, "r"))
        self.tensors = {
            name: self._tensor(name, shape, kind, self.start + offset)
            for name, shape, kind, offset in self.records
        }

    def check_magic(self, magic: bytes) -> None:
        if magic == b"GGUF":
            raise HotcoldError(
                f"{self.path} is a llama.cpp file, which has no predictors. Give a "
                ".powerinfer.gguf, or run `hotcold prepare` on this one."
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
