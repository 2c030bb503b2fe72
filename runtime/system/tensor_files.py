"""Safetensors files whose arrays are mapped, not copied, and start on cache lines.

The safetensors library checks a file for us, but its NumPy side copies and aligns to eight bytes.
"""

import hashlib
import json
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from .files import atomic

if sys.platform == "win32":
    from . import windows

_DTYPES = {"U8": "uint8", "F16": "float16", "F32": "float32", "I32": "int32"}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CACHE_LINE, _COPIED_AT_ONCE = 64, 2**24


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # The format allows no gaps, so the sizes that keep the alignment go first.
    ordered = sorted(tensors.items(), key=lambda t: (t[1].nbytes % _CACHE_LINE > 0, -t[1].itemsize))
    header, end = {}, 0
    for name, array in ordered:
        offsets = [end, end := end + array.nbytes]
        dtype = _NAMES[array.dtype.name]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % _CACHE_LINE)
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in ordered:
            file.write(np.ascontiguousarray(array).data)


class OpenFile:
    """It stays the same file, whatever becomes of its name."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.close = weakref.finalize(self, os.close, descriptor)
        self.path, self.descriptor, self.status = path, descriptor, os.fstat(descriptor)


class TensorFile(OpenFile):
    def __init__(self, path: Path) -> None:
        """Raises ValueError if the file is damaged."""
        if sys.platform == "win32":
            super().__init__(path, windows.open_to_read(path))
        else:
            super().__init__(path, os.open(path, os.O_RDONLY))
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError as error:
            raise ValueError(str(error)) from None
        self._mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)
        self.memory = np.frombuffer(self._mapping, np.uint8)
        start = 8 + int.from_bytes(self._mapping[:8], "little")
        header = json.loads(self._mapping[8:start])
        header.pop("__metadata__", None)
        self.tensors: dict[str, np.ndarray] = {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise ValueError(f"{name} has the type {entry['dtype']}")
            data = self.memory[start:][slice(*entry["data_offsets"])]
            values = np.require(data.view(_DTYPES[entry["dtype"]]), requirements="A")
            self.tensors[name] = values.reshape(entry["shape"])

    def has_hash(self, sha256: str) -> bool:
        return hashlib.sha256(self.memory.data).hexdigest() == sha256

    def release(self) -> None:
        """Lets the pages that have been read leave this process's memory."""
        if sys.platform == "win32":
            windows.release_pages(self.memory)
        else:
            self._mapping.madvise(mmap.MADV_DONTNEED)


def map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Read-only arrays. Raises ValueError if the file is damaged."""
    return TensorFile(path).tensors


def copy_tensors(path: Path) -> dict[str, np.ndarray]:
    """Never in memory twice, mapped and copied. Raises ValueError if the file is damaged."""
    file, copies = TensorFile(path), {}
    for name, array in file.tensors.items():
        copies[name] = np.empty_like(array)
        source, target = array.reshape(-1), copies[name].reshape(-1)
        for first in range(0, len(source), _COPIED_AT_ONCE):
            target[first : first + _COPIED_AT_ONCE] = source[first : first + _COPIED_AT_ONCE]
            file.release()
    return copies
