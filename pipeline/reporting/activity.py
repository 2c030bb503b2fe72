"""What a trace says of an FFN's neurons. docs/inspecting.md defines the figures."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...runtime.model.blocks import FeedForwardSpec

HOT_SHARE = 0.8  # of all the activations


def hot_count(heat: np.ndarray, share: float = HOT_SHARE) -> int:
    """The fewest that together have this share of the heat."""
    totals = np.append(0, np.sort(heat)[::-1].cumsum(dtype=float))
    return int(np.searchsorted(totals, share * totals[-1]))


def skew(heat: np.ndarray) -> float:
    return hot_count(heat) / len(heat)


@dataclass(frozen=True)
class Activity:
    """For each neuron, in the checkpoint's order, means over all the tokens, routed or not."""

    ffn: FeedForwardSpec
    frequency: np.ndarray
    mean_magnitude: np.ndarray
    mean_square: np.ndarray

    @property
    def measure(self) -> Literal["frequency", "magnitude"]:
        """Without exact zeros every routed neuron is active, and only its size sets it apart."""
        return "frequency" if self.ffn.exact_zeros else "magnitude"

    @property
    def heat(self) -> np.ndarray:
        return self.frequency if self.measure == "frequency" else self.mean_magnitude

    @property
    def sparsity(self) -> float:
        return self._left_out(self.frequency, self.ffn.neurons)

    @property
    def routed_sparsity(self) -> float:
        return self._left_out(self.frequency, self.ffn.routed_neurons)

    @property
    def effective_sparsity(self) -> float:
        """A neuron that is either zero or of one size is active for mean² / mean square."""
        squares = self.mean_square.astype(float).clip(np.finfo(float).tiny)
        active = np.minimum(self.mean_magnitude.astype(float) ** 2 / squares, self.frequency)
        return self._left_out(active, self.ffn.routed_neurons)

    @property
    def expert_skew(self) -> float | None:
        if not (experts := self.ffn.experts):
            return None
        return skew(self.heat.reshape(experts.count, -1).sum(1))

    @staticmethod
    def _left_out(active: np.ndarray, neurons: int) -> float:
        return max(0.0, 1 - float(active.sum(dtype=float)) / neurons)
