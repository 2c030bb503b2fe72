"""Continuous batching: generations join and leave between tokens, and prompts take turns."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from ...solver.hardware import MIB
from ..loading.building import Loaded
from ..system.errors import HotcoldError
from .decoding import Decoder, Stream, Totals
from .drafting import Drafters
from .generation import Generation
from .prefill import Prefilled, Prefiller, Slot, common
from .prompt_cache import PromptCache

_WORTH_WAITING = 16  # shared tokens, for which a prompt lets an earlier one go first
_MOVED_AT_ONCE = 128 * MIB  # to or from the prompt cache, between two steps


@dataclass(eq=False)
class _Running:
    generation: Generation
    slot: Slot
    prefill: Iterator[int | Prefilled | None] | None = None  # once it has begun
    stream: Stream | None = None  # once it is past its prompt


class Scheduler:
    """Any thread may `submit`. One at a time calls `step`, for as long as there is `load`."""

    def __init__(
        self,
        loaded: Loaded,
        slots: int,
        check: Callable[[np.ndarray], object],
        store: PromptCache,
        markers: Collection[int],
        drafters: Drafters,
    ) -> None:
        self._model = loaded.model
        self._slots = [Slot(self._model.new_cache()) for _ in range(slots)]
        self._prefiller = Prefiller(self._model, self._slots, store, markers)
        self._turns = count(1)
        self.waiting: deque[Generation] = deque()
        self.running: list[_Running] = []
        self.totals = Totals()
        self.decoder = Decoder(loaded, check, drafters, self.totals)

    @property
    def load(self) -> int:
        """One that has just finished does not count, since its client may be back at once."""
        return len(self.waiting) + sum(not one.generation.finished for one in self.running)

    @property
    def wanted(self) -> int:
        """The load, less what has been cancelled and will go at the next step."""
        generations = {*self.waiting.copy(), *(one.generation for one in self.running)}
        return sum(not (one.finished or one.cancelled) for one in generations)

    def submit(self, generation: Generation) -> None:
        self.waiting.append(generation)

    def step(self) -> None:
        """A piece of one prompt, then a token or more for every generation past its prompt."""
        try:
            self._admit()
            if reading := [one for one in self.running if not one.stream]:
                self._prefill_piece(reading)
            live = [
                one.stream for one in self.running if one.stream and not one.generation.finished
            ]
            for dense in (False, True):
                if batch := [one for one in live if one.generation.job.dense == dense]:
                    self.decoder.step(batch, dense)
        except BaseException as error:  # the caches are now part of the way through a token
            interrupted = HotcoldError("Generation was interrupted. Try again.")
            for one in self.running:
                one.generation.end_with(error if isinstance(error, Exception) else interrupted)
            if not isinstance(error, Exception):
                raise
        finally:
            self.running = [one for one in self.running if not one.generation.finished]

    def _admit(self) -> None:
        for generation in self.waiting.copy():
            if generation.cancelled:
                self.waiting.remove(generation)
                generation.finish("cancelled")
        for one in self.running:
            if one.generation.cancelled:
                one.generation.finish("cancelled")
        self.running = [one for one in self.running if not one.generation.finished]
        while self.waiting and len(self.running) < len(self._slots):
            self.running.append(_Running(self.waiting[0], self._free_slot(self.waiting[0])))
            self.waiting.popleft()

    def _free_slot(self, generation: Generation) -> Slot:
        """One whose prompt this continues, or else the one unused for longest."""

        def preference(slot: Slot) -> tuple[int, int]:
            shared = slot.shared_with(generation)
            return shared if shared >= 0.75 * len(slot.dense) else 0, -slot.turn

        taken = [one.slot for one in self.running]
        slot = max((slot for slot in self._slots if slot not in taken), key=preference)
        slot.turn = next(self._turns)
        return slot

    def _prefill_piece(self, reading: list[_Running]) -> None:
        """Prompts take turns, so that a short one is not stuck behind a long one."""
        ready = [one for i, one in enumerate(reading) if not _follows(one, reading[:i])]
        one = min(ready, key=lambda one: one.slot.turn)
        generation, one.slot.turn = one.generation, next(self._turns)
        if one.prefill is None:
            others = [*self.waiting.copy(), *(other.generation for other in reading)]
            prompts = [other.dense_prompt for other in others if other is not generation]
            one.prefill = self._prefiller.steps(generation, one.slot, prompts)
        self._prefiller.piece, moved = self._model.backend.piece(len(self.running) < 2), 0
        while isinstance(done := next(one.prefill), int):
            if (moved := moved + done) >= _MOVED_AT_ONCE:
                return
        if done:
            generation.cached_tokens = done.cached_tokens
            total = len(generation.source or generation.dense_prompt)
            self.totals.cached_tokens += done.cached_tokens
            self.totals.prompt_tokens += total - done.cached_tokens
            one.stream = self.decoder.begin(generation, one.slot.cache, done.logits)


def _follows(one: _Running, earlier: list[_Running]) -> bool:
    """Whether an earlier prompt is about to compute much of this one."""
    prompt = one.generation.dense_prompt
    return any(
        common(prompt, other.generation.dense_prompt)
        >= other.slot.shared_with(other.generation) + _WORTH_WAITING
        for other in earlier
    )
