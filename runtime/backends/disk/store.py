"""Brings a layer's cold neurons into memory, in the background.

All layers share one buffer, in which a neuron lands at the same distance from the first as in its
file. The kernels then see an ordinary matrix with a wide stride, and neighbours take one read.
A layer that is larger than the buffer goes through it a window at a time.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from ....solver.buffer import buffer_bytes
from ....solver.cost import Spill
from ....solver.hardware import Disk
from ...system.direct_files import PAGE, DirectFile, Reader, merged, page_aligned
from .neuron_cache import NeuronCache

# On a fast disk, copying every neuron into the cache takes longer than its hits save.
_TYPICAL_HITS, _COPIED_BYTES_PER_SECOND = 0.1, 5e9


@dataclass
class Traffic:
    neurons: int = 0  # that were needed
    hits: int = 0  # in the cache
    reads: int = 0
    bytes: int = 0
    wait_seconds: float = 0


@dataclass(frozen=True)
class _Fetch:
    window: "Window"
    wanted: np.ndarray
    to_cache: np.ndarray | None
    reading: Future[None]


class Window:
    """As many of a layer's cold neurons as the buffer holds at once."""

    def __init__(
        self, file: DirectFile, neurons: range, record_bytes: int, cached: int, store: "Store"
    ) -> None:
        self.file, self.first, self.stop = file, neurons.start, neurons.stop
        self.base = self.first * record_bytes // PAGE * PAGE  # the offset of the buffer's start
        rows = store.buffer[self.first * record_bytes - self.base :][: len(neurons) * record_bytes]
        self.rows = rows.reshape(len(neurons), record_bytes)
        read_seconds = store.disk.read_seconds + record_bytes / store.disk.bytes_per_second
        choosy = read_seconds * _TYPICAL_HITS < record_bytes / _COPIED_BYTES_PER_SECOND
        self.cache = NeuronCache(self.rows, cached, choosy)


class ColdLayer:
    def __init__(
        self, file: DirectFile, neurons: int, record_bytes: int, spill: Spill, store: "Store"
    ) -> None:
        self.file, self.spill, self.first = file, spill, neurons - spill.neurons
        count = -(-spill.neurons // (store.capacity // record_bytes))

        def share(total: int, index: int) -> range:
            return range(total * index // count, total * (index + 1) // count)

        self.windows = []
        for index in range(count):
            own, cached = share(spill.neurons, index), len(share(spill.cached, index))
            own = range(self.first + own.start, self.first + own.stop)
            self.windows.append(Window(file, own, record_bytes, cached, store))


class Store:
    def __init__(self, disk: Disk, largest_layer_bytes: int) -> None:
        self.disk, self.capacity = disk, buffer_bytes(largest_layer_bytes)
        self.buffer = page_aligned(self.capacity + 3 * PAGE)
        self.reader, self.background = Reader(), ThreadPoolExecutor(1, "hotcold-disk")
        self.traffic = Traffic()
        self._fetch: _Fetch | None = None

    def start(self, window: Window, wanted: np.ndarray, cached: bool) -> None:
        """Begin to bring in the neurons of a mask, unless they are on their way already."""
        before = self._fetch
        if before and before.window is window and not (wanted & ~before.wanted).any():
            return
        neurons, record = np.flatnonzero(wanted), window.rows.shape[1]
        held = window.cache.holds(neurons) & cached
        missing = neurons[~held]
        starts = (window.first + missing) * record
        reads = merged(starts, record, self.disk.gap_bytes, window.file.block)
        self._fetch = None
        # One thread does it all, so earlier reads into the buffer end before these begin.
        reading = self.background.submit(self._read, window, reads, neurons[held], cached)
        self._fetch = _Fetch(window, wanted, missing if cached else None, reading)
        self.traffic.neurons += len(neurons)
        self.traffic.hits += int(held.sum())
        self.traffic.reads += len(reads)
        self.traffic.bytes += int(reads[:, 1].sum())

    def _read(self, window: Window, reads: np.ndarray, hits: np.ndarray, cached: bool) -> None:
        if cached:
            window.cache.restore(hits)
        self.reader.read(window.file, reads, self.buffer, window.base)

    def finish(self) -> None:
        """Wait until they are in the buffer."""
        fetch, self._fetch, start = self._fetch, None, time.perf_counter()
        assert fetch
        fetch.reading.result()
        self.traffic.wait_seconds += time.perf_counter() - start
        if fetch.to_cache is not None:
            fetch.window.cache.admit(fetch.to_cache)
