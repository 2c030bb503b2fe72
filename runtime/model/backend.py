"""The block-sized operations that the forward pass is made of.

A backend holds one chunk of hidden states. Each block normalises them if it has a norm, computes,
and adds its result back. `reference.py` is the plain NumPy statement of what each must do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..architecture import Architecture
from .weights import AttentionWeights, FeedForwardWeights, Matrix, Norm

CHUNK = 192  # tokens of a prompt that go through a layer together
BATCH = 16  # and sequences that take a step together
KVCache = Any  # each backend has its own kind


@dataclass(frozen=True)
class Activity:
    """What an FFN did for one token, by neuron. An expert that was not routed did nothing."""

    selected: np.ndarray  # its gate row was read
    kept: np.ndarray  # its up and down rows were read too; dReLU skips down if up gives zero
    activations: np.ndarray  # what its down row was multiplied by, any routing weight included

    @staticmethod
    def none(neurons: int) -> "Activity":
        return Activity(
            np.zeros(neurons, bool), np.zeros(neurons, bool), np.zeros(neurons, np.float32)
        )


class Attention(Protocol):
    def store(self, cache: KVCache) -> None:
        """Write the chunk's keys and values."""

    def attend(self, cache: KVCache, visible: int) -> None:
        """Let every token of the chunk attend to the first `visible` stored positions."""

    def extend(self, cache: KVCache) -> None:
        """Store, then let every token attend to itself and what came before, within the window."""

    def finish(self) -> None:
        """Add the result that a `deferred` block has held back while the FFN ran."""


class FeedForward(Protocol):
    def route(self) -> None:
        """Pick each token's experts, which hold for all that follows. Only if there are experts."""

    def dense(self) -> None:
        """Compute every neuron, or with experts every routed one."""

    def predict(self) -> None:
        """Run the predictor, if there is one, for a step."""

    def sparse(self) -> None:
        """After `predict`: compute the selected neurons only."""

    def activity(self, sequence: int = 0) -> Activity:
        """What the last `dense` or `sparse` of a step did."""


class PostNorm(Protocol):
    def apply(self) -> None:
        """Replace the hidden states by their norm."""


class Head(Protocol):
    def logits(self) -> np.ndarray:
        """For the chunk's last token, or a row for each sequence of a batch."""


class Site(Protocol):
    """Makes the blocks of one step of a placement: the encoder, a decoder layer or the head."""

    def new_cache(self) -> KVCache: ...

    def copy_cache(self, source: KVCache, target: KVCache, length: int) -> None: ...

    def attention(self, weights: AttentionWeights) -> Attention: ...

    def feed_forward(self, weights: FeedForwardWeights) -> FeedForward: ...

    def post_norm(self, norm: Norm) -> PostNorm: ...

    def head(self, norm: Norm | None, matrix: Matrix) -> Head: ...


class Backend(Protocol):
    chunk: int  # the most tokens that `load` takes

    def load(self, hidden: np.ndarray, start: int, prompt: bool = False) -> None:
        """Take the hidden states [tokens, hidden] of the positions from `start` on.

        One token is a step, unless it is part of a `prompt`: then it is summed as a longer part is.
        """

    def read(self) -> np.ndarray: ...

    def synchronize(self) -> None:
        """Wait for what a GPU has only queued. Needed for timing, never for results."""

    def site(self, step: int) -> Site: ...


@runtime_checkable
class Batching(Protocol):
    """A backend that can step several sequences at once, each with the result it has alone."""

    batch: int  # the most

    def load_batch(self, hidden: np.ndarray, positions: Sequence[int]) -> None: ...

    def join_caches(self, caches: Sequence[KVCache], visible: Sequence[int]) -> KVCache:
        """Stands for a cache, and for `attend`'s `visible`, in a batch."""


def rotary_table(architecture: Architecture, context: int) -> np.ndarray:
    """[position, the cosines then the sines] for pairs (i, i + rotated / 2)."""
    half = architecture.rotated // 2
    frequencies = architecture.rope_theta ** (-np.arange(half) / half)
    angles = np.outer(np.arange(context), frequencies / (architecture.rope_stretch or 1))
    table = architecture.rope_gain * np.concatenate([np.cos(angles), np.sin(angles)], 1)
    return table.astype(np.float32)
