"""Guessing what a layer will need, from the input of the layer before it.

The residual stream changes slowly, so a layer's own router and predictor choose much the same
from there. A guess only starts reads: what is computed never depends on it.
"""

import numpy as np

from ...model.batch import Batch
from ...model.weights import FeedForwardWeights
from ..cpu.backend import CpuFeedForward
from .residents import Residents

_WORTHWHILE = 0.5  # the share of guessed reads that must turn out to be needed
_JUDGED_UNITS, _JUDGED_PASSES = 256, 16  # it is judged after so many of either
_REST = 64  # passes, if it fails
_GUESSED_BYTES_PER_SECOND = 20e9  # of the predictor's and the router's weights


class Foresight:
    def __init__(self, weights: FeedForwardWeights, residents: Residents) -> None:
        self._weights, self._residents = weights, residents
        early = weights.router and weights.router.experts.early  # which needs no guess
        self._possible = residents.units.section.gates and not weights.frame and not early
        self._guessed: np.ndarray | None = None
        self._passes = self._tried = self._right = self._resting = 0
        self._seconds = (weights.predictor_bytes + weights.router_bytes) / _GUESSED_BYTES_PER_SECOND

    def guess(
        self, batch: Batch, layer: CpuFeedForward, before: CpuFeedForward
    ) -> np.ndarray | None:
        """A mask [rows, units], from the hidden states as `before` is about to take them."""
        router, predicts = self._weights.router, self._weights.predictor and batch.mode == "sparse"
        if not self._possible or not (router or predicts):
            return None
        if self._resting:
            self._resting -= 1
            return None
        routing, scores = before.routing(batch), before.scores(batch)
        saved, routed, scored = (routing.copy(), scores.copy() if predicts else None), None, None
        if router:
            layer.run_router(batch.mode == "sparse")
            routed = layer.routing(batch) > 0
        if predicts:
            layer.run_predictor()
            scored, scores[:] = layer.scores(batch) > 0, saved[1]
        routing[:] = saved[0]
        guess = self._residents.selected(routed, scored)
        self._guessed = guess.any(0) & ~self._residents.held
        return guess

    def judge(self, wanted: np.ndarray) -> None:
        """Its last guess, by the units that were really needed."""
        if self._guessed is None:
            return
        self._tried += int(np.count_nonzero(self._guessed))
        self._right += int(np.count_nonzero(self._guessed & wanted))
        self._guessed, self._passes = None, self._passes + 1
        if self._tried >= _JUDGED_UNITS or self._passes >= _JUDGED_PASSES:
            saved = self._right * self._residents.units.seconds_each
            pays = self._right >= _WORTHWHILE * self._tried and saved > self._passes * self._seconds
            self._resting, self._passes, self._tried, self._right = 0 if pays else _REST, 0, 0, 0
