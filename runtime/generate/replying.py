"""The job that answers a conversation: what the server and the terminal chat share."""

import re
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from ..system.errors import HotcoldError
from .generation import Job
from .runner import Runner

if TYPE_CHECKING:
    from ..text.grammar.constraint import Constraint, Grammars, Schema
    from ..text.grammar.steering import Reasoning, Steering, Way
    from ..text.replies.asking import Asking


class CannotContinue(HotcoldError):
    """The last message is not the beginning of anything that the grammar allows."""


def reply_job(job: Job, asking: "Asking") -> Job:
    """With its prompt, and ending where its turn does. It keeps its constraint."""
    chat, constraint = asking.chat, job.constraint
    if not asking.formatted:  # else the grammar says where
        job = replace(replace(job, constraint=None).as_reply(chat), constraint=constraint)
    if asking.reader():
        job = replace(job, spelt=chat.spelt, end_tokens=[*job.end_tokens, *chat.call_ends])
    strip_start = job.strip_start and asking.phase == "start"
    return replace(job, prompt=asking.tokens(), strip_start=strip_start)


def reply_constraint(
    runner: Runner,
    asking: "Asking",
    gbnf: str | None,
    schema: "Schema | None",
    cancelled: threading.Event | None = None,
) -> "Constraint | Steering | None":
    """Reasoning comes first and is free. The answer then fits the grammar, or calls tools."""
    thinks = asking.dialect.thinking and asking.phase in ("start", "opened", "reasoning")
    limited = thinks and (asking.formatted or asking.budget is not None)
    if not (limited or asking.tools or (asking.formatted and asking.answer_so_far)):
        return runner.constraint(gbnf, schema, cancelled)

    from ..text.grammar.steering import Steering  # llguidance is slow to import

    chat, grammars = asking.chat, asking.chat.grammars
    ways = _ways(grammars, asking, gbnf, schema, cancelled)
    reasoning = _reasoning(grammars, asking) if thinks else None
    ends = [*runner.tokenizer.settings.end_tokens, *chat.call_ends]
    ends += chat.endings[1] if chat.endings and not asking.formatted else []
    return Steering(grammars.vocabulary(), ways, ends, reasoning)


def _ways(
    grammars: "Grammars",
    asking: "Asking",
    gbnf: str | None,
    schema: "Schema | None",
    cancelled: threading.Event | None,
) -> "list[Way]":
    from ..text.grammar.calls import Calls

    asked, dialect, ways = asking.asked, asking.dialect, []
    opening: Way = ()
    if dialect.thinking and dialect.channels and asking.phase != "answer":
        opening = (grammars.matching(re.escape(dialect.thinking.answer_opening)),)
    required = asked.tool_choice == "required"
    if asking.tools:
        parallel = asked.parallel_calls and dialect.syntax.parallel and not asked.only_tool
        calls = Calls(
            dialect.syntax_name, list(asking.tools), required or asking.formatted, parallel
        )
        own_header = dialect.syntax_name == "harmony"
        ways.append((*(() if own_header else opening), grammars.of_calls(calls, cancelled)))
    if asking.formatted and not required:
        answer = grammars.compile(gbnf, schema, cancelled)
        _pass_over(answer, grammars, asking.answer_so_far)
        ways.append((*opening, answer))
    return ways


def _pass_over(answer: "Constraint", grammars: "Grammars", begun: str) -> None:
    """A grammar holds for the whole of a message that is continued."""
    try:
        for token in grammars.vocabulary().spell(begun.encode()) if begun else ():
            answer.advance(token)
    except HotcoldError:
        raise CannotContinue(
            "The message to continue does not fit the grammar or schema. Change one of them."
        ) from None


def _reasoning(grammars: "Grammars", asking: "Asking") -> "Reasoning":
    from ..text.grammar.steering import Reasoning

    thinking = asking.dialect.thinking
    assert thinking
    return Reasoning(
        opening=thinking.opening.encode(),
        closing=thinking.closing.encode(),
        pause=thinking.pause.encode(),
        body=grammars.matching(re.escape(thinking.gap), after=re.escape(thinking.closing)),
        budget=asking.budget,
        opened=asking.phase != "start",
    )
