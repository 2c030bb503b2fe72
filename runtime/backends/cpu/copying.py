"""Copies listed rows in one pass, where NumPy would go through a temporary."""

import numpy as np

from ...jit.native import native, octets, words
from .elementwise import copy


@native(int, int, int, int, int, int)
def _copy_rows(source: int, sources: int, target: int, targets: int, count: int, size: int) -> None:
    for i in range(count):
        one, other = words(sources, count)[i], words(targets, count)[i]
        copy(octets(source + one * size, size), octets(target + other * size, size))


def copy_rows(
    source: np.ndarray, sources: np.ndarray, target: np.ndarray, targets: np.ndarray
) -> None:
    """`target[targets] = source[sources]`, for contiguous matrices of bytes."""
    sources, targets = (np.ascontiguousarray(rows, np.int64) for rows in (sources, targets))
    addresses = (array.ctypes.data for array in (source, sources, target, targets))
    _copy_rows.run(*addresses, len(sources), source.shape[1])
