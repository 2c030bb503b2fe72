"""The one request that every API's body is parsed into."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from ..generate.generation import Job
from ..generate.runner import Runner
from ..text.chat_format import ChatFormat, Message
from ..text.conversation import Conversation
from ..text.prompts import PromptTooLong, check_length
from .logprobs import Logprobs
from .reply import Choice, Reply
from .visits import Visit

if TYPE_CHECKING:
    from ..text.grammar.constraint import Constraint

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
        """Whether `constraint` has work to do."""
        return self.grammar is not None or self.schema is not None

    def constraint(
        self, runner: Runner, chat: ChatFormat, cancelled: threading.Event
    ) -> "Constraint | None":
        """For the job, before `prepare`."""
        return runner.constraint(self.grammar, self.schema, cancelled)

    def count_tokens(self, runner: Runner, chat: ChatFormat) -> int:
        """Of a conversation's prompt, even one that the context has no room for."""
        (asked,) = self.prompts
        assert isinstance(asked, Conversation)
        most = max(runner.context, _MOST_COUNTED)
        return len(chat.prompt(_messages(asked), most, asked.template_arguments))

    def prepare(self, runner: Runner, chat: ChatFormat, model: str, visit: Visit) -> Reply:
        """Tokenises the prompts, and gives each choice of an empty reply its own job."""
        reply = Reply(model, Logprobs(runner.tokenizer), self.n, self.stream, self.stream_usage)
        for prompt in self.prompts:
            visit.check()
            job, echo = self.job, ""
            if isinstance(prompt, Conversation):
                messages, arguments = _messages(prompt), prompt.template_arguments
                if len(messages) > runner.context:
                    raise PromptTooLong(None, runner.context)
                if prompt.truncate:
                    messages = chat.fit(messages, runner.context, arguments)
                    reply.dropped_messages = len(prompt.messages) - len(messages)
                    visit.check()
                job, tokens = job.as_reply(chat), chat.prompt(messages, runner.context, arguments)
            else:
                given = _join(prompt, runner, visit) if isinstance(prompt, Joined) else prompt
                tokens = runner.tokens(given)
            if self.echo:
                echo = prompt if isinstance(prompt, str) else runner.tokenizer.decode(tokens)
            for offset in range(self.n):
                seed = None if job.sampling.seed is None else job.sampling.seed + offset
                own = replace(job, prompt=tokens, sampling=replace(job.sampling, seed=seed))
                reply.choices.append(Choice(len(reply.choices), own, echo))
        return reply


def _messages(asked: Conversation) -> list[Message]:
    return [
        {"role": turn.role, "content": turn.content} | ({"name": turn.name} if turn.name else {})
        for turn in asked.messages
    ]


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
