"""The syntaxes whose arguments are one JSON object."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..conversation import ToolCall
from .scanner import Scanner
from .syntax import Syntax, Tools, WritableSyntax, usable

if TYPE_CHECKING:
    from ..grammar.arguments import Arguments
    from ..grammar.lark import Lark


def _call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or "name" not in value:
        raise ValueError("it is not a call")
    key = "arguments" if "arguments" in value else "parameters"
    return ToolCall(value["name"], value.get(key, {}))


def _written(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _head(name: str) -> str:
    return rf'\{{"name": ?"{re.escape(name)}", ?"arguments": ?'


class Hermes(WritableSyntax):
    """`<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`"""

    openings = ("<tool_call>",)
    markers = ("</tool_call>", "<tool_response>", "</tool_response>")

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        scanner.expect("<tool_call>")
        call = _call(scanner.json())
        scanner.expect("</tool_call>")
        return [call]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        return lark.around(rf"\n?{_head(name)}", arguments.json(), r"\}\n?</tool_call>")

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"<tool_call>\n{_written(call)}\n</tool_call>" for call in calls)


class JsonList(WritableSyntax):
    """`OPENING[{"name": "f", "arguments": {"x": 1}}]CLOSING`"""

    def __init__(self, opening: str, closing: str = "") -> None:
        self.openings, self.markers, self._closing = (opening,), (closing,), closing

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        scanner.expect(self.openings[0])
        if not isinstance(listed := scanner.json(), list):
            raise ValueError("it is not a list")
        scanner.expect(self._closing)
        return [_call(value) for value in listed]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        return lark.around(_head(name), arguments.json(), r'(, "id": "[a-zA-Z0-9]{9}")?\}')

    def calls_rule(self, lark: "Lark", call: str, parallel: bool) -> str:
        listed = f"{call} ({lark.pattern(', ?')} {call})*" if parallel else call
        return lark.around(r" ?\[", listed, rf"\]{re.escape(self._closing)}")

    def write(self, calls: Sequence[ToolCall]) -> str:
        return f"{self.openings[0]}[{', '.join(map(_written, calls))}]{self._closing}"


class Mistral(Syntax):
    """`[TOOL_CALLS]f[ARGS]{"x": 1}`"""

    openings = ("[TOOL_CALLS]",)
    markers = ("[CALL_ID]", "[ARGS]")
    _BETWEEN = r"(\[CALL_ID\][a-zA-Z0-9]{9})?\[ARGS\]"

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        name = scanner.need(rf"\[TOOL_CALLS\]([^\[]+){self._BETWEEN}")[1]
        return [ToolCall(name, scanner.json())]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        return f"{lark.pattern(re.escape(name) + self._BETWEEN)} {arguments.json()}"


class Llama3(Syntax):
    """`{"name": "f", "parameters": {"x": 1}}` as the whole answer, or after `<|python_tag|>`."""

    openings, first_openings = ("<|python_tag|>",), ("{",)
    ends = ("<|eom_id|>",)
    parallel = False

    def read(self, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
        scanner = Scanner(text)
        if scanner.skip(self.openings[0]) or any(scanner.take(self._named(n)) for n in tools):
            return super().read(text, tools)
        return [], text  # it is only JSON

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        scanner.skip(self.openings[0])
        return [_call(scanner.json())]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        space = r"[ \n]{0,9}"
        return lark.around(f',{space}"parameters": ?', arguments.json(), rf"{space}\}}")

    def answer_rule(
        self, lark: "Lark", calls: Mapping[str, str], required: bool, parallel: bool
    ) -> str:
        named = (f"{lark.pattern(self._named(name))} {rest}" for name, rest in calls.items())
        call, tag = lark.choice(named), re.escape(self.openings[0])
        if required:
            return f"{lark.pattern(tag)}? {call}"
        heads = {name: lark.up_to(self._named(name), after=r"\s*") for name in calls}
        bare = (f"{heads[name]} {rest}" for name, rest in calls.items())
        return " | ".join([lark.any_text, f"{lark.up_to(tag)} {call}", *bare])

    @staticmethod
    def _named(name: str) -> str:
        space = r"[ \n]{0,9}"
        return rf'\{{{space}("type": ?"function",{space})?"name": ?"{re.escape(name)}"'


class Harmony(Syntax):
    """`<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}`

    A reply is a series of messages, each with a header that gives its channel.
    """

    openings = ()
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    ends = ("<|call|>", "<|return|>")
    parallel = False

    def read(self, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
        scanner, calls = Scanner(text), list[ToolCall]()
        with suppress(ValueError, RecursionError):
            while True:
                calls += [c for c in self.read_block(scanner, tools) if usable(c, tools)]
        return calls, ""

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        if not (recipient := re.search(r"to=functions\.([^\s<]+)", scanner.until("<|message|>"))):
            raise ValueError("it is not a call")
        return [ToolCall(recipient[1], scanner.json())]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        channel, recipient = r"<\|channel\|>commentary", rf" to=functions\.{re.escape(name)}"
        kind = r"( ?<\|constrain\|>json| json)?"
        header = rf"({channel}{recipient}|{recipient}{channel}){kind}<\|message\|>"
        return f"{lark.pattern(header)} {arguments.json()}"

    def answer_rule(
        self, lark: "Lark", calls: Mapping[str, str], required: bool, parallel: bool
    ) -> str:
        call = lark.choice(calls.values())
        if required:
            return call
        words = lark.without(r"<\|end\|>")
        final, preamble = (
            lark.literal(f"<|channel|>{channel}<|message|>") for channel in ("final", "commentary")
        )
        said = lark.terminal(f"{preamble} {words} {lark.literal('<|end|><|start|>assistant')}")
        return f"{said}? ({call} | {lark.terminal(f'{final} {words}')})"
