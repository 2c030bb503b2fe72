"""Generating text from a bundle: the interface for Python programs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .backends.cpu.backend import CpuBackend
from .bundle.reader import Bundle
from .generate.decoding import Speculate
from .generate.generation import Completion, Job, Token
from .generate.prompt_caching import PromptCaching
from .generate.runner import Prompt, Runner
from .generate.sampling import Sampling
from .jit.target import choose_threads
from .loading.placements import Devices
from .model.forward import Model
from .system.errors import HotcoldError

__all__ = ["Completion", "Devices", "Engine", "Sampling", "load_model"]


def load_model(bundle: Bundle, context: int, threads: int | None = None) -> Model:
    """On the CPU, with no budget: the system pages what does not fit."""
    return Model(bundle.weights, CpuBackend(bundle.spec, context, choose_threads(threads)))


class Engine:
    """A loaded bundle. Threads may share it, and up to `slots` texts are decoded together."""

    def __init__(
        self,
        bundle: str | Path,
        *,
        threads: int | None = None,
        context: int | None = None,
        devices: Devices | None = None,
        slots: int | None = 1,
        prompt_cache: str | Path | None = None,
        prompt_cache_size: str | float | None = None,
        prompt_cache_ram: str | float | None = None,
        speculate: Speculate = "auto",
    ) -> None:
        caching = PromptCaching.parse(prompt_cache, prompt_cache_size, prompt_cache_ram)
        self._runner = Runner(bundle, threads, context, devices, slots, caching, speculate)
        self.context = self._runner.context
        self.notice = self._runner.notice  # where it runs, and why
        self.model_sampling = self._runner.bundle.manifest.sampling  # what its authors recommend

    def chat_prompt(
        self, messages: list[dict[str, str]], template: str | None = None, **arguments: Any
    ) -> list[int]:
        """The tokens that ask for the assistant's next turn. `template` is a name or Jinja text."""
        return self._runner.chat_format(template, arguments).prompt(messages, self.context)

    def generate(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 128,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
        grammar: str | None = None,
        json_schema: str | Mapping[str, Any] | None = None,
        dense: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Completion:
        """Continue raw text or tokens. `on_text` gets each piece as soon as it is certain."""
        tokens = self._runner.tokens(prompt)
        job = self._job(max_tokens, sampling, stop, grammar, json_schema, dense)
        for _, event in self._runner.run([replace(job, prompt=tokens)]):
            if on_text and isinstance(event, Token) and event.text:
                on_text(event.text)
        assert isinstance(event, Completion)
        return event

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        max_tokens: int = 128,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
        grammar: str | None = None,
        json_schema: str | Mapping[str, Any] | None = None,
        dense: bool = False,
    ) -> Iterator[Completion]:
        """What `generate` gives for each prompt, in order. All are checked before any is begun."""
        if isinstance(prompts, str):
            raise HotcoldError("generate_many takes a list of prompts. For one, use generate.")
        job, jobs = self._job(max_tokens, sampling, stop, grammar, json_schema, dense), []
        for number, prompt in enumerate(prompts, 1):
            try:
                jobs.append(replace(job, prompt=self._runner.tokens(prompt)))
            except HotcoldError as error:
                raise HotcoldError(f"Prompt {number}: {error}") from None
        return self._in_order(jobs)

    def _in_order(self, jobs: list[Job]) -> Iterator[Completion]:
        early, due = dict[int, Completion](), 0
        for index, event in self._runner.run(jobs):
            if isinstance(event, Completion):
                early[index] = event
            while due in early:
                yield early.pop(due)
                due += 1

    def _job(
        self,
        max_tokens: int,
        sampling: Sampling | None,
        stop: str | Sequence[str],
        grammar: str | None,
        json_schema: str | Mapping[str, Any] | None,
        dense: bool,
    ) -> Job:
        """All but its prompt."""
        if max_tokens < 1:
            raise HotcoldError(f"Cannot generate {max_tokens} tokens. Ask for 1 or more.")
        return Job(
            prompt=[],
            max_tokens=max_tokens,
            sampling=self._runner.check_sampling(sampling or Sampling()),
            stop=[stop] if isinstance(stop, str) else stop,
            constraint=self._runner.constraint(grammar, json_schema),
            dense=dense,
        )
