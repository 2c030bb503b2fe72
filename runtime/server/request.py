"""The one request that every API's body is parsed into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from msgspec import Struct

from ..generate.generation import Job
from ..generate.runner import Runner
from ..text.chat_format import ChatFormat, Message
from ..text.prompts import PromptTooLong, check_length
from .logprobs import Logprobs
from .reply import Choice, Reply
from .visits import Visit

Schema = dict[str, Any] | bool


class Joined(Struct):
    parts: Sequence[int | str]  # of one prompt: tokens and texts, in any order


class Conversation(Struct):
    messages: list[Message]
    template_arguments: Mapping[str, Any]
    truncate: bool  # drop the oldest turns if a reply has no room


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

    def prepare(self, runner: Runner, chat: ChatFormat, model: str, visit: Visit) -> Reply:
        """Tokenises the prompts, and gives each choice of an empty reply its own job."""
        reply = Reply(model, Logprobs(runner.tokenizer), self.n, self.stream, self.stream_usage)
        for prompt in self.prompts:
            visit.check()
            job, echo = self.job, ""
            if isinstance(prompt, Conversation):
                messages, arguments = prompt.messages, prompt.template_arguments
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
