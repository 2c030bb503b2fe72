"""The block-sized operations that the forward pass is made of.

A backend holds the hidden states of one batch. Blocks are given that batch, and keep nothing about
it between calls. The NumPy backend is the plain statement of what each must do.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from .batch import Batch
from .cache import State
from .weights import AttentionWeights, FeedForwardWeights, Matrix, Norm


@dataclass(frozen=True)
class Activity:
    """What an FFN did for one token, by neuron. An expert that was not routed did nothing."""

    selected: np.ndarray  # its gate row was read
    kept: np.ndarray  # its up row was read too, and its down row unless up left too little
    activations: np.ndarray  # what its down row was multiplied by, any routing weight included

    def summed(self, weights: FeedForwardWeights) -> np.ndarray:
        """Whose down rows sparse decoding read."""
        decides_after_up = (
            weights.contribution_thresholds is not None or weights.spec.activation == "drelu"
        )
        return self.activations != 0 if decides_after_up else self.kept

    @staticmethod
    def none(neurons: int) -> "Activity":
        return Activity(
            np.zeros(neurons, bool), np.zeros(neurons, bool), np.zeros(neurons, np.float32)
        )


class Attention(Protocol):
    """Its state is `cache.states[weights.name]`."""

    def new_state(self) -> State: ...

    def store(self, batch: Batch) -> None:
        """Write the batch's keys and values."""

    def attend(self, batch: Batch) -> None:
        """If it is causal, store and then look back. Else look at all of the stored source."""

    def finish(self, batch: Batch) -> None:
        """Add the result that a `deferred` block has held back while the FFN ran."""


class FeedForward(Protocol):
    def route(self, batch: Batch) -> None:
        """Pick each token's experts. Only if there are any."""

    def predict(self, batch: Batch) -> None:
        """Score the neurons, if the batch is sparse. Only if there is a predictor."""

    def compute(self, batch: Batch) -> None:
        """After those: the selected neurons if the batch is sparse, else every routed one."""

    def activity(self, batch: Batch, row: int) -> Activity:
        """What `compute` has just done for one row. Not in prefill."""


class PostNorm(Protocol):
    def apply(self, batch: Batch) -> None:
        """Replace the hidden states by their norm."""


class Head(Protocol):
    def logits(self, batch: Batch) -> np.ndarray:
        """[rows, vocabulary], or in prefill the last row alone. Valid until the next call."""

    def listed(self, batch: Batch, row: int, tokens: np.ndarray) -> np.ndarray:
        """Those logits of one decoded row. Only on a device that takes shortcuts."""


class Device(Protocol):
    """Makes the blocks of one step of a placement: the encoder, a decoder layer or the head."""

    takes_shortcuts: bool

    def attention(self, weights: AttentionWeights) -> Attention: ...

    def feed_forward(self, weights: FeedForwardWeights) -> FeedForward: ...

    def post_norm(self, norm: Norm) -> PostNorm: ...

    def head(self, norm: Norm | None, matrix: Matrix) -> Head: ...


class Backend(Protocol):
    context: int

    def split(self, batch: Batch) -> Iterator[Batch]:
        """Into batches that `load` can take."""

    def load(self, batch: Batch, hidden: np.ndarray) -> None:
        """Take a batch's hidden states, [rows, hidden]."""

    def read(self) -> np.ndarray: ...

    def synchronize(self) -> None:
        """Wait for what a GPU has only queued. Needed for timing, never for results."""

    def device(self, step: int) -> Device: ...
