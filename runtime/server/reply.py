"""The one reply that every API puts into its own words, whole or as it is streamed."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Literal

from ..generate.generation import Completion, Job, Token
from ..text.conversation import ToolCall
from ..text.replies.reader import Parts, Reader
from .logprobs import Logprobs
from .wire import Json

Arrivals = AsyncIterator[tuple[int, Token | Completion]]  # each with its choice's index


@dataclass
class Choice:
    """One generated text. In a stream, the piece of it that has not been sent yet."""

    index: int
    job: Job
    echo: str
    tokens: list[Token] = field(default_factory=list)
    start: int = 0  # characters in the pieces before
    done: Completion | None = None  # a stream's last piece has it, and no generated token
    reader: Reader | None = None  # without one, all is text
    read: list[Parts] = field(default_factory=list)
    reasoning_tokens: int = 0  # so far, with those of the pieces before
    calls_before: int = 0  # in the pieces before

    @property
    def reasoning(self) -> str:
        """It comes before `text`."""
        return "".join(parts.reasoning for parts in self.read)

    @property
    def text(self) -> str:
        each = self.read if self.reader else self.tokens
        return self.echo + "".join(one.text for one in each)

    @property
    def calls(self) -> list[ToolCall]:
        """Whole ones, which come after `text`."""
        return [call for parts in self.read for call in parts.calls]

    @property
    def finish(self) -> Literal["stop", "tool_calls", "length"] | None:
        if self.done is None:
            return None
        if self.done.finish_reason != "stop":
            return "length"
        return "tool_calls" if self.calls or self.calls_before else "stop"

    @property
    def scored(self) -> bool:
        return self.job.logprobs is not None

    def add(self, event: Token | Completion) -> None:
        if isinstance(event, Token):
            self.tokens.append(event)
            if self.reader:
                self.reasoning_tokens += self.reader.reasoning
                self.read.append(self.reader.feed(event.text))
        else:
            self.done = event
            if self.reader:
                self.read.append(self.reader.finish())


@dataclass
class Reply:
    model: str
    logprobs: Logprobs
    n: int  # choices for each prompt
    stream: bool
    stream_usage: bool
    choices: list[Choice] = field(default_factory=list)
    dropped_messages: int | None = None  # None unless the request allowed it
    created: int = field(default_factory=lambda: int(time.time()))

    async def pieces(self, arrivals: Arrivals) -> AsyncIterator[Choice]:
        """One for each generated token, and one for each ending. An echo joins the first."""
        async for index, event in arrivals:
            choice = self.choices[index]
            choice.add(event)
            if isinstance(event, Token) and (
                event.in_prompt or (choice.echo and not event.text and not choice.scored)
            ):
                continue
            start, calls = choice.start + len(choice.text), choice.calls_before + len(choice.calls)
            self.choices[index] = replace(
                choice, echo="", tokens=[], read=[], start=start, calls_before=calls
            )
            yield choice


def timings(completion: Completion) -> Json:
    """In llama.cpp's terms. The prompt's time includes any wait in the queue."""
    computed, new = completion.prompt_tokens - completion.cached_tokens, len(completion.token_ids)
    seconds, speed = completion.first_token_seconds, completion.tokens_per_second
    return {
        "cache_n": completion.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * seconds,
        "prompt_per_second": computed / seconds if seconds else 0.0,
        "predicted_n": new,
        "predicted_ms": 1000 * new / speed if speed else 0.0,
        "predicted_per_token_ms": 1000 / speed if speed else 0.0,
        "predicted_per_second": speed,
    }
