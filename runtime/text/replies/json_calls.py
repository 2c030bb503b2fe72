"""The syntaxes whose arguments are one JSON object."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..conversation import ToolCall
from ..markers import any_of
from .scanner import Scanner
from .syntax import Syntax, Tools, WritableSyntax, usable

if TYPE_CHECKING:
    from ..grammar.arguments import Arguments
    from ..grammar.lark import Lark

_SPACE = r"[ \n]{0,9}"


def _call(value: Any) -> ToolCall:
    if not isinstance(value, dict) or "name" not in value:
        raise ValueError("it is not a call")
    key = "arguments" if "arguments" in value else "parameters"
    return ToolCall(value["name"], value.get(key, {}))


def _written(call: ToolCall) -> str:
    return json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)


def _named(name: str) -> str:
    """A pattern for a call's object, up to its arguments."""
    kind, key = rf'("type": ?"function",{_SPACE})?', '"(arguments|parameters)":'
    return rf'\{{{_SPACE}{kind}"name": ?"{re.escape(name)}",{_SPACE}{key}'


def _rest(lark: "Lark", arguments: "Arguments", more: str = "") -> str:
    """A rule for what follows `_named`."""
    return lark.around("", f"{lark.literal(' ')}? {arguments.json()}", rf"{more}{_SPACE}\}}")


def _any_call(lark: "Lark", rests: Mapping[str, str], before: str = "") -> str:
    return lark.choice(f"{lark.pattern(before + _named(n))} {rest}" for n, rest in rests.items())


def _bare_call(lark: "Lark", rests: Mapping[str, str]) -> str:
    """At the start of an answer that could as well be text."""
    heads = {name: lark.up_to(_named(name), after=r"\s*") for name in rests}
    return lark.choice(f"{heads[name]} {rest}" for name, rest in rests.items())


def _begins_a_call(text: str, openings: Sequence[str], tools: Tools) -> bool:
    return bool(Scanner(text).take("|".join([any_of(openings), *map(_named, tools)])))


class Hermes(WritableSyntax):
    """`<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`

    Small models, and those that were not trained for it, may answer with the bare object.
    """

    openings, first_openings = ("<tool_call>",), ('{"name"',)
    markers = ("</tool_call>", "<tool_response>", "</tool_response>")

    def read(self, text: str, tools: Tools) -> tuple[list[ToolCall], str]:
        return (
            super().read(text, tools) if _begins_a_call(text, self.openings, tools) else ([], text)
        )

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        tagged = scanner.skip("<tool_call>")
        call = _call(scanner.json())
        scanner.expect("</tool_call>" if tagged else "")
        return [call]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        return _rest(lark, arguments)

    def answer_rule(
        self, lark: "Lark", calls: Mapping[str, str], required: bool, parallel: bool
    ) -> str:
        call = lark.around("", _any_call(lark, calls, before=r"\n?"), r"\n?</tool_call>")
        tagged = super().answer_rule(lark, {"": call}, required, parallel)
        return tagged if required else f"{tagged} | {_bare_call(lark, calls)}"

    def calls_rule(self, lark: "Lark", call: str, parallel: bool) -> str:
        # A model that goes on to make up the result would else be driven into call after call.
        made_up = lark.pattern(r"\n?<tool_response>")
        return f"{super().calls_rule(lark, call, parallel)} {made_up}?"

    def write(self, calls: Sequence[ToolCall]) -> str:
        return "\n".join(f"<tool_call>\n{_written(call)}\n</tool_call>" for call in calls)


class JsonList(WritableSyntax):
    """`OPENING[{"name": "f", "arguments": {"x": 1}}]CLOSING`"""

    def __init__(self, *openings: str, closing: str = "") -> None:
        self.openings, self.markers, self._closing = openings, (closing,), closing

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        scanner.need(any_of(self.openings))
        if not isinstance(listed := scanner.json(), list):
            raise ValueError("it is not a list")
        scanner.expect(self._closing)
        return [_call(value) for value in listed]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        rest = _rest(lark, arguments, more='(, "id": "[a-zA-Z0-9]{9}")?')  # as Mistral's end
        return _any_call(lark, {name: rest})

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
        return (
            super().read(text, tools) if _begins_a_call(text, self.openings, tools) else ([], text)
        )

    def read_block(self, scanner: Scanner, tools: Tools) -> list[ToolCall]:
        scanner.skip(self.openings[0])
        return [_call(scanner.json())]

    def call_rule(self, lark: "Lark", name: str, arguments: "Arguments") -> str:
        return _rest(lark, arguments)

    def answer_rule(
        self, lark: "Lark", calls: Mapping[str, str], required: bool, parallel: bool
    ) -> str:
        call, tag = _any_call(lark, calls), re.escape(self.openings[0])
        if required:
            return f"{lark.pattern(tag)}? {call}"
        return f"{lark.any_text} | {lark.up_to(tag)} {call} | {_bare_call(lark, calls)}"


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
