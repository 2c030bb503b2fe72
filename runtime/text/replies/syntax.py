"""What every family's way to write tool calls has: a reader, and a grammar that agrees with it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ..conversation import Tool, ToolCall
from ..markers import any_of
from .scanner import Scanner

if TYPE_CHECKING:
    from ..grammar.arguments import Arguments
    from ..grammar.lark import Lark

Tools = Mapping[str, Tool]  # by name


class Syntax(ABC):
    openings: tuple[str, ...]  # one of these begins the calls; the first is the usual one
    first_openings: tuple[str, ...] = ()  # so may these, but only at the start of an answer
    markers: tuple[str, ...] = ()  # the others that it writes, or that frame a result
    ends: tuple[str, ...] = ()  # tokens with which the model waits for the results
    parallel = True

    @abstractmethod
    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        """From an opening to its closing. Raises ValueError."""

    @abstractmethod
    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        """One tool's call, as it follows the opening."""

    def calls_rule(self, lark: "Lark", call: str, parallel: bool) -> str:
        """All that follows the first opening."""
        again = lark.pattern(rf"\n?{re.escape(self.openings[0])}")
        return f"{call} ({again} {call})*" if parallel else call

    def answer_rule(
        self, lark: "Lark", calls: Mapping[str, str], required: bool, parallel: bool
    ) -> str:
        """`calls` has each tool's rule. Unless a call is required, text is free until one opens."""
        rest = self.calls_rule(lark, lark.choice(calls.values()), parallel)
        if required:
            opening = lark.pattern(rf"\n?{re.escape(self.openings[0])}")
            return f"{opening} {rest}"
        opened = lark.up_to(f"({any_of(self.openings)})")
        return f"{lark.any_text} | {opened} {rest}"

    def read(self, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
        """The whole calls in a text that begins with one, and any words between and after them."""
        scanner, calls, words = Scanner(text), list[ToolCall](), ""
        # After a call that is cut off or malformed, nothing says what is inside a string.
        with suppress(ValueError, RecursionError):
            while scanner.place < len(text):
                calls += [call for call in self.read_block(scanner, tools) if usable(call, tools)]
                between = scanner.before(any_of(self.openings))
                markers = (*self.openings, *self.markers)
                if not any(marker.startswith(between.strip()) for marker in markers):
                    words += between
        return calls, words


class WritableSyntax(Syntax):
    """One whose templates may leave it to their callers to put calls into a message's text."""

    @abstractmethod
    def write(self, calls: Sequence[ToolCall]) -> str: ...


def usable(call: ToolCall, tools: Tools) -> bool:
    """Whether it names a tool, with arguments that a client can be sent."""
    try:
        json.dumps(call.arguments, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return False
    return isinstance(call.name, str) and call.name in tools and isinstance(call.arguments, dict)
