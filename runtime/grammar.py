"""Keeping output within a GBNF grammar or a JSON schema, with llguidance."""

import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import llguidance
import numpy as np

from .errors import HotcoldError, first_line
from .gbnf import to_lark
from .tokenizer import Tokenizer

LONGEST_GRAMMAR = 100_000  # characters
_TRIAL_SECONDS, _POLL_SECONDS = 5, 0.005
_SPARE_SECONDS, _TOKEN_SECONDS = 1, 0.02  # of processor time; the second is earned by each token
_LIMITS = llguidance.LLParserLimits(step_max_items=500_000, verbose_errors=False)
# Given free whitespace, a small model may never write anything else.
_ONE_LINE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}

Schema = str | bool | Mapping[str, Any]

_passed = deque[str](maxlen=64)  # their trial


class GrammarError(HotcoldError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The grammar or schema cannot be used ({cause}). Correct or simplify it.")


class Constraint:
    """A grammar, and how far a text has come in it."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher, self._seconds = matcher, float(_SPARE_SECONDS)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy())

    def allowed(self) -> np.ndarray:
        """For each token, whether it may come next."""
        start = time.thread_time()
        bias = self._matcher.compute_logit_bias()
        self._check()
        self._seconds += _TOKEN_SECONDS - (time.thread_time() - start)
        if self._seconds < 0:  # others are waiting for this thread
            raise GrammarError(f"it takes over {1000 * _TOKEN_SECONDS:.0f} ms for each token")
        return np.frombuffer(bias, np.uint8) != 0

    def advance(self, token: int) -> bool:
        """Returns whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if error := self._matcher.get_error():
            stuck = error.startswith("NoExtension") or "doesn't satisfy the grammar" in error
            cause = first_line(ValueError(error))
            raise GrammarError("no token of this model can continue it" if stuck else cause)


class Grammars:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def compile(
        self, gbnf: str | None, schema: Schema | None, cancelled: threading.Event | None = None
    ) -> Constraint:
        """Gives up with a HotcoldError once `cancelled` is set."""
        cancelled = cancelled or threading.Event()
        _check_wanted(cancelled)
        if gbnf is not None and schema is not None:
            raise HotcoldError("Both a grammar and a JSON schema were given. Keep one.")
        try:
            text = gbnf if gbnf is not None else schema
            text = text if isinstance(text, str) else json.dumps(text)
            if len(text) > LONGEST_GRAMMAR:
                raise ValueError(f"it is longer than {LONGEST_GRAMMAR:,} characters")
            if gbnf is not None:
                grammar = llguidance.LLMatcher.grammar_from_lark(to_lark(text))
            else:
                parsed = json.loads(text)
                grammar = llguidance.LLMatcher.grammar_from_json_schema(
                    json.dumps({} if parsed is True else parsed), defaults=_ONE_LINE
                )
        except (ValueError, TypeError, RecursionError) as error:
            raise GrammarError(first_line(error)) from None
        _try_elsewhere(grammar, cancelled)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        Constraint(matcher.deep_copy()).allowed()  # an unsupported schema shows only now
        return Constraint(matcher)

    @cached_property
    def _vocabulary(self) -> llguidance.LLTokenizer:
        tokenizer, described = self._tokenizer, json.loads(self._tokenizer.as_json())
        if (decoder := described["decoder"] or {}).get("type") == "Metaspace":
            # llguidance knows SentencePiece's spaces only as Llama's tokenizers describe them.
            space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}}
            steps = [space | {"content": " "}, {"type": "ByteFallback"}]
            described["decoder"] = {"type": "Sequence", "decoders": steps}
            # It also tokenises text that a grammar forces, in which every space counts.
            described["normalizer"] = None
            described["pre_tokenizer"] = decoder | {"prepend_scheme": "never"}
        try:
            ends = list(tokenizer.settings.end_tokens) or None
            return llguidance.LLTokenizer(json.dumps(described), tokenizer.vocabulary, ends)
        except ValueError as error:
            raise HotcoldError(
                f"Grammars do not work with this model's tokenizer ({first_line(error)}). "
                "Leave the grammar or schema out."
            ) from None


def _try_elsewhere(grammar: str, cancelled: threading.Event) -> None:
    """Some grammars overflow llguidance's stack or keep it busy for minutes."""
    if grammar in _passed:
        return
    deadline = time.monotonic() + _TRIAL_SECONDS
    while (status := _run_trial(grammar, deadline, cancelled)) in (-signal.SIGTERM, -signal.SIGINT):
        pass  # a service manager signals every process, which says nothing about the grammar
    if status:
        raise GrammarError("it is nested too deeply")
    _passed.append(grammar)


def _run_trial(grammar: str, deadline: float, cancelled: threading.Event) -> int:
    command = [sys.executable, "-P", str(Path(__file__).with_name("grammar_trial.py"))]
    with tempfile.TemporaryFile() as source:
        source.write(grammar.encode())
        source.seek(0)
        # Its own session keeps it from signals that are meant for us.
        child = subprocess.Popen(
            command, stdin=source, stderr=subprocess.DEVNULL, start_new_session=True
        )
    try:
        while child.poll() is None:
            cancelled.wait(_POLL_SECONDS)
            _check_wanted(cancelled)
            if time.monotonic() > deadline:
                raise GrammarError(f"compiling it took over {_TRIAL_SECONDS} s")
        return child.returncode
    finally:
        child.kill()
        child.wait()


def _check_wanted(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise HotcoldError("Compiling the grammar was cancelled.")
