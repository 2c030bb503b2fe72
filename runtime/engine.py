"""Generating text from a bundle."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Literal

import numpy as np

from .bundle import REMEDY, Bundle
from .devices import Devices, load
from .errors import HotcoldError
from .model import Model, run_dense, run_sparse
from .placement import choose_context
from .sampling import Sampler, Sampling
from .tokenizer import TextStream

_LONGEST_TOKEN = 256  # characters; lets a huge prompt be refused without tokenising it


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # the new ones, with the end token if there was one
    finish_reason: Literal["stop", "length", "context"]
    prompt_tokens: int
    first_token_seconds: float
    tokens_per_second: float  # after the first token


def load_model(bundle: Bundle, context: int, threads: int | None = None) -> Model:
    """On the CPU."""
    return load(bundle, context, threads, Devices(device="cpu")).model


def check_finite(logits: np.ndarray, bundle: Bundle) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise HotcoldError(f"{bundle.folder} is damaged (its logits are not finite). {REMEDY}")
    return logits


class Engine:
    """A loaded bundle. Calls from several threads take turns."""

    def __init__(
        self,
        bundle: str | Path,
        *,
        threads: int | None = None,
        context: int | None = None,
        devices: Devices | None = None,
    ) -> None:
        self._bundle = Bundle(bundle)
        self._tokenizer = self._bundle.tokenizer
        planned = self._bundle.placement.context
        self.context = choose_context(
            self._bundle.architecture, planned if context is None else context
        )
        loaded = load(self._bundle, self.context, threads, devices or Devices())
        self._model, self.notice = loaded.model, loaded.notice  # where it runs, and why
        self._state = self._model.new_state()
        self._lock = Lock()

    def chat_prompt(self, messages: list[dict[str, str]]) -> list[int]:
        """The tokens that ask for the assistant's next turn."""
        return self._tokenizer.encode_chat(messages, add_generation_prompt=True)

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int = 128,
        sampling: Sampling | None = None,
        stop: str | Sequence[str] = (),
        dense: bool = False,
        on_text: Callable[[str], None] | None = None,
    ) -> Completion:
        """Continue raw text or tokens. `on_text` gets each piece as soon as it is certain."""
        if max_tokens < 1:
            raise HotcoldError(f"Cannot generate {max_tokens} tokens. Ask for 1 or more.")
        tokens, settings = self._prompt_tokens(prompt), self._tokenizer.settings
        history, source = list(tokens), list[int]()
        if self._bundle.architecture.has_encoder:
            history, source = [settings.start_token], tokens
        first_new, pieces = len(history), []
        sampler = Sampler(sampling or Sampling())
        stream = TextStream(self._tokenizer, history, [stop] if isinstance(stop, str) else stop)

        def emit(text: str) -> None:
            pieces.append(text)
            if text and on_text:
                on_text(text)

        with self._lock:
            times = [time.perf_counter()]
            logits = self._model.begin(self._state, history, source)
            while True:
                token = sampler.choose(check_finite(logits, self._bundle), history)
                history.append(token)
                times.append(time.perf_counter())
                ended = token in settings.end_tokens
                emit("" if ended else stream.push(token))
                enough = len(history) - first_new == max_tokens
                if ended or stream.stopped or enough or self._state.length == self.context:
                    break
                logits = self._model.step(self._state, token, run_dense if dense else run_sparse)
        emit(stream.finish())

        decoding = times[1:] if len(times) > 2 else times
        return Completion(
            text="".join(pieces),
            token_ids=history[first_new:],
            finish_reason="stop" if ended or stream.stopped else "length" if enough else "context",
            prompt_tokens=len(tokens),
            first_token_seconds=times[1] - times[0],
            tokens_per_second=(len(decoding) - 1) / (decoding[-1] - decoding[0]),
        )

    def _prompt_tokens(self, prompt: str | Sequence[int]) -> list[int]:
        if len(prompt) > _LONGEST_TOKEN * self.context:
            raise self._too_long("The prompt is far longer than")
        tokens = self._tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt)
        self._tokenizer.check(tokens)
        if not tokens:
            raise HotcoldError("The prompt is empty. Give some text to continue.")
        if len(tokens) > self.context:
            raise self._too_long(f"The prompt has {len(tokens):,} tokens, more than")
        return tokens

    def _too_long(self, cause: str) -> HotcoldError:
        limit = self._bundle.architecture.max_context
        longer = f", or raise the context (-c) up to {limit:,}" if self.context < limit else ""
        return HotcoldError(f"{cause} the context of {self.context:,} tokens. Shorten it{longer}.")
