"""What one forward pass is to compute."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .cache import Cache

BATCH = 16  # tokens that are decoded together
PIECE = 32  # prompt tokens that a CPU computes between two steps, while anyone else is waiting

# Prefill computes every neuron, in tiles of tokens. The other two decode: each token has its own
# neurons and its own sums, so its result does not depend on what else is in the batch.
Mode = Literal["prefill", "dense", "sparse"]
# From a row of logits, the values by which its next token will be chosen.
Ranking = Callable[[np.ndarray], np.ndarray]


@dataclass(slots=True)
class Batch:
    """A row for each token. A sequence's rows are together and in order. Prefill has only one."""

    mode: Mode
    caches: Sequence[Cache]
    positions: Sequence[int]
    tokens: Sequence[int]
    logits: bool = True  # for each row when decoding, and for the last in prefill
    # For a screened head, where a sequence's logits will be changed. None asks for all exactly.
    rankings: Mapping[Cache, Ranking | None] = field(default_factory=dict)

    @staticmethod
    def prefill(cache: Cache, tokens: Sequence[int], logits: bool = True) -> Batch:
        positions = range(cache.length, cache.length + len(tokens))
        return Batch("prefill", [cache] * len(tokens), positions, tokens, logits)

    @staticmethod
    def decode(appended: Mapping[Cache, Sequence[int]], dense: bool = False) -> Batch:
        """One token for each of several streams, or several for one, as when checking a draft."""
        caches, positions, tokens = list[Cache](), list[int](), list[int]()
        for cache, own in appended.items():
            caches += [cache] * len(own)
            positions += range(cache.length, cache.length + len(own))
            tokens += own
        return Batch("dense" if dense else "sparse", caches, positions, tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def split(self, chunk: int, rows: int) -> Iterator[Batch]:
        """Into batches of at most `chunk` tokens of prefill, or `rows` of decoding."""
        decodes, count = self.mode != "prefill", len(self.tokens)
        size = rows if decodes else chunk
        if count <= size:
            yield self
            return
        for first in range(0, count, size):
            own = slice(first, first + size)
            logits = self.logits and (decodes or own.stop >= count)
            rows_of = self.caches[own], self.positions[own], self.tokens[own]
            yield Batch(self.mode, *rows_of, logits, self.rankings)
