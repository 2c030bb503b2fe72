"""One attention block's keys and values on a GPU, laid out as heads.cu says."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...model.blocks import AttentionSpec
from ...model.kv import kv_row_bytes
from .card import DeviceArray
from .source import THREADS
from .workspace import Workspace


class GpuKeysAndValues:
    def __init__(self, work: Workspace, spec: AttentionSpec) -> None:
        self.gpu, self.heads, self.capacity = (
            work.gpu,
            2 * spec.kv_heads,
            spec.capacity(work.context),
        )
        self.bytes: DeviceArray = work.gpu.allocate(spec.state_bytes(work.context), np.uint8)
        # The words of a row in each array: its numbers, and in eight bits then its scale.
        words = kv_row_bytes(spec.head_size, spec.kv) // 4
        self._widths = [words] if spec.kv == "f16" else [words - 1, 1]

    def copy_from(self, other: GpuKeysAndValues, length: int) -> None:
        self.gpu.use()
        for (source, width), (target, _) in zip(other._arrays(), self._arrays(), strict=True):
            if count := width * min(length, self.capacity):
                grid, runs = (-(-count // THREADS), self.heads), (count, width * self.capacity)
                self.gpu.run([self.gpu.bind("copy_words", grid, source, target, *runs)])

    def save(self, length: int) -> np.ndarray:
        """All of it, in one transfer: only a window's ring is saved, and that is small."""
        self.gpu.use()
        return self.bytes.get(stream=self.gpu.stream)

    def load(self, saved: np.ndarray) -> None:
        self.gpu.copy_in(self.bytes, saved)

    def read_rows(self, first: int, count: int) -> np.ndarray:
        self.gpu.use()
        arrays = (
            np.reshape([run.get(stream=self.gpu.stream) for run in runs], (self.heads, count, -1))
            for runs in self._runs(first, count)
        )
        return np.concatenate(list(arrays), 2)

    def write_rows(self, first: int, rows: np.ndarray) -> None:
        arrays = np.split(rows, [4 * self._widths[0]], 2)
        for runs, heads in zip(self._runs(first, rows.shape[1]), arrays, strict=False):
            for run, values in zip(runs, heads, strict=True):
                self.gpu.copy_in(run, values.ravel())

    def _arrays(self) -> Iterator[tuple[DeviceArray, int]]:
        words = self.bytes.view(np.float32)
        for width in self._widths:
            yield words, width
            words = words[self.heads * self.capacity * width :]

    def _runs(self, first: int, count: int) -> Iterator[list[DeviceArray]]:
        """In each array, the bytes of those rows of each head."""
        for words, width in self._arrays():
            starts = (width * (head * self.capacity + first) for head in range(self.heads))
            yield [words[start : start + width * count].view(np.uint8) for start in starts]
