"""Safetensors files whose arrays are mapped, not copied, and start on cache lines.

The safetensors library checks a file for us, but its NumPy side copies and aligns to eight bytes.
"""

import json
import mmap
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from .files import atomic

_DTYPES = {"U8": "uint8", "F16": "float16", "F32": "float32", "I32": "int32"}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CACHE_LINE = 64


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


def map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Read-only arrays. Raises ValueError if the file is damaged."""
    try:
        with safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise ValueError(str(error)) from None
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(memory[:8], "little")
    header = json.loads(memory[8:start])
    header.pop("__metadata__", None)
    data, tensors = np.frombuffer(memory, np.uint8, offset=start), {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} has the type {entry['dtype']}")
        values = data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]])
        tensors[name] = np.require(values, requirements="A").reshape(entry["shape"])
    return tensors
