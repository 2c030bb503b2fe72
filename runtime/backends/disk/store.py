"""Brings a layer's cold neurons into memory, in the background.

All layers share one buffer, in which a neuron lands at the same distance from the first as in its
file. The kernels then see an ordinary matrix with a wide stride, and neighbours take one read.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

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
    layer: "ColdLayer"
    wanted: np.ndarray
    to_cache: np.ndarray | None
    reading: Future[None]


class ColdLayer:
    def __init__(
        self, file: DirectFile, neurons: int, record_bytes: int, spill: Spill, store: "Store"
    ) -> None:
        self.file, self.spill, self.first = file, spill, neurons - spill.neurons
        self.base = self.first * record_bytes // PAGE * PAGE  # the offset of the buffer's start
        rows = store.buffer[self.first * record_bytes - self.base :][: spill.neurons * record_bytes]
        self.rows = rows.reshape(spill.neurons, record_bytes)
        read_seconds = store.disk.read_seconds + record_bytes / store.disk.bytes_per_second
        choosy = read_seconds * _TYPICAL_HITS < record_bytes / _COPIED_BYTES_PER_SECOND
        self.cache = NeuronCache(self.rows, spill.cached, choosy)


class Store:
    def __init__(self, disk: Disk, largest_layer_bytes: int) -> None:
        self.disk, self.buffer = disk, page_aligned(largest_layer_bytes + 3 * PAGE)
        self.reader, self.background = Reader(), ThreadPoolExecutor(1, "hotcold-disk")
        self.traffic = Traffic()
        self._fetch: _Fetch | None = None

    def start(self, layer: ColdLayer, wanted: np.ndarray, cached: bool) -> None:
        """Begin to bring in the neurons of a mask, unless they are on their way already."""
        before = self._fetch
        if before and before.layer is layer and not (wanted & ~before.wanted).any():
            return
        neurons, record = np.flatnonzero(wanted), layer.rows.shape[1]
        held = layer.cache.holds(neurons) & cached
        missing = neurons[~held]
        starts = (layer.first + missing) * record
        reads = merged(starts, record, self.disk.gap_bytes, layer.file.block)
        self._fetch = None
        # One thread does it all, so earlier reads into the buffer end before these begin.
        reading = self.background.submit(self._read, layer, reads, neurons[held], cached)
        self._fetch = _Fetch(layer, wanted, missing if cached else None, reading)
        self.traffic.neurons += len(neurons)
        self.traffic.hits += int(held.sum())
        self.traffic.reads += len(reads)
        self.traffic.bytes += int(reads[:, 1].sum())

    def _read(self, layer: ColdLayer, reads: np.ndarray, hits: np.ndarray, cached: bool) -> None:
        if cached:
            layer.cache.restore(hits)
        self.reader.read(layer.file, reads, self.buffer, layer.base)

    def finish(self) -> None:
        """Wait until they are in the buffer."""
        fetch, self._fetch, start = self._fetch, None, time.perf_counter()
        assert fetch
        fetch.reading.result()
        self.traffic.wait_seconds += time.perf_counter() - start
        if fetch.to_cache is not None:
            fetch.layer.cache.admit(fetch.to_cache)
