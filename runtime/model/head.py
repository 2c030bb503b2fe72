"""The logits. Sparse decoding may screen them: all roughly, and then the best exactly."""

from collections.abc import Callable

import numpy as np

from .backend import Device
from .batch import Batch, Ranking
from .weights import ModelWeights


def shortlist(values: np.ndarray, count: int) -> np.ndarray:
    """Where the highest values are, in order. Fewer if the last ones tie."""
    # The best of a few columns' peaks bound the rest from below, and are quicker to find.
    columns = min(len(values), 4 * count)
    peaks = values[: len(values) // columns * columns].reshape(-1, columns).max(0)
    near = np.flatnonzero(~(values < _just_below(peaks, count)))
    return near[values[near] > _just_below(values[near], count)]


def _just_below(values: np.ndarray, count: int) -> np.float32:
    """The highest that is not among so many best."""
    return np.partition(values, -count - 1)[-count - 1]


def _as_they_are(logits: np.ndarray) -> np.ndarray:
    return logits


class Logits:
    def __init__(self, weights: ModelWeights, device: Device) -> None:
        self.matrix, self.scale = weights.head, weights.spec.logit_scale
        self.cap = weights.spec.logit_cap
        self.screen = weights.screen if device.takes_shortcuts else None
        self._exact = device.head(weights.decoder_norm, weights.head)
        if self.screen:
            self._coarse = device.head(weights.decoder_norm, self.screen.matrix)

    def compute(self, batch: Batch) -> np.ndarray:
        logits, refine = self.begin(batch)
        for row in range(len(logits)):
            refine(row)
        return logits

    def begin(self, batch: Batch) -> tuple[np.ndarray, Callable[[int], None]]:
        """The logits, and what must be done to a row before it is used, in the same pass."""
        rankings = self._rankings(batch)
        if not ((screen := self.screen) and any(rankings)):
            return self._finish(self._exact.logits(batch)), lambda _: None
        logits = self._finish(self._coarse.logits(batch), screen.scale)
        if whole := [row for row, ranking in enumerate(rankings) if not ranking]:
            logits[whole] = self._finish(self._exact.logits(batch)[whole])

        def refine(row: int) -> None:
            if ranking := rankings[row]:
                best = shortlist(ranking(logits[row]), screen.shortlist)
                logits[row, best] = self._finish(self._exact.listed(batch, row, best))

        return logits, refine

    def bytes_read(self, batch: Batch) -> int:
        """For a batch of one token."""
        if self.screen and any(self._rankings(batch)):
            return self.screen.matrix.data.nbytes + self.screen.shortlist * self.matrix.row_bytes
        return self.matrix.data.nbytes

    def _finish(self, products: np.ndarray, scale: float = 1) -> np.ndarray:
        scale *= self.scale
        return self.cap * np.tanh(products * (scale / self.cap)) if self.cap else products * scale

    def _rankings(self, batch: Batch) -> list[Ranking | None]:
        if not self.screen or batch.mode != "sparse":
            return []
        return [batch.rankings.get(cache, _as_they_are) for cache in batch.caches]
