"""Bringing a slot to the end of a prompt, from the longest prefix that is held anywhere.

Only a prompt's KV, which is computed densely, is ever reused. A new token's comes from the sparse
path and differs, so reusing it would make an answer depend on what had been asked before.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ..model.batch import Batch
from ..model.blocks import CHUNK
from ..model.cache import Cache, Snapshot
from ..model.forward import Model
from .generation import Generation
from .prompt_cache import PAGE, Prefixes, PromptCache

# A prefix is kept from so many tokens before its prompt's end. Then it still serves the same
# prompt again, and a chat whose template writes the reply's opening otherwise in its history.
TAIL = 8
WORTH_KEEPING = 32  # tokens
_WIDEST_GAP = 4096  # tokens between the prefixes that are kept of a model that forgets
_FIRST_MESSAGES = 2  # whose ends are kept likewise: a system message, and a developer's


@dataclass(eq=False)
class Slot:
    """One cache. It keeps its last prompt while it is free."""

    cache: Cache
    source: list[int] = field(default_factory=list)
    dense: list[int] = field(default_factory=list)  # the tokens whose KV can be reused
    snapshot: Snapshot | None = None  # from after those, once it has gone on to decode
    turn: int = 0  # when it was last used

    def shared_with(self, generation: Generation) -> int:
        prompt = generation.dense_prompt
        shared = common(self.dense, prompt) if self.source == generation.source else 0
        held = min(shared, len(prompt) - 1) >= (self.snapshot or self.cache).shortest
        return shared if held else 0  # a window or a recurrent state may have moved on from it


@dataclass(frozen=True)
class Prefilled:
    logits: np.ndarray
    cached_tokens: int


@dataclass
class Prefiller:
    model: Model
    slots: list[Slot]
    store: PromptCache
    markers: Collection[int]  # the special tokens
    piece: int = CHUNK  # how many tokens to compute at once; it may change between steps

    def steps(
        self, generation: Generation, slot: Slot, others: list[list[int]]
    ) -> Iterator[int | Prefilled | None]:
        """Bytes as they are moved, None after each piece that is computed, and last the result.

        `others` are the prompts that are on their way. It may be abandoned at any point.
        """
        prompt, spec, computed = generation.dense_prompt, self.model.spec, 0
        tail, forgets = len(prompt) - TAIL, spec.snapshot_bytes(slot.cache.context) > 0
        prefixes, marks = Prefixes(self.store, prompt, slot.cache), list[int]()
        stops = [tail] if spec.is_recurrent else []
        if self.store.tiers and tail >= WORTH_KEEPING:
            if forgets:  # what it has moved on from cannot be kept afterwards
                alike = [*others, *(other.dense for other in self.slots)]
                forks = {prefixes.seen(), *(common(prompt, other) for other in alike)}
                marks = self._marks(prompt, forks)
                stops += marks
            marks = [*(marks if forgets else range(PAGE, tail, PAGE)), tail]
            yield from self._load(generation, slot, prefixes)

        while True:
            start, shared = self._take_longest(generation, slot)
            end = min(start + self.piece, len(prompt), *(stop for stop in stops if stop > start))
            if spec.is_recurrent and start >= tail:
                slot.snapshot = slot.cache.snapshot()
            batch = Batch.prefill(slot.cache, prompt[start:end], logits=end == len(prompt))
            logits = self.model.forward(batch).copy()
            slot.dense = slot.dense if slot.snapshot else prompt[:end]
            computed += end - start
            if passed := bisect_right(marks, end):
                yield from prefixes.keep(marks[passed - 1])
                del marks[:passed]
            if end == len(prompt):
                break
            yield None
        slot.snapshot = slot.snapshot or slot.cache.snapshot()
        encoded = len(generation.source) if shared else 0
        yield Prefilled(logits[0], encoded or len(prompt) - computed)

    def _load(self, generation: Generation, slot: Slot, prefixes: Prefixes) -> Iterator[int]:
        """From the prompt cache, if that has more than any slot."""
        prompt = generation.dense_prompt
        in_place = common(slot.dense, prompt)
        while (length := prefixes.longest()) > max(s.shared_with(generation) for s in self.slots):
            slot.dense, slot.snapshot = [], None
            if (yield from prefixes.load(length, in_place)):
                slot.dense = prompt[:length]
                return

    def _take_longest(self, generation: Generation, slot: Slot) -> tuple[int, int]:
        """Of the slots' prefixes. Returns where to go on, and how many tokens were the same."""
        prompt = generation.dense_prompt
        best = max(self.slots, key=lambda other: (other.shared_with(generation), other is slot))
        shared, snapshot = best.shared_with(generation), best.snapshot
        start = min(shared, len(prompt) - 1)  # the last token is needed for its logits
        slot.dense, slot.source, slot.snapshot = [], generation.source, None
        if not shared:
            self.model.start(slot.cache, generation.source)
        elif best is slot and not snapshot:
            slot.cache.truncate(start)
        else:
            slot.cache.restore(snapshot or best.cache.snapshot(), start)
        slot.dense = prompt[:start]
        return start, shared

    def _marks(self, prompt: list[int], forks: set[int]) -> list[int]:
        """Where later prompts are likely to part from this one, since no state can be kept of all.

        That is where others have, after its first messages, and at lengths that double.
        """
        markers = [-1, *(index for index, token in enumerate(prompt) if token in self.markers)]
        messages = [end + 1 for begin, end in pairwise(markers) if end - begin > WORTH_KEEPING]
        regular, length = [], 2 * PAGE
        while length < len(prompt):
            regular.append(length)
            length += min(length, _WIDEST_GAP)
        marks = [0]
        for mark in sorted({*forks, *messages[:_FIRST_MESSAGES], *regular}):
            if marks[-1] + WORTH_KEEPING <= mark < len(prompt) - TAIL:
                marks.append(mark)
        return marks[1:]


def common(one: list[int], other: list[int]) -> int:
    """The length of their common prefix."""
    length = min(len(one), len(other))
    if one[:length] == other[:length]:
        return length
    return next(index for index in range(length) if one[index] != other[index])
