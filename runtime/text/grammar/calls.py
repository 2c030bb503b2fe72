"""The grammar of an answer that may call tools."""

from collections.abc import Iterator
from typing import Any

import llguidance
from msgspec import Struct

from ..conversation import Tool
from ..replies.families import SYNTAXES
from ..replies.syntax import Syntax
from .arguments import Arguments
from .lark import Lark
from .schema import Node, to_grammar

_COMPOSED = {"additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"}


class Calls(Struct):
    syntax: str
    tools: list[Tool]
    required: bool
    parallel: bool


def calls_to_lark(calls: Calls) -> str:
    """Raises ValueError if a strict tool's schema cannot be held."""
    lark, syntax = Lark(), SYNTAXES[calls.syntax]
    rules = {
        tool.name: syntax.call_rule(lark, tool.name, Arguments(lark, *_held(tool, syntax)))
        for tool in calls.tools
    }
    return lark.text(syntax.answer_rule(lark, rules, calls.required, calls.parallel))


def _held(tool: Tool, syntax: Syntax) -> tuple[Node, bool]:
    """As much of its schema as a grammar can hold, and whether that is all of it."""
    for schema, exact in _ever_looser(tool):
        try:
            lark, rewritten = Lark(), to_grammar(schema)[1]
            rule = syntax.call_rule(lark, tool.name, Arguments(lark, rewritten, exact))
            if not (fault := llguidance.LLMatcher.validate_grammar(lark.text(rule))):
                return rewritten, exact
        except (ValueError, TypeError, RecursionError) as error:
            fault = str(error)
    cause = " ".join(fault.split())[:500]
    raise ValueError(f"in the strict tool {tool.name}, {cause}")


def _ever_looser(tool: Tool) -> Iterator[tuple[Node, bool]]:
    schema: dict[str, Any] = {**(tool.parameters or {"properties": {}}), "type": "object"}
    if "properties" in schema and not schema.keys() & _COMPOSED:
        # A function takes no arguments but those that it lists.
        schema["additionalProperties"] = False
    yield schema, True
    if not tool.strict:
        yield schema | {"x-guidance": {"lenient": True}}, False
        yield {"type": "object"}, False
