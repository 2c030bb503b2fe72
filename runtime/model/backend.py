"""The block-sized operations that the forward pass is made of.

A backend holds the hidden states of one batch. Blocks are given that batch, and keep nothing about
it between calls. The NumPy backend is the plain statement of what each must do.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from .batch import Batch
from .blocks import Activation
from .cache import State
from .weights import AttentionWeights, FeedForwardWeights, Linear, Matrix, MixerWeights, Norm

Run = Callable[[Batch], None]
# Beside "hidden", each device has these. The first two are as wide as the model, and the others
# as its `scratch_width`. What they hold lasts while attention or an FFN runs.
SPARE_BUFFERS = ("saved", "entered", "first", "second")


class Rows(NamedTuple):
    """The first so many floats of each token's row in a buffer."""

    buffer: str
    width: int


@dataclass(frozen=True)
class Activity:
    """What an FFN did for one token, by neuron. An expert that was not routed did nothing.

    Neurons that adapting has moved on or off a GPU are in their new places.
    """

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

    def add_biases(self, batch: Batch) -> None:
        """Then each routed expert's, times its weight. Only if the experts have any."""

    def activity(self, batch: Batch, row: int) -> Activity:
        """What `compute` has just done for one row. Not in prefill."""


class Mixer(Protocol):
    """Its state is `cache.states[weights.name]`, which a token at position 0 finds empty."""

    def new_state(self) -> State: ...

    def mix(self, batch: Batch) -> None:
        """All between its two projections: from "first", which it may spoil, to "second"."""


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

    def mixer(self, weights: MixerWeights) -> Mixer: ...

    def head(self, norm: Norm | None, matrix: Matrix) -> Head: ...

    def normalize(self, norm: Norm | None, source: Rows, target: Rows) -> Run:
        """With no norm, a copy. The two may be the same."""

    def project(
        self, norm: Norm | None, linear: Linear, source: Rows, target: Rows, add: bool
    ) -> Run:
        """The normalised source times the matrix, into another buffer or added to it."""

    def add(self, source: Rows, target: Rows, factor: float) -> Run:
        """target += factor * source"""

    def scale(self, rows: Rows, factor: float) -> Run: ...

    def activate(self, activation: Activation, gates: Rows, ups: Rows | None) -> Run:
        """gates = activation(gates) * ups"""

    def upload(self, values: Callable[[Batch], np.ndarray], target: Rows) -> Run:
        """Rows that the host makes."""


class Backend(Protocol):
    context: int

    def piece(self, alone: bool) -> int:
        """How many tokens of a prompt to compute at a go, with or without others waiting."""

    def split(self, batch: Batch) -> Iterator[Batch]:
        """Into batches that `load` can take."""

    def load(self, batch: Batch, hidden: np.ndarray) -> None:
        """Take a batch's hidden states, [rows, hidden]."""

    def read(self) -> np.ndarray: ...

    def synchronize(self) -> None:
        """Wait for what a GPU has only queued. Needed for timing, never for results."""

    def device(self, step: int) -> Device: ...
