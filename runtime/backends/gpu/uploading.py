"""Matrices on their way to a GPU: once for those that stay, and for each chunk for cold ones.

They go in runs, through a ring of slots. While one run is repacked and multiplied, the next crosses
the bus on a stream of its own, and the host copies a third to pinned memory.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np

from ...model.formats import Format, blocks_in, scale_bytes
from ...model.weights import Matrix
from ...placement.gpu_memory import RING
from .card import DeviceArray, Gpu
from .source import FORMATS, THREADS

_COPIERS = 4  # one thread copies more slowly than the bus does
_copiers = ThreadPoolExecutor(_COPIERS, "hotcold-copy")


@dataclass(frozen=True)
class DeviceMatrix:
    payload: DeviceArray
    scales: DeviceArray | None
    format: Format
    width: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.payload, self.scales, FORMATS.index(self.format)


class Slot:
    def __init__(self, gpu: Gpu, staging: DeviceArray) -> None:
        self.staging, self.pinned = staging, gpu.cupyx.empty_pinned(staging.nbytes, np.uint8)
        self.filled, self.free = gpu.event(), gpu.event()  # of `staging`


class Uploader:
    def __init__(self, gpu: Gpu, buffers: dict[str, DeviceArray]) -> None:
        self._gpu, self._staging = gpu, buffers["staging"]
        self._streamed = buffers["streamed_payload"], buffers["streamed_scales"]
        self.run_bytes = size = self._staging.nbytes // RING
        if "streaming" in gpu.fast:
            self.slots = [Slot(gpu, self._staging[i * size :][:size]) for i in range(RING)]
            self._ring, self._copying = cycle(self.slots), gpu.cupy.cuda.Stream(non_blocking=True)

    def run_rows(self, matrix: Matrix) -> int:
        """How many rows `stream` takes at once."""
        return self.run_bytes // matrix.row_bytes

    def stream(self, matrix: Matrix, rows: slice) -> DeviceMatrix:
        """Rows that live in RAM, valid until the next call."""
        target = DeviceMatrix(*self._streamed, matrix.format, matrix.width)
        self._copy(matrix.data[rows], target)
        return target

    def keep(self, matrix: Matrix, rows: int) -> DeviceMatrix:
        """The first `rows` rows, in memory of their own."""

        def upload() -> DeviceMatrix:
            of_scales = blocks_in(matrix.width) * scale_bytes(matrix.format)
            size, step = matrix.row_bytes - of_scales, self.run_rows(matrix)
            payload: Any = self._gpu.allocate(rows * size, np.uint8)
            scales = self._gpu.allocate(rows * of_scales, np.uint8)
            for first in range(0, rows, step):
                rest = None if scales is None else scales[first * of_scales :]
                target = DeviceMatrix(payload[first * size :], rest, matrix.format, matrix.width)
                self._copy(matrix.data[first : min(first + step, rows)], target)
            return DeviceMatrix(payload, scales, matrix.format, matrix.width)

        return self._gpu.once(matrix.data[:rows], upload)

    def send(self, rows: np.ndarray) -> Slot:
        """Starts bytes on their way, behind nothing but the slot's last use."""
        slot = next(self._ring)
        slot.filled.synchronize()  # its last run has left the pinned memory
        pinned = slot.pinned[: rows.nbytes]
        shares = (np.array_split(side, _COPIERS) for side in (pinned.reshape(rows.shape), rows))
        list(_copiers.map(np.copyto, *shares))
        self._copying.wait_event(slot.free)
        slot.staging[: rows.nbytes].set(pinned, stream=self._copying)
        self._copying.record(slot.filled)
        return slot

    @contextmanager
    def arrived(self, slot: Slot) -> Iterator[DeviceArray]:
        """What was sent, for launches made meanwhile."""
        self._gpu.stream.wait_event(slot.filled)
        yield slot.staging
        self._gpu.stream.record(slot.free)

    def repack(
        self, staged: DeviceArray, rows: int, target: DeviceMatrix, places: DeviceArray = None
    ) -> None:
        """Into the target's first rows, or those `places`."""
        blocks = blocks_in(target.width)
        stored = (staged, FORMATS.index(target.format), rows, blocks)
        grid, outputs = (-(-rows * blocks // THREADS),), (places, target.payload, target.scales)
        self._gpu.run([self._gpu.bind("repack", grid, *stored, *outputs)])

    def _copy(self, rows: np.ndarray, target: DeviceMatrix) -> None:
        if "streaming" in self._gpu.fast:
            with self.arrived(self.send(rows)) as staged:
                self.repack(staged, len(rows), target)
        else:  # from the bundle's own read-only mapping, so nothing need wait for it
            self._staging[: rows.nbytes].set(rows.ravel(), stream=self._gpu.stream)
            self.repack(self._staging, len(rows), target)
