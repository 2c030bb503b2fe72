"""Counts the bytes of the FFN rows that decoding selects, and how many of them are in RAM."""

import numpy as np

from ....solver.cost import Cut
from ...model.traffic import Traffic
from ...model.weights import FeedForwardWeights, Router


class Tally:
    def __init__(
        self, weights: FeedForwardWeights, cut: Cut, frequencies: np.ndarray | None, total: Traffic
    ) -> None:
        self._weights, self._total, places = weights, total, np.arange(weights.spec.neurons)
        gate, self._neuron = weights.bytes_read(1, 0, 0), weights.bytes_read(1, 1, 1)
        self._cold = gate * (places >= cut.gate_rows) + (self._neuron - gate) * (
            places >= cut.neurons
        )
        self._cut, self._rows = cut, (gate, self._neuron - gate)
        every = np.full(len(places), weights.spec.routed_neurons / len(places))
        sparse = every if frequencies is None or weights.router else frequencies
        self._expected = {False: self._bytes(every), True: self._bytes(sparse)}
        if weights.router:
            self.cold_by_expert = self.cold_bytes(weights.router)

    def cold_bytes(self, router: Router) -> np.ndarray:
        """Of each expert."""
        return np.bincount(router.expert_of, self._cold, router.experts.count)

    def count(self, used: np.ndarray) -> None:
        """For each token, its experts or else its selected places."""
        if self._weights.router:
            needed = np.count_nonzero(used) * self._weights.spec.expert_width
            missed = int(used.sum(0) @ self.cold_by_expert)
        else:
            needed, firsts = np.count_nonzero(used), (self._cut.gate_rows, self._cut.neurons)
            counts = (int(np.count_nonzero(used[:, first:])) for first in firsts)
            missed = sum(count * size for count, size in zip(counts, self._rows, strict=True))
        self._add(int(needed) * self._neuron, int(missed))

    def expect(self, tokens: int, sparse: bool) -> None:
        """Where the host does not see what was selected."""
        needed, missed = self._expected[sparse]
        self._add(tokens * needed, tokens * missed)

    def _bytes(self, frequencies: np.ndarray) -> tuple[int, int]:
        return round(float(frequencies.sum()) * self._neuron), round(
            float(frequencies @ self._cold)
        )

    def _add(self, needed: int, missed: int) -> None:
        self._total.needed_bytes += needed
        self._total.missed_bytes += missed
        self._total.slow_bytes += missed
