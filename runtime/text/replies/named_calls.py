"""The syntaxes that name each argument in a notation of their own."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..conversation import ToolCall
from ..json_types import may_have
from .scanner import Scanner
from .syntax import Syntax, Tools, WritableSyntax

if TYPE_CHECKING:
    from ..grammar.arguments import Arguments, Node
    from ..grammar.lark import Lark


def _typed(text: str, tools: Tools, name: str, key: str) -> Any:
    """Strings have no quotes here, so only the schema tells 1 from "1"."""
    scanner, schema = Scanner(text), tools[name].parameters if name in tools else None
    with suppress(ValueError, RecursionError):
        value = scanner.value()
        if scanner.take(r"\Z") and not isinstance(value, str) and may_have(schema, key, value):
            return value
    return text


class QwenXml(Syntax):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`, in lines."""

    openings = ("<tool_call>", "<function=")  # Qwen3-Coder often leaves the first out
    markers = ("</tool_call>", "<tool_response>", "</tool_response>")

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        scanner.skip("<tool_call>")
        name, arguments = scanner.need("<function=([^>]+)>")[1], {}
        while head := scanner.take("<parameter=([^>]+)>(\n?)"):
            text = scanner.until(f"{head[2]}</parameter>")
            arguments[head[1]] = _typed(text, tools, name, head[1])
        scanner.need(r"</function>\s*</tool_call>")
        return [ToolCall(name, arguments)]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        def value(node: "Node") -> str:
            return arguments.unquoted(node, "\n</parameter>")

        members = arguments.members(r"\n<parameter=", r">\n", value)
        return lark.around(f"{re.escape(name)}>", members, r"\n</function>\n</tool_call>")

    def answer_rule(
        self, lark: "Lark", calls: Mapping[str, str], required: bool, parallel: bool
    ) -> str:
        call = lark.choice(calls.values())
        opening, wrapped = lark.pattern(r"\n?<tool_call>"), lark.around(r"\n<function=", call, "")
        more = f"({opening} {wrapped})*" if parallel else ""
        if required:
            return f"{opening} {wrapped} {more}"
        first = f"{lark.up_to('<tool_call>')} {wrapped} | {lark.up_to('<function=')} {call}"
        return f"{lark.any_text} | ({first}) {more}"


class Glm(Syntax):
    """`<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>`"""

    openings = ("<tool_call>",)
    markers = (
        *("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        *("<tool_response>", "</tool_response>"),
    )
    ends = ("<|observation|>",)

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        name, arguments = scanner.need(r"<tool_call>\s*([^\s<]+)")[1], {}
        while head := scanner.take(r"<arg_key>(.*?)</arg_key>\s*<arg_value>"):
            arguments[head[1]] = _typed(scanner.until("</arg_value>"), tools, name, head[1])
        scanner.expect("</tool_call>")
        return [ToolCall(name, arguments)]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        def value(node: "Node") -> str:
            return arguments.unquoted(node, "</arg_value>")

        members = arguments.members(r"\n?<arg_key>", r"</arg_key>\n?<arg_value>", value)
        return lark.around(re.escape(name), members, r"\n?</tool_call>")


class Gemma4(Syntax):
    """`<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>`"""

    _QUOTE = '<|"|>'
    openings = ("<|tool_call>",)
    markers = ("<tool_call|>", _QUOTE, "<tool_response|>")
    ends = ("<|tool_response>",)

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        name = scanner.need(r"<\|tool_call>call:([^\s{]+)")[1]
        call = ToolCall(name, self._value(scanner))
        scanner.expect("<tool_call|>")
        return [call]

    def _value(self, scanner: Scanner) -> Any:
        if scanner.skip(self._QUOTE):
            return scanner.until(self._QUOTE)
        if scanner.skip("{"):
            members = {}
            while not scanner.skip("}"):
                key = scanner.until(":").strip().replace(self._QUOTE, "")
                members[key] = self._value(scanner)
                scanner.skip(",")
            return members
        if scanner.skip("["):
            items = []
            while not scanner.skip("]"):
                items.append(self._value(scanner))
                scanner.skip(",")
            return items
        return scanner.value()

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        value = arguments.with_bare_keys(self._QUOTE)
        return lark.around(f"call:{re.escape(name)}", value, r"<tool_call\|>")


class Pythonic(WritableSyntax):
    """`OPENING[f(x=1), g()]CLOSING`, or without the brackets and with a call on each line."""

    def __init__(self, opening: str, closing: str, listed: bool) -> None:
        self.openings, self.markers = (opening,), (closing,)
        self._first, self._between = ("[", ", ") if listed else ("", "\n")
        self._last = "]" * listed + closing

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        scanner.expect(self.openings[0])
        scanner.expect(self._first)
        calls = []
        while not scanner.skip(self._last):
            name, arguments = scanner.need(r"([^\s(]+)\(")[1], {}
            while not scanner.skip(")"):
                key = scanner.until("=").strip()
                arguments[key] = scanner.value()
                scanner.skip(",")
            calls.append(ToolCall(name, arguments))
            scanner.skip(",")
        return calls

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        members = arguments.members("", "=", arguments.python, separator=", ?")
        return lark.around(rf"{re.escape(name)}\(", members, r"\)")

    def calls_rule(self, lark: "Lark", call: str, parallel: bool) -> str:
        calls = f"{call} ({lark.literal(self._between)} {call})*" if parallel else call
        return lark.around(re.escape(self._first), calls, re.escape(self._last))

    def write(self, calls: Sequence[ToolCall]) -> str:
        def written(call: ToolCall) -> str:
            pairs = (f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call.arguments.items())
            return f"{call.name}({', '.join(pairs)})"

        return self.openings[0] + self._first + self._between.join(map(written, calls)) + self._last
