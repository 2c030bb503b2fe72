"""A loaded bundle and its scheduler: what `Engine`, the terminal chat and the server share."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from ...solver.cost import Cost, all_in_ram, total_cost
from ..bundle.reader import REMEDY, Bundle
from ..loading.building import Loaded, load
from ..loading.placements import Chooser, Devices
from ..model.traffic import traffic_of
from ..placement.budget import show_size
from ..placement.stored import choose_context
from ..system.errors import HotcoldError
from ..text.prompts import prompt_tokens
from .decoding import Speculate, check_speculate
from .drafting import DRAFTERS, Drafters
from .generation import Completion, Event, Generation, Job, Token
from .prompt_caching import PromptCaching
from .sampling import Sampling
from .scheduler import Scheduler
from .tiers import RamTier

if TYPE_CHECKING:
    from ..text.chat_format import ChatFormat
    from ..text.grammar.constraint import Constraint, Grammars, Schema

_MOST_SLOTS = 256
_USUAL_SLOTS = 4
_POLL_SECONDS = 0.005

Prompt = str | Sequence[int]


def check_finite(logits: np.ndarray, bundle: Bundle) -> np.ndarray:
    """Also that they came from the right weights."""
    bundle.check_unchanged()
    # Either finds a NaN, and together they take half as long as `np.isfinite`.
    if not math.isfinite(logits.item(logits.argmax()) - logits.item(logits.argmin())):
        raise HotcoldError(f"{bundle.folder} is damaged (its logits are not finite). {REMEDY}")
    return logits


def _cost(chooser: Chooser, loaded: Loaded) -> Cost:
    if placement := loaded.placement:
        return total_cost(chooser.layout.problem_of(placement), placement.choices)
    budget, weights = chooser.budget, chooser.bundle.manifest.weights
    return all_in_ram(
        chooser.layout.problem(weights, chooser.context, budget.slots, budget.hardware, budget.kv)
    )


class Runner:
    def __init__(
        self,
        folder: str | Path,
        threads: int | None = None,
        context: int | None = None,
        devices: Devices | None = None,
        slots: int | None = 1,
        prompt_cache: PromptCaching | None = None,
        speculate: Speculate = "auto",
    ) -> None:
        """With None for `slots`: as many as were solved for, or a few if there is RAM to spare."""
        check_speculate(speculate)
        self.bundle = Bundle(folder)
        self.bundle.check_unchanged()
        self.tokenizer, plan = self.bundle.tokenizer, self.bundle.placement
        self.has_encoder = self.bundle.spec.has_encoder
        self.context = choose_context(
            self.bundle.spec, plan.context if context is None else context
        )
        devices = devices or Devices()
        if slots is None:
            spare = (
                plan.slots == 1
                and Chooser(self.bundle, self.context, _USUAL_SLOTS, devices).fits_in_ram
            )
            slots = _USUAL_SLOTS if spare else plan.slots
        self.slots = slots
        if not 1 <= self.slots <= _MOST_SLOTS:
            raise HotcoldError(f"Cannot have {self.slots} slots. Give from 1 to {_MOST_SLOTS}.")
        chooser = Chooser(self.bundle, self.context, self.slots, devices)  # while the RAM is free
        loaded = load(self.bundle, self.context, threads, devices, self.slots)
        self.kv_bytes = self.slots * loaded.model.spec.state_bytes(self.context)
        self.notice, self.traffic = loaded.notice, partial(traffic_of, loaded.model.backend)
        self.placement = loaded.placement  # None if all of it is in RAM
        self.cost = _cost(chooser, loaded)  # of the weights and the slots
        spare_ram = max(0, (chooser.budget.ram_limit or 0) - self.cost.ram_bytes)
        drafters = self._choose_drafters(speculate, spare_ram)
        self._open_prompt_cache(
            prompt_cache or PromptCaching(), loaded, spare_ram - self.drafting_bytes
        )
        check, markers = partial(check_finite, bundle=self.bundle), self.tokenizer.special.values()
        self.scheduler = Scheduler(
            loaded, self.slots, check, self.prompt_cache, set(markers), drafters
        )
        self._stepping = threading.Lock()

    def tokens(self, prompt: Prompt) -> list[int]:
        return prompt_tokens(prompt, self.tokenizer, self.context)

    def check_sampling(self, sampling: Sampling) -> Sampling:
        self.tokenizer.check(list(sampling.logit_bias))
        return sampling

    def constraint(
        self, gbnf: str | None, schema: "Schema | None", cancelled: threading.Event | None = None
    ) -> "Constraint | None":
        if gbnf is None and schema is None:
            return None
        return self._grammars.compile(gbnf, schema, cancelled)

    def chat_format(self, template: str | None, arguments: Mapping[str, Any]) -> "ChatFormat":
        from ..text.chat_format import ChatFormat  # Jinja is slow to import

        return ChatFormat(self.tokenizer, template, arguments, self.has_encoder)

    def submit(self, job: Job, listen: Callable[[Event], None]) -> Generation:
        generation = Generation(job, listen, self.tokenizer, self.context, self.has_encoder)
        self.scheduler.submit(generation)
        return generation

    def run(
        self, jobs: Iterable[Job], cancel: threading.Event | None = None
    ) -> Iterator[tuple[int, Token | Completion]]:
        """Each job's events with its index. The calling threads take turns to run the model."""
        events: SimpleQueue[tuple[int, Event]] = SimpleQueue()
        upcoming, unfinished = enumerate(jobs), dict[int, Generation]()

        def listen(index: int, event: Event) -> None:
            events.put((index, event))

        try:
            while True:
                for index, job in islice(upcoming, self.slots - len(unfinished)):
                    unfinished[index] = self.submit(job, partial(listen, index))
                if not unfinished:
                    return
                if cancel and cancel.is_set():
                    for generation in unfinished.values():
                        generation.cancel()
                if events.empty():
                    self._step_or_wait()
                    continue
                index, event = events.get()
                if isinstance(event, Exception):
                    raise event
                if isinstance(event, Completion):
                    del unfinished[index]
                yield index, event
        finally:
            for generation in unfinished.values():
                generation.cancel()

    def _choose_drafters(self, speculate: Speculate, spare_ram: int) -> Drafters:
        """A recurrent state is copied before each draft, which the RAM budget must allow."""
        spec, self.drafting_bytes = self.bundle.spec, 0
        if speculate == "off":
            return ()
        size = self.slots * spec.snapshot_bytes(self.context) * spec.is_recurrent
        if size > spare_ram:
            self.notice += f" Speculation is off: it needs {show_size(size)} of spare RAM."
            return ()
        self.drafting_bytes = size
        return DRAFTERS

    def _open_prompt_cache(self, caching: PromptCaching, loaded: Loaded, spare_ram: int) -> None:
        if self.has_encoder:  # whose reading of one prompt is no use for any other
            self.notice += " An encoder's prompts are not cached." * bool(caching.folder)
            caching = PromptCaching(ram=0)
        self.prompt_cache_bytes = caching.share_of(spare_ram)
        if self.prompt_cache_bytes < (caching.ram or 0):
            left = show_size(self.prompt_cache_bytes)
            self.notice += f" The RAM budget leaves only {left} for idle prompts."
        self.idle_prompts = RamTier(self.prompt_cache_bytes)
        self.prompt_cache = caching.open(self.bundle, loaded, self.idle_prompts)

    def _step_or_wait(self) -> None:
        if self._stepping.acquire(timeout=_POLL_SECONDS):  # else another thread is doing it for us
            try:
                self.scheduler.step()
            finally:
                self._stepping.release()

    @cached_property
    def _grammars(self) -> "Grammars":
        from ..text.grammar.constraint import Grammars

        return Grammars(self.tokenizer)
