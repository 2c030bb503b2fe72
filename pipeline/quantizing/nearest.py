"""Quantising a large matrix to nearest, on every core."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...runtime.jit.native import floats, native
from ...runtime.jit.target import choose_threads
from ...runtime.model.formats import Format, encode, row_bytes

_WEIGHTS_AT_ONCE = 2**18  # keeps the temporaries in the cache


def encode_nearest(matrix: np.ndarray, format: Format) -> np.ndarray:
    """What `encode` gives."""
    rows, width = matrix.shape
    step = max(1, _WEIGHTS_AT_ONCE // width)
    if rows <= step:  # not worth threads, nor compiling
        return encode(matrix, format)
    encoded = np.empty((rows, row_bytes(width, format)), np.uint8)

    def fill(first: int) -> None:
        encoded[first : first + step] = encode(_in_rows(matrix[first : first + step]), format)

    fill(0)  # the kernel is compiled on one thread
    with ThreadPoolExecutor(choose_threads(None)) as pool:
        list(pool.map(fill, range(step, rows, step)))
    return encoded


def _in_rows(run: np.ndarray) -> np.ndarray:
    """A down matrix is a transposed view, which NumPy reads with a cache miss for each weight."""
    if run.dtype != np.float32 or not run.strides[0] == run.itemsize < run.strides[1]:
        return run
    copy = np.empty(run.shape, np.float32)
    _transpose.run(run.ctypes.data, *run.shape, run.strides[1] // run.itemsize, copy.ctypes.data)
    return copy


@native(int, int, int, int, int)
def _transpose(source: int, rows: int, width: int, stride: int, target: int) -> None:
    columns = floats(source, width * stride)
    for first in range(0, width, 8):  # so few cache lines stay, whatever the stride
        for row in range(rows):
            line = floats(target + 4 * row * width, width)
            for column in range(first, min(first + 8, width)):
                line[np.uint64(column)] = columns[np.uint64(column * stride + row)]
