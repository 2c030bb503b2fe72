"""How fast this machine reads memory, which is the limit on decoding."""

import time

import numpy as np
import psutil

from ...runtime.backends.cpu.reading import read_memory

BUFFER_BYTES = 2**30  # far more than any cache


class Bandwidth:
    def __init__(self, threads: int) -> None:
        size = min(BUFFER_BYTES, psutil.virtual_memory().available // 4)
        self.memory, self.read = np.ones(size, np.uint8), read_memory(threads)

    def measure(self) -> float:
        """Bytes per second, in the best of a few passes."""
        best = np.inf
        for _ in range(4):
            start = time.perf_counter()
            count = self.read(self.memory)
            best = min(best, time.perf_counter() - start)
        return count / best
