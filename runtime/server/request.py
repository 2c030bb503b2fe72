"""The one request that every API's body is parsed into."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from msgspec import Struct, structs

from ..generate.generation import Job
from ..generate.replying import reply_constraint, reply_job
from ..generate.runner import Runner
from ..text.chat_format import ChatFormat
from ..text.conversation import Conversation
from ..text.prompts import PromptTooLong, check_length
from ..text.replies.asking import Asking
from .logprobs import Logprobs
from .reply import Choice, Reply
from .visits import Visit

if TYPE_CHECKING:
    from ..text.grammar.constraint import Constraint
    from ..text.grammar.steering import Steering

Schema = dict[str, Any] | bool

_MOST_COUNTED = 2**18  # tokens, where the context is smaller


class Joined(Struct):
    parts: Sequence[int | str]  # of one prompt: tokens and texts, in any order


Prompt = str | list[int] | Joined | Conversation


@dataclass(frozen=True)
class Request:
    prompts: Sequence[Prompt]
    job: Job  # all but its prompt and its constraint, which are slow to make
    n: int = 1  # choices for each prompt
    grammar: str | None = None
    schema: Schema | None = None
    echo: bool = False  # a choice begins with its prompt
    stream: bool = False
    stream_usage: bool = False

    @property
    def constrained(self) -> bool:
        """Whether `constraint` may have work to do."""
        return self._formatted or any(
            asked.tools or asked.reasoning is False or asked.reasoning_budget is not None
            for asked in self.prompts
            if isinstance(asked, Conversation)
        )

    def constraint(
        self, runner: Runner, chat: ChatFormat, cancelled: threading.Event
    ) -> "Constraint | Steering | None":
        """For the job, before `prepare`."""
        if self.prompts and isinstance(asked := self.prompts[0], Conversation):
            asking = Asking(chat, asked, runner.context, self._formatted)
            return reply_constraint(runner, asking, self.grammar, self.schema, cancelled)
        return runner.constraint(self.grammar, self.schema, cancelled)

    def begun_anew(self) -> "Request":
        """With a new turn after its last message, unless it insists on continuing that."""
        (asked,) = self.prompts
        assert isinstance(asked, Conversation)
        return replace(self, prompts=[structs.replace(asked, continuing=not asked.may_begin_anew)])

    def count_tokens(self, runner: Runner, chat: ChatFormat) -> int:
        """Of a conversation's prompt, even one that the context has no room for."""
        (asked,) = self.prompts
        assert isinstance(asked, Conversation)
        return len(Asking(chat, asked, runner.context).tokens(max(runner.context, _MOST_COUNTED)))

    def prepare(self, runner: Runner, chat: ChatFormat, model: str, visit: Visit) -> Reply:
        """Tokenises the prompts, and gives each choice of an empty reply its own job."""
        reply = Reply(model, Logprobs(runner.tokenizer), self.n, self.stream, self.stream_usage)
        for prompt in self.prompts:
            visit.check()
            job, echo, asking = self.job, "", None
            if isinstance(prompt, Conversation):
                asking = Asking(chat, prompt, runner.context, self._formatted)
                if asking.ignores_tools:
                    _say_once_that_tools_are_ignored(model)
                if prompt.truncate:
                    asking = asking.fitted()
                    reply.dropped_messages = len(prompt.messages) - len(asking.asked.messages)
                    visit.check()
                job = reply_job(job, asking)
            else:
                given = _join(prompt, runner, visit) if isinstance(prompt, Joined) else prompt
                job = replace(job, prompt=runner.tokens(given))
            if self.echo:
                echo = prompt if isinstance(prompt, str) else runner.tokenizer.decode(job.prompt)
            for offset in range(self.n):
                seed = None if job.sampling.seed is None else job.sampling.seed + offset
                own = replace(job, sampling=replace(job.sampling, seed=seed))
                reader = asking.reader() if asking else None
                reply.choices.append(Choice(len(reply.choices), own, echo, reader=reader))
        return reply

    @property
    def _formatted(self) -> bool:
        return self.grammar is not None or self.schema is not None


@cache
def _say_once_that_tools_are_ignored(model: str) -> None:
    logging.getLogger("hotcold.server").warning(
        "The chat template of %s knows no tools, so it answers without those that are offered. "
        "--template-arg describe_tools=true lets it try them.",
        model,
    )


def _join(prompt: Joined, runner: Runner, visit: Visit) -> list[int]:
    tokens = list[int]()
    for part in prompt.parts:
        visit.check()
        if isinstance(part, str):
            check_length(part, runner.tokenizer, runner.context)
        tokens += [part] if isinstance(part, int) else runner.tokenizer.encode(part, not tokens)
        if len(tokens) > runner.context:
            raise PromptTooLong(None, runner.context)
    return tokens
