"""A tool's schema as grammar rules: in JSON, and in the notations that families use instead."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from ..json_types import PYTHON_CONSTANTS, TYPES, type_of
from .lark import ANYTHING, Lark
from .schema import ONE_LINE, UNIQUE, Node

_COMBINING = {"$ref", "anyOf", "oneOf", "allOf", "$defs", "x-guidance"}
_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # of a pattern
_OTHER_KEY = r"[\p{L}\p{N}_][\p{L}\p{N}_ .-]*"


class Arguments:
    def __init__(self, lark: Lark, schema: Node, exact: bool) -> None:
        """`schema` is rewritten. If not `exact`, what a notation cannot hold is passed over."""
        self._lark, self._schema, self._exact = lark, schema, exact
        self._nested = dict[str, str]()
        if json.dumps(UNIQUE)[1:-1] in json.dumps(schema):
            self._cannot_hold("uniqueItems")

    def json(self, node: Node | None = None) -> str:
        options = ONE_LINE | self._schema.get("x-guidance", {})
        shared = {"$defs": self._schema["$defs"], "x-guidance": options}
        return self._lark.rule(
            f"%json {json.dumps((self._schema if node is None else node) | shared)}"
        )

    def members(
        self, before: str, after: str, value: Callable[[Node], str], separator: str = ""
    ) -> str:
        """The arguments in their schema's order, each key between two patterns."""
        objects = [node for node in self._alternatives(self._schema) if node["type"] == "object"]
        return self._lark.choice(self._members(n, before, after, value, separator) for n in objects)

    def python(self, node: Node) -> str:
        """JSON, or Python's name for a constant."""
        constants = [
            name
            for each in self._alternatives(node)
            for name, constant in PYTHON_CONSTANTS.items()
            if each["type"] == type_of(constant) and each.get("const", constant) == constant
        ]
        return self._lark.choice([self.json(node), *map(self._lark.literal, constants)])

    def unquoted(self, node: Node, closing: str) -> str:
        """A string as it is, or any other value as `python` has it; and then the closing."""
        lark, each = self._lark, self._alternatives(node)
        choices = [self._string(one, closing) for one in each if one["type"] == "string"]
        if others := [one for one in each if one["type"] != "string"]:
            choices.append(f"{self.python({'anyOf': others})} {lark.literal(closing)}")
        return lark.choice(choices)

    def with_bare_keys(self, quote: str, node: Node | None = None) -> str:
        """As JSON, but with sorted keys that have no quotes, and strings that have no escapes."""
        node, lark = self._schema if node is None else node, self._lark
        if (written := json.dumps(node)) not in self._nested:
            name = self._nested[written] = lark.new_name()
            lark.rule(lark.choice(self._bare(one, quote) for one in self._alternatives(node)), name)
        return self._nested[written]

    def _bare(self, node: Node, quote: str) -> str:
        def value(inner: Node) -> str:
            return self.with_bare_keys(quote, inner)

        lark = self._lark
        if node["type"] == "string":
            return f"{lark.literal(quote)} {self._string(node, quote)}"
        if node["type"] == "object":
            listed = sorted(node.get("properties", {}).items(), key=lambda pair: pair[0].lower())
            members = self._members(node | {"properties": dict(listed)}, "", ":", value, ", ?")
            return lark.around(r"\{", members, r"\}")
        if node["type"] == "array":
            return lark.around(r"\[", self._items(node, value), r"\]")
        return self.json(node)

    def _items(self, node: Node, value: Callable[[Node], str]) -> str:
        self._cannot_hold(*node.keys() & {"prefixItems", "const"})
        if not isinstance(items := node.get("items", {}), dict):
            self._cannot_hold("items")
        plain = isinstance(items, dict) and "prefixItems" not in node
        least, most = node.get("minItems", 0), node.get("maxItems")
        if most == 0:
            return ""
        item, comma = value(items if plain else {}), self._lark.pattern(", ?")
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        listed = item if most == 1 else f"{item} ({comma} {item}){more}"
        return listed if least else f"({listed})?"

    def _members(
        self, node: Node, before: str, after: str, value: Callable[[Node], str], separator: str
    ) -> str:
        lark, required = self._lark, node.get("required", [])
        self._cannot_hold(*node.keys() & {"patternProperties", "const"})
        self._cannot_hold(*node.keys() & {"minProperties", "maxProperties"})
        others = {} if "patternProperties" in node else node.get("additionalProperties", {})
        listed = node.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        comma = lark.pattern(separator)

        # Built from the end: what may follow if nothing has been written yet, and if something has.
        first = later = ""
        if self._alternatives(others):
            key = lark.pattern(_OTHER_KEY)
            if listed:
                key = lark.terminal(f"{key} & ~{lark.pattern('|'.join(map(re.escape, listed)))}")
            head = lark.terminal(f"{lark.pattern(before)} {key} {lark.pattern(after)}")
            other = lark.rule(f"{head} {value(others)}")
            later = lark.rule(f"({comma} {other})*")
            first = lark.rule(f"({other} {later})?")
        for key, inner in reversed(listed.items()):
            if key not in required and not self._alternatives(inner):
                continue
            member = lark.rule(f"{lark.pattern(before + re.escape(key) + after)} {value(inner)}")
            if key in required:
                first, later = (
                    lark.rule(f"{member} {later}"),
                    lark.rule(f"{comma} {member} {later}"),
                )
            else:
                first = lark.choice([f"{member} {later}", first])
                later = lark.rule(f"({comma} {member})? {later}")
        return first

    def _string(self, node: Node, closing: str) -> str:
        lark = self._lark
        self._cannot_hold(*node.keys() & {"format"})
        needs = [_whole_text(pattern) for pattern in node.get("patterns", ())]
        if "const" in node:
            needs.append(f"(?:{re.escape(node['const'])})")
        if node.keys() & {"minLength", "maxLength"}:
            needs.append(f"(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})")
        text = " & ".join([*map(lark.pattern, needs), lark.without(re.escape(closing))])
        return lark.terminal(f"({text}) {lark.literal(closing)}")

    def _alternatives(self, node: Node | bool) -> list[Node]:
        """Schemas that together say the same, each with one type and at most one value."""
        found = list[Node]()
        for each in self._combinations(node):
            named = each.get("type", TYPES)
            types = [named] if isinstance(named, str) else named
            if "const" not in each and "enum" not in each:
                found += [each | {"type": name} for name in types]
                continue
            rest = {keyword: value for keyword, value in each.items() if keyword != "enum"}
            for value in [each["const"]] if "const" in each else each["enum"]:
                if (name := type_of(value)) in types or (name == "number" and "integer" in types):
                    found.append(rest | {"type": name, "const": value})
        return found

    def _combinations(self, node: Node | bool) -> Iterator[Node]:
        if isinstance(node, bool):
            yield from [{}] * node
            return
        own = {keyword: value for keyword, value in node.items() if keyword not in _COMBINING}
        if "pattern" in own:
            own["patterns"] = [own.pop("pattern")]
        parts = [[part] for part in node.get("allOf", ())]
        parts += [node[keyword] for keyword in ("anyOf", "oneOf") if keyword in node]
        if "$ref" in node:
            parts.append([self._schema["$defs"][node["$ref"].rsplit("/", 1)[1]]])
        choices = ([c for inner in part for c in self._combinations(inner)] for part in parts)
        for chosen in product(*choices):
            yield self._merged([own, *chosen])

    def _merged(self, nodes: list[Node]) -> Node:
        merged: dict[str, Any] = {}
        for keyword, value in (pair for node in nodes for pair in node.items()):
            if keyword in ("patterns", "required"):
                value = list(dict.fromkeys([*merged.get(keyword, ()), *value]))
            elif keyword == "properties" and value.keys().isdisjoint(merged.get(keyword, ())):
                value = merged.get(keyword, {}) | value
            elif merged.get(keyword, value) != value:
                self._cannot_hold(f"{keyword}, given twice,")
            merged[keyword] = value
        return merged

    def _cannot_hold(self, *keywords: str) -> None:
        if keywords and self._exact:
            raise ValueError(f"{min(keywords)} cannot be enforced in this model's calls")


def _whole_text(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a lexeme has no anchors."""
    choices, depth = [list[str]()], 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and depth == 0:
            choices.append([])
        else:
            choices[-1].append(piece)
    for pieces in choices:
        pieces[:1] = [] if pieces[:1] == ["^"] else [ANYTHING, *pieces[:1]]
        pieces[-1:] = [] if pieces[-1:] == ["$"] else [*pieces[-1:], ANYTHING]
    return f"(?:{'|'.join(map(''.join, choices))})"
