"""One conversation for one chat template: its prompt, and how the reply is to be read."""

import secrets
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ...system.errors import HotcoldError
from ..conversation import Conversation, Tool, Turn
from ..markers import Markers
from ..prompts import PromptTooLong, check_length, prompt_tokens
from .families import Thinking
from .history import template_messages
from .messages import as_function
from .reader import Phase, Reader

if TYPE_CHECKING:
    from ..chat_format import ChatFormat

_PLACE = f"PLACE{secrets.token_hex(8)}"  # stands for the text that is to be continued


class Asking:
    def __init__(
        self, chat: "ChatFormat", asked: Conversation, context: int, formatted: bool = False
    ) -> None:
        """`formatted` says that the answer has a grammar or schema of its own."""
        if len(asked.messages) > context:
            raise PromptTooLong(None, context)
        self.chat, self.context, self.formatted = chat, context, formatted
        self.dialect = chat.dialect
        self.ignores_tools = self._only_offers_tools(asked)
        if asked.tool_choice == "none" or self.ignores_tools:
            asked = replace(asked, tools=())
        self._given, self._within = asked, None
        if asked.continuing:
            last, self._within = _unfinished(asked.messages[-1], self.dialect.thinking)
            asked = replace(asked, messages=[*asked.messages[:-1], last])
        self.asked = asked

    def fitted(self) -> "Asking":
        """Drops the oldest turns if a reply has no room. System messages and the newest stay."""
        turns = self._given.messages

        def since(first: int) -> Asking:
            kept = [turn for i, turn in enumerate(turns) if i >= first or turn.role == "system"]
            asked = replace(self._given, messages=kept)
            return Asking(self.chat, asked, self.context, self.formatted)

        def fits(first: int, share: float) -> bool:
            try:
                return len(since(first).tokens()) <= share * self.context
            except PromptTooLong:
                return False

        starts = [index for index, turn in enumerate(turns) if turn.role == "user"]
        if not starts or fits(0, 0.75):
            return self
        # What stays must be computed again, so make room for several turns at once.
        return since(starts[bisect_left(starts[:-1], True, key=lambda first: fits(first, 0.5))])

    def tokens(self, most: int | None = None) -> list[int]:
        """The prompt, if it has at most so many tokens. The default is the context."""
        chat, asked, most = self.chat, self.asked, most or self.context
        check_length(self._text, chat.tokenizer, most)
        with_tools = asked.tools or any(t.calls or t.role == "tool" for t in asked.messages)
        typed, data = chat.tool_markers if with_tools else (chat.markers, chat.markers)
        try:
            escaped = self._render(
                [_escape_turn(turn, typed, data) for turn in asked.messages],
                [_escape_tool(tool, data) for tool in asked.tools],
                typed.escape_all(self._arguments),
            )
        except RecursionError:
            raise _too_deep() from None
        return prompt_tokens(chat.encode_rendered(self._text, escaped, data), chat.tokenizer, most)

    @cached_property
    def phase(self) -> Phase:
        """Where the prompt leaves the reply."""
        thinking = self.dialect.thinking
        if self._within:
            return self._within
        if thinking and self._text.rstrip().endswith(thinking.opening):
            return "opened"
        if thinking and self._text.rstrip().endswith(thinking.closing):
            return "closed"
        return "start"

    @property
    def answer_so_far(self) -> str:
        return self.asked.messages[-1].content if self._within == "answer" else ""

    @property
    def budget(self) -> int | None:
        """Not every template has a switch, or model heeds it, so off is also a budget of 0."""
        return 0 if self.asked.reasoning is False else self.asked.reasoning_budget

    @property
    def tools(self) -> Sequence[Tool]:
        """Those that the reply may call."""
        asked = self.asked
        if self.dialect.channels and self.phase == "answer":
            if asked.tool_choice == "required":
                raise HotcoldError(
                    "This model cannot call a tool from within its answer. "
                    "Leave out tool_choice, or the message to continue."
                )
            return ()
        return [tool for tool in asked.tools if asked.only_tool in (None, tool.name)]

    def reader(self) -> Reader | None:
        """None if the reply can be nothing but text."""
        if not self.tools and not self.dialect.thinking:
            return None
        return Reader(self.dialect, self.tools, self.phase, calls_first=self.formatted)

    def _only_offers_tools(self, asked: Conversation) -> bool:
        """Chat programs offer tools unasked, and an untrained model calls them for anything."""
        if self.dialect.knows_tools or asked.tool_choice != "auto" or not asked.tools:
            return False
        wanted = (self.chat.arguments | dict(asked.template_arguments)).get("describe_tools")
        return not wanted and not any(turn.calls for turn in asked.messages)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        asked, switches = self.asked, dict[str, Any]()
        if asked.reasoning is not None:
            switches |= dict.fromkeys(("enable_thinking", "thinking"), asked.reasoning)
        if asked.reasoning_effort:
            switches["reasoning_effort"] = asked.reasoning_effort
        return self.chat.arguments | switches | dict(asked.template_arguments)

    @cached_property
    def _text(self) -> str:
        try:
            return self._render(self.asked.messages, self.asked.tools, self._arguments)
        except RecursionError:
            raise _too_deep() from None

    def _render(
        self, turns: Sequence[Turn], tools: Sequence[Tool], arguments: Mapping[str, Any]
    ) -> str:
        def rendered(turns: Sequence[Turn], for_reply: bool) -> str:
            messages = template_messages(turns, tools, self.dialect)
            listed = list(map(as_function, tools)) if self.dialect.knows_tools else []
            return self.chat.render(messages, for_reply, arguments, listed or None)

        if not self.asked.continuing:
            return rendered(turns, True)
        *earlier, last = turns
        if self._within is None:
            return rendered(earlier or turns, True)
        # Templates trim a message and close it, so they write only what comes before its text.
        field = "content" if self._within == "answer" else "reasoning"
        before, found, _ = rendered([*earlier, replace(last, **{field: _PLACE})], False).partition(
            _PLACE
        )
        if not found:
            before, thinking = rendered(earlier, True), self.dialect.thinking
            if thinking and field == "reasoning" and not before.rstrip().endswith(thinking.opening):
                before += thinking.opening
        return before + getattr(last, field)


def _unfinished(last: Turn, thinking: Thinking | None) -> tuple[Turn, Phase | None]:
    """The message to continue with its reasoning apart, and which part goes on, if any is begun."""
    if thinking and last.content.lstrip().startswith(thinking.opening):
        inside = last.content.lstrip().removeprefix(thinking.opening).lstrip("\n")
        reasoning, closed, answer = inside.partition(thinking.closing)
        if not closed:
            return replace(last, reasoning=reasoning, content=""), "reasoning"
        # An empty block is how people skip the reasoning, so the template must show it.
        return replace(last, reasoning=reasoning or "\n", content=answer.lstrip("\n")), "answer"
    if last.content:
        return last, "answer"
    return last, "reasoning" if thinking and last.reasoning else None


def _too_deep() -> HotcoldError:
    return HotcoldError("A schema, a call or a template argument is nested too deeply. Flatten it.")


def _escape_turn(turn: Turn, typed: Markers, data: Markers) -> Turn:
    """A template may look for `</think>` in what was typed, but never finds it in a result."""

    def text(value: str, markers: Markers) -> str:
        return markers.escape_start(markers.escape_parts(value))

    return replace(
        turn,
        content=text(turn.content, data if turn.role == "tool" else typed),
        reasoning=text(turn.reasoning, data),
        name=text(turn.name, typed),
        calls=[
            replace(
                call, name=data.escape_all(call.name), arguments=data.escape_all(call.arguments)
            )
            for call in turn.calls
        ],
    )


def _escape_tool(tool: Tool, markers: Markers) -> Tool:
    description, parameters = markers.escape_all([tool.description, tool.parameters])
    return replace(tool, description=description, parameters=parameters)
