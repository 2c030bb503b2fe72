"""One pass for several streams: each one's last token, and a draft of what may follow it.

Every token is chosen as it would be alone, from logits that do not depend on the batch. A draft
only decides whether the next row's logits are of any use, so it cannot change a text.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from ..loading.building import Loaded
from ..model.backend import Activity
from ..model.batch import BATCH, Batch
from ..model.cache import Cache
from ..model.forward import Intercept, Operation
from ..model.traffic import slowest, traffic_of
from ..system.errors import HotcoldError
from .draft_lengths import Costs, choose_lengths
from .drafting import Drafter, Drafters, Guess
from .generation import Generation, LayerShares

Speculate = Literal["auto", "off"]
_WATCH_SECONDS = 0.2


def check_speculate(value: str) -> None:
    if value not in get_args(Speculate):
        raise HotcoldError(f"speculate cannot be {value!r}. Give auto or off.")


@dataclass
class Totals:
    prompt_tokens: int = 0  # computed
    cached_tokens: int = 0
    decoded_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    batches: int = 0


@dataclass(eq=False)
class Stream:
    """A generation that is past its prompt."""

    generation: Generation
    cache: Cache
    drafters: list[Drafter]
    watched: float = 0.0

    @property
    def unread(self) -> list[int]:
        """Its last token, and any that a recurrent state has had to go back before."""
        return self.generation.history[self.cache.length :]


class Decoder:
    def __init__(
        self,
        loaded: Loaded,
        check: Callable[[np.ndarray], object],
        drafters: Drafters,
        totals: Totals,
    ) -> None:
        self._model, self._check, self._totals = loaded.model, check, totals
        self.drafters, self._recurrent = drafters, loaded.model.spec.is_recurrent
        self._costs: dict[tuple[int, bool], Costs] = {}  # by the streams, and whether dense
        self._tiered, self._slow_bytes = bool(traffic_of(self._model.backend)), 0
        placement, ffns = loaded.placement, len(self._model.spec.ffns)
        self._gpu_neurons = placement.gpu_neurons if placement else [0] * ffns

    def begin(self, generation: Generation, cache: Cache, logits: np.ndarray) -> Stream:
        """With the logits that follow its prompt."""
        stream = Stream(generation, cache, [make(generation) for make in self.drafters])
        for costs in self._costs.values():
            costs.restart()
        self._advance(stream, lambda: logits, None)
        return stream

    def step(self, streams: list[Stream], dense: bool) -> None:
        """Gives each at least one token."""
        if (costs := self._costs.get((len(streams), dense))) is None:
            costs = self._costs[len(streams), dense] = Costs(len(streams))
        self._draft(streams, costs)
        batch = Batch.decode(
            {one.cache: one.unread + one.generation.draft for one in streams}, dense
        )
        if self._model.weights.screen and not dense:
            batch.rankings = {one.cache: one.generation.ranking() for one in streams}
        self._totals.batches += 1

        start, choosing = time.perf_counter(), 0.0
        drafting = (one.cache for one in streams if one.generation.draft)
        before = {cache: cache.snapshot() for cache in drafting if self._recurrent}
        wrong = set[Cache]()
        own = {one.cache: one for one in streams}
        outcomes = self._model.outcomes(batch, self._watching(streams))
        for row, outcome in enumerate(outcomes):
            if row == 0 and self._tiered:
                self._share_traffic(streams)
            one, position = own[batch.caches[row]], batch.positions[row]
            history = one.generation.history
            if one.generation.finished or one.cache in wrong:
                continue
            if history[position] != batch.tokens[row]:
                wrong.add(one.cache)
            elif position == len(history) - 1:
                began = time.perf_counter()
                self._totals.decoded_tokens += 1
                self._advance(one, outcome.logits, outcome.hidden)
                choosing += time.perf_counter() - began
        for cache in wrong:
            if self._recurrent:  # which cannot be cut, so the next pass takes those tokens again
                cache.restore(before[cache])
            else:
                cache.truncate(len(own[cache].generation.history) - 1)
        costs.record(len(batch) - len(streams), time.perf_counter() - start - choosing)

    def _share_traffic(self, streams: list[Stream]) -> None:
        total = slowest(traffic_of(self._model.backend)).slow_bytes
        for one in streams:
            one.generation.slow_tier_bytes += (total - self._slow_bytes) / len(streams)
        self._slow_bytes = total

    def _draft(self, streams: list[Stream], costs: Costs) -> None:
        rows = sum(len(one.unread) for one in streams)
        room = BATCH - rows if self.drafters and costs.known else 0
        guesses = [_guesses(one, room) for one in streams]
        chances = [[guess.chance for guess in own] for own in guesses]
        lengths = choose_lengths(chances, costs, room, rows - len(streams), self._recurrent)
        for one, own, length in zip(streams, guesses, lengths, strict=True):
            one.generation.expect([guess.token for guess in own[:length]])
            self._totals.drafted_tokens += length

    def _advance(
        self,
        stream: Stream,
        logits: Callable[[], np.ndarray],
        hidden: Callable[[], np.ndarray] | None,
    ) -> None:
        if (generation := stream.generation).finished:
            return
        accepted = generation.accepted_tokens
        try:
            self._check(found := logits())
            generation.advance(found)
            for drafter in () if generation.finished else stream.drafters:
                drafter.follow(hidden)
        except Exception as error:  # its own trouble, which must not reach the others
            generation.end_with(error)
        self._totals.accepted_tokens += generation.accepted_tokens - accepted

    def _watching(self, streams: list[Stream]) -> Intercept | None:
        """Now and then, notes what the layers do for the row that gives each its next token."""
        now, asking = time.monotonic(), [one for one in streams if one.generation.job.watch]
        if not any(now > one.watched + _WATCH_SECONDS for one in asking):
            return None
        rows: dict[tuple[Cache, int], list[LayerShares]] = {}
        for one in asking:
            one.watched = now
            one.generation.layers = rows[one.cache, len(one.generation.history) - 1] = []

        def intercept(operation: Operation, batch: Batch) -> None:
            operation.run(batch)
            if not (operation.ffn and operation.kind == "ffn"):
                return
            for row, place in enumerate(zip(batch.caches, batch.positions, strict=True)):
                if place in rows:
                    activity = operation.ffn.activity(batch, row)
                    rows[place].append(_shares(activity, self._gpu_neurons[operation.index]))

        return intercept


def _guesses(stream: Stream, room: int) -> list[Guess]:
    """None while a recurrent state is catching up, or it might never do so."""
    most, guesses = min(room, stream.generation.room - 1), list[Guess]()
    try:
        for drafter in stream.drafters if len(stream.unread) == 1 else ():
            if len(guesses) < most:
                guesses += drafter.extend([guess.token for guess in guesses], most - len(guesses))
    except Exception as error:  # as in `_advance`
        stream.generation.end_with(error)
        return []
    return guesses


def _shares(activity: Activity, on_gpu: int) -> LayerShares:
    parts = (activity.selected, activity.kept[:on_gpu], activity.kept[on_gpu:])
    return LayerShares(*(round(int(np.count_nonzero(p)) / len(activity.kept), 4) for p in parts))
