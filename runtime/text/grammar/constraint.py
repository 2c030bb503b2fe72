"""Keeping output within a GBNF grammar or a JSON schema, with llguidance."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from tempfile import TemporaryFile
from typing import Any

import llguidance
import msgspec
import numpy as np

from ...system.errors import HotcoldError, first_line
from ..tokenizer import Tokenizer
from .calls import Calls
from .lark import Lark
from .schema_unique import UniqueItems
from .vocabulary import Vocabulary

LONGEST_GRAMMAR = 100_000  # characters
_LONGEST_TOOLS = 1_000_000  # characters, in all their schemas
_TRIAL_SECONDS, _POLL_SECONDS = 5, 0.005
_MOST_KEPT = 64  # translations
_SPARE_SECONDS, _TOKEN_SECONDS = 1, 0.02  # of processor time; the second is earned by each token
_USUAL_VOCABULARY = 32_000  # a larger one earns more, in proportion
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000, step_max_items=2_000_000, verbose_errors=False
)
_STUCK = "no token of this model can continue it"

Schema = str | bool | Mapping[str, Any]


class GrammarError(HotcoldError):
    def __init__(self, cause: str) -> None:
        cause = " ".join(cause.splitlines())
        super().__init__(f"The grammar or schema cannot be used ({cause}). Correct or simplify it.")


class Constraint:
    """A grammar, and how far a text has come in it."""

    def __init__(self, matcher: llguidance.LLMatcher, unique: UniqueItems | None = None) -> None:
        self._matcher, self._unique, self._seconds = matcher, unique, float(_SPARE_SECONDS)

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._unique and self._unique.copy())

    def allowed(self) -> np.ndarray:
        """For each token, whether it may come next."""
        start = time.thread_time()
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        self._check()
        if self._unique:
            self._unique.restrict(allowed)
            if not allowed.any():
                raise GrammarError('"uniqueItems" needs more distinct items than there are')
        earned = _TOKEN_SECONDS * max(1, len(allowed) / _USUAL_VOCABULARY)
        self._seconds += earned - (time.thread_time() - start)
        if self._seconds < 0:  # others are waiting for this thread
            raise GrammarError(f"it takes over {1000 * earned:.0f} ms for each token")
        return allowed

    def advance(self, token: int) -> bool:
        """Returns whether nothing more can follow."""
        self._matcher.consume_token(token)
        self._check()
        if self._unique and not self._unique.advance(token):
            raise GrammarError('an item was repeated despite "uniqueItems"')
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice. `allowed` would do this work anyway."""
        start = time.thread_time()
        tokens = self._matcher.compute_ff_tokens()
        self._seconds -= time.thread_time() - start
        return tokens

    @property
    def is_whole(self) -> bool:
        """Whether the text may end here."""
        return self._matcher.is_accepting()

    def _check(self) -> None:
        if error := self._matcher.get_error():
            stuck = error.startswith("NoExtension") or "doesn't satisfy the grammar" in error
            raise GrammarError(_STUCK if stuck else " ".join(error.split())[:1000])


class Grammars:
    """Compiles grammars for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, spelt: Collection[int] = ()) -> None:
        """A grammar can match the `spelt` special tokens by their text."""
        self._tokenizer, self._translated = tokenizer, dict[str, dict[str, Any]]()
        self._spelt = spelt
        self._vocabulary: Vocabulary | None = None

    def compile(
        self, gbnf: str | None, schema: Schema | None, cancelled: threading.Event | None = None
    ) -> Constraint:
        """Gives up with a HotcoldError once `cancelled` is set."""
        return self._compile(_request(gbnf, schema), cancelled)

    def of_calls(self, calls: Calls, cancelled: threading.Event | None = None) -> Constraint:
        tools = [msgspec.structs.replace(tool, description="") for tool in calls.tools]
        text = msgspec.json.encode(msgspec.structs.replace(calls, tools=tools)).decode()
        if len(text) > _LONGEST_TOOLS:
            raise GrammarError(f"the tools are longer than {_LONGEST_TOOLS:,} characters")
        return self._compile(json.dumps(["calls", text]), cancelled)

    def matching(self, pattern: str, after: str | None = None) -> Constraint:
        """For patterns of our own, which need no trial. Any text may lead up to `after`."""
        lark = Lark()
        text = lark.text(f"{lark.up_to(after) if after else ''} {lark.pattern(pattern)}")
        return Constraint(_matcher(self.vocabulary().for_matchers, text))

    def vocabulary(self, check: Callable[[], None] = lambda: None) -> Vocabulary:
        self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, check, self._spelt)
        return self._vocabulary

    def _compile(self, request: str, cancelled: threading.Event | None) -> Constraint:
        def check() -> None:
            if cancelled and cancelled.is_set():
                raise HotcoldError("Compiling the grammar was cancelled.")

        check()
        answer = self._translated.pop(request, None) or _translate_elsewhere(request, check)
        self._translated[request] = answer
        for oldest in list(self._translated)[:-_MOST_KEPT]:
            self._translated.pop(oldest, None)
        if "error" in answer:
            raise GrammarError(answer["error"])
        vocabulary = self.vocabulary(check)

        def matcher(tokens: llguidance.LLTokenizer) -> llguidance.LLMatcher:
            check()
            return _matcher(tokens, answer["grammar"])

        unique = None
        if answer.get("schema"):
            by_bytes = matcher(llguidance.LLTokenizer("byte"))
            unique = UniqueItems(answer["schema"], by_bytes, vocabulary)
        constraint = Constraint(matcher(vocabulary.for_matchers), unique)
        constraint.copy().allowed()  # some faults show only now
        return constraint


def _matcher(tokens: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)


def _request(gbnf: str | None, schema: Schema | None) -> str:
    if gbnf is not None and schema is not None:
        raise HotcoldError("Both a grammar and a JSON schema were given. Keep one.")
    try:
        text = gbnf if gbnf is not None else schema
        text = text if isinstance(text, str) else json.dumps(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise GrammarError(first_line(error)) from None
    if len(text) > LONGEST_GRAMMAR:
        raise GrammarError(f"it is longer than {LONGEST_GRAMMAR:,} characters")
    return json.dumps(["schema" if gbnf is None else "gbnf", text])


def _translate_elsewhere(request: str, check: Callable[[], None]) -> dict[str, Any]:
    deadline = time.monotonic() + _TRIAL_SECONDS
    while True:
        status, answer = _run_trial(request, deadline, check)
        # A service manager signals every process, which says nothing about the grammar.
        if status not in (-signal.SIGTERM, -signal.SIGINT):
            break
    if status or not answer:
        raise GrammarError("it is nested too deeply")
    return json.loads(answer)


def _run_trial(request: str, deadline: float, check: Callable[[], None]) -> tuple[int, bytes]:
    with TemporaryFile() as source, TemporaryFile() as answer:
        source.write(request.encode())
        source.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.trial"],
            stdin=source,
            stdout=answer,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # out of reach of signals that are meant for us
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # likewise on Windows
        )
        try:
            while child.poll() is None:
                time.sleep(_POLL_SECONDS)
                check()
                if time.monotonic() > deadline:
                    raise GrammarError(f"compiling it took over {_TRIAL_SECONDS} s")
        finally:
            child.kill()
            child.wait()
        answer.seek(0)
        return child.returncode, answer.read()
