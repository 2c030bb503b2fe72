"""Keeping glibc's heap quick and small while gigabytes pass through it in pieces."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_WEIGHTS_BETWEEN_TRIMS = 2**28


class Heap:
    """Left alone, it returns each piece's pages to the system, which doubles the time to read the
    next. Yet it keeps gigabytes of freed pieces that lie between small blocks."""

    def __init__(self) -> None:
        self._weights = 0
        self._glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._glibc:
            self._glibc.mallopt(_TRIM_THRESHOLD, 2**28)
            self._glibc.mallopt(_MMAP_THRESHOLD, 2**25)

    def note_read(self, weights: int) -> None:
        self._weights += weights
        if self._glibc and self._weights >= _WEIGHTS_BETWEEN_TRIMS:
            self._weights = 0
            self._glibc.malloc_trim(0)


heap = cache(Heap)  # the process's, which is left as it is until something is streamed
