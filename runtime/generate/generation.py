"""One text being generated: all that happens to it between the model's steps."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from ..model.batch import Ranking
from ..text.stream import TextStream
from ..text.tokenizer import Tokenizer
from .sampling import Sampler, Sampling, adjusted, log_softmax

if TYPE_CHECKING:
    from ..text.chat_format import ChatFormat
    from ..text.grammar.constraint import Constraint
    from ..text.grammar.steering import Steering

FinishReason = Literal["stop", "length", "context", "cancelled"]


@dataclass(frozen=True, kw_only=True)
class Job:
    prompt: list[int]  # from `prompt_tokens`
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    end_tokens: Collection[int] = ()  # beside the model's own
    spelt: Collection[int] = ()  # special tokens that its text shows
    constraint: "Constraint | Steering | None" = None
    dense: bool = False
    strip_start: bool = False  # drop the spaces with which the text begins
    logprobs: int | None = None  # report each token's, and those of so many of the likeliest
    score_prompt: bool = False  # the prompt's too, which then takes the path that new tokens take
    watch: bool = False  # now and then, report what the layers did

    def as_reply(self, chat: "ChatFormat") -> "Job":
        """Make it end where its turn does."""
        if self.constraint or not (endings := chat.endings):  # a grammar says where
            return self
        stop, ends = endings
        return replace(self, stop=[*self.stop, *stop], end_tokens=ends, strip_start=True)


@dataclass(frozen=True)
class LayerShares:
    """Of one layer's neurons, for one token."""

    selected: float  # its gate row was read
    gpu: float  # it was computed in full, there
    cpu: float


@dataclass
class Token:
    id: int
    text: str = ""  # what became certain with it, which need not be its own text
    in_prompt: bool = False
    logprob: float | None = None  # the model's own, before any sampling setting or grammar
    likeliest: list[tuple[int, float]] = field(default_factory=list)
    layers: list[LayerShares] | None = None


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # the new ones, with the end token if there was one
    finish_reason: FinishReason
    stop_string: str | None  # the one that ended it
    prompt_tokens: int
    cached_tokens: int  # of the prompt, and not computed again
    first_token_seconds: float
    tokens_per_second: float  # after the first token
    drafted_tokens: int = 0  # guessed, and checked along with another token
    accepted_tokens: int = 0  # of those, the ones that were right
    slow_tier_bytes_per_token: float = 0.0  # after the first token: see docs/disk.md


# Tokens, and then one of the others.
Event = Token | Completion | Exception


class Generation:
    """`listen` is called on the thread that runs the model, so it must be quick."""

    def __init__(
        self,
        job: Job,
        listen: Callable[[Event], None],
        tokenizer: Tokenizer,
        context: int,
        has_encoder: bool,
    ) -> None:
        self.job, self._listen, self._tokenizer, self._context = job, listen, tokenizer, context
        self.source = job.prompt if has_encoder else []
        prompt = [tokenizer.settings.start_token] if has_encoder else job.prompt
        self.dense_prompt = prompt[:1] if job.score_prompt else prompt
        self.history, self._prompt = list(self.dense_prompt), prompt
        self.cached_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.slow_tier_bytes = 0.0  # its share of each pass's
        self.draft: list[int] = []  # what is expected to follow `history`
        self.layers: list[LayerShares] | None = None  # goes out with the next token
        self.cancelled = self.finished = False

        self._sampler = Sampler(job.sampling)
        self._stream = TextStream(tokenizer, prompt, job.stop, job.spelt)
        self._constraint = job.constraint and job.constraint.copy()
        self._allowed: np.ndarray | None = None  # by the grammar, as the next token
        self._ends = {*tokenizer.settings.end_tokens, *job.end_tokens}
        self._new, self._pieces = list[int](), list[str]()
        self._submitted = self._first = self._last = time.perf_counter()

    def cancel(self) -> None:
        """From any thread. It ends at the next step."""
        self.cancelled = True

    @property
    def room(self) -> int:
        """The most tokens that `history` can still gain."""
        return min(len(self._prompt) + self.job.max_tokens, self._context + 1) - len(self.history)

    def forced(self, most: int) -> list[int]:
        """Up to so many tokens that are bound to follow `history`."""
        if given := self._prompt[len(self.history) : len(self.history) + most]:
            return given
        return self._constraint.forced()[:most] if self._constraint else []

    def expect(self, draft: list[int]) -> None:
        """It only keeps count of how these fare."""
        self.draft = draft
        self.drafted_tokens += len(draft)

    def ranking(self) -> Ranking | None:
        """For whichever logits follow `history`. None if even the unlikely ones must be exact."""
        job, sampling = self.job, self.job.sampling
        if job.logprobs is not None or (sampling.temperature > 1 and not sampling.top_k):
            return None
        return lambda row: adjusted(self._within_grammar(row), self.history, sampling, self._new)

    def advance(self, logits: np.ndarray) -> None:
        """Take the logits that follow `history`, and add a token to it or finish."""
        if len(self.history) == 1 and self.job.score_prompt:
            self._listen(Token(self.history[0], in_prompt=True))
        if len(self.history) < len(self._prompt):
            self._append(Token(self._prompt[len(self.history)], in_prompt=True), logits)
        elif self.job.max_tokens == 0:
            self.finish("length")
        else:
            self._generate(logits)

    def finish(self, reason: FinishReason) -> None:
        if len(self._new) > 1:
            speed = (len(self._new) - 1) / (self._last - self._first)
        else:
            speed = 1 / (self._last - self._submitted) if self._new else 0.0
        self.end_with(
            Completion(
                text="".join(self._pieces),
                token_ids=self._new,
                finish_reason=reason,
                stop_string=self._stream.stopped_at,
                prompt_tokens=len(self.job.prompt),
                cached_tokens=self.cached_tokens,
                first_token_seconds=self._first - self._submitted,
                tokens_per_second=speed,
                drafted_tokens=self.drafted_tokens,
                accepted_tokens=self.accepted_tokens,
                slow_tier_bytes_per_token=self.slow_tier_bytes / max(1, len(self._new) - 1),
            )
        )

    def end_with(self, outcome: Completion | Exception) -> None:
        if not self.finished:
            self.finished = True
            self._listen(outcome)

    def _within_grammar(self, logits: np.ndarray) -> np.ndarray:
        if self._constraint and self._allowed is None:
            self._allowed = self._constraint.allowed()
        allowed = self._allowed
        return logits if allowed is None else np.where(allowed[: len(logits)], logits, -np.inf)

    def _generate(self, logits: np.ndarray) -> None:
        constraint = self._constraint
        token = self._sampler.choose(self._within_grammar(logits), self.history, self._new)
        self._allowed = None
        self._new.append(token)
        self._last = time.perf_counter()
        if len(self._new) == 1:
            self._first = self._last

        ended = token in self._ends
        text = "" if ended else self._stream.push(token)
        reason: FinishReason | None = None
        if ended or self._stream.stopped_at or (constraint and constraint.advance(token)):
            reason = "stop"
        elif len(self._new) == self.job.max_tokens:
            reason = "length"
        elif len(self.history) == self._context:
            reason = "context"
        if reason:
            text += self._stream.finish(token if ended else None)
        if self.job.strip_start and not self._pieces:
            text = text.lstrip(" ")
        if text:
            self._pieces.append(text)
        self._append(Token(token, text), logits)
        if reason:
            self.finish("stop" if self._stream.stopped_at else reason)

    def _append(self, token: Token, logits: np.ndarray) -> None:
        if (count := self.job.logprobs) is not None:
            logprobs = log_softmax(logits)
            best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
            token.logprob = float(logprobs[token.id])
            token.likeliest = [(i, float(logprobs[i])) for i in best]
            token.likeliest.sort(key=lambda pair: -pair[1])
        token.layers, self.layers = self.layers, None
        accepted = self.draft[:1] == [token.id]
        self.draft = self.draft[1:] if accepted else []
        self.accepted_tokens += accepted
        self.history.append(token.id)
        self._listen(token)
