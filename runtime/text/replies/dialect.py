"""What a chat template can show, found by rendering small conversations with it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from ..chat_template import ChatTemplateError, render
from ..conversation import Tool, ToolCall, Turn
from .families import SYNTAXES, Thinking, syntax_of, thinking_of
from .messages import as_function, as_message
from .syntax import Syntax, WritableSyntax

Render = Callable[..., str]


@dataclass(frozen=True)
class Dialect:
    syntax_name: str = "hermes"
    thinking: Thinking | None = None
    knows_tools: bool = False  # if not, they are described in the system message
    shows_calls: bool = False
    shows_parallel_calls: bool = False
    shows_results: bool = False
    shows_reasoning: bool = False
    shows_system: bool = True
    shows_later_system: bool = True
    shows_system_with_results: bool = True
    alternates: bool = False  # it refuses two turns in a row from one side

    @property
    def syntax(self) -> Syntax:
        return SYNTAXES[self.syntax_name]

    @property
    def channels(self) -> bool:
        """Whether every part of a reply has a header."""
        return bool(self.thinking and self.thinking.answer_opening)

    @property
    def markers(self) -> list[str]:
        """All that the reader of a reply may have to see."""
        thinking = astuple(self.thinking) if self.thinking else ()
        return [*thinking, *self.syntax.openings, *self.syntax.markers]


def dialect_of(template: str, variables: Mapping[str, Any]) -> Dialect:
    def shown(turns: Sequence[Turn], for_reply: bool = True, **more: Any) -> str:
        settings = {"messages": list(map(as_message, turns)), "add_generation_prompt": for_reply}
        try:
            return render(template, **{**variables, **settings, **more})
        except ChatTemplateError:
            return ""

    first, later, user = Turn("system", "FIRST"), Turn("system", "LATER"), Turn("user", "Hello")
    both = shown([first, user, Turn("assistant", "Hi"), later, Turn("user", "Go on")])
    dialect = Dialect(
        shows_system="FIRST" in shown([first, user]),
        shows_later_system="FIRST" in both and "LATER" in both,
        alternates=not shown([user, user]),
    )
    if name := syntax_of(template):
        dialect = _with_tools(dialect, name, shown)
    return _with_thinking(dialect, thinking_of(template), shown)


_CALLS = [ToolCall("probed", {"x": f"VALUE-{n}"}, f"call0000{n}") for n in (1, 2)]
_TOOLS = [
    as_function(Tool("probed", "", {"type": "object", "properties": {"x": {"type": "string"}}}))
]


def _round_trip(count: int, reasoning: str = "") -> list[Turn]:
    calls = _CALLS[:count]
    results = [Turn("tool", "RESULT-TEXT", call_id=call.id, name=call.name) for call in calls]
    return [Turn("user", "Hello"), Turn("assistant", "", reasoning, calls), *results]


def _with_tools(dialect: Dialect, name: str, shown: Render) -> Dialect:
    one, two = (shown(_round_trip(count), tools=_TOOLS) for count in (1, 2))
    # Phi-4's template finds them on the system message.
    listed = name == "phi4" or "probed" in shown([Turn("user", "Hello")], tools=_TOOLS)
    if not listed or not ("VALUE-1" in one or isinstance(SYNTAXES[name], WritableSyntax)):
        return dialect
    return replace(
        dialect,
        syntax_name=name,
        knows_tools=True,
        shows_calls="VALUE-1" in one,
        shows_parallel_calls="VALUE-2" in two,
        shows_results="RESULT-TEXT" in one,
        shows_system_with_results="FIRST"
        in shown([Turn("system", "FIRST"), *_round_trip(1)], tools=_TOOLS),
    )


def _with_thinking(dialect: Dialect, thinking: Thinking | None, shown: Render) -> Dialect:
    user, thought = Turn("user", "Hello"), "THOUGHT-TEXT"
    answered = shown([user, Turn("assistant", "ANSWER-TEXT", thought)], for_reply=False)
    called = shown(_round_trip(1, thought), tools=_TOOLS)
    if thinking and not thinking.gap:
        unthinking = shown([user], enable_thinking=False) + "ANSWER-TEXT"
        closed = rf"(\n?){re.escape(thinking.closing)}(\s*)ANSWER-TEXT"
        if found := re.search(closed, answered + unthinking):
            thinking = replace(thinking, pause=found[1], gap=found[2])
    return replace(dialect, thinking=thinking, shows_reasoning=thought in answered + called)
