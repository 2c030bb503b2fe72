"""Translates GBNF to the Lark dialect that llguidance reads.

llguidance's own translation makes greedy lexemes of some rules, so that `word "ing"` can never
match. Here a grammar is either one regular expression or is parsed character by character, and
both are exact.
"""

import re
from itertools import count

from .gbnf_rules import Item, Rules, left_linear, regular_rules

_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
_IN_CLASS = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    | (?P<rule>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:\\.|[^"\\])*)"
    | \[(?P<set>(?:\\.|[^\]\\])*)\]
    | (?P<any>\.)
    | (?P<token>!?<[^\s>]+>)
    | (?P<repeat>[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})
    | (?P<operator>[|()])""",
    re.VERBOSE | re.ASCII,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

Token = tuple[str, str]  # a group of _TOKEN, and its text


def to_lark(text: str) -> str:
    """Raises ValueError for what is not GBNF."""
    bodies = _read_bodies(text)
    used = {name for body in bodies.values() for kind, name in body if kind == "name"}
    if missing := {"root", *used} - bodies.keys():
        raise ValueError(f"it has no rule named {min(missing)}")
    rules, root = _parse(bodies), list(bodies).index("root")
    regular = regular_rules(rules)
    if root not in regular:
        return left_linear(rules, root)
    lines = [f"start: R{root}"]  # Lark makes terminals of names in capitals
    for rule in regular:
        choices = (" ".join(item.lark("R") for item in items) or '""' for items in rules[rule])
        lines.append(f"R{rule}: {' | '.join(choices)}")
    return "\n".join(lines)


def _read_bodies(text: str) -> dict[str, list[Token]]:
    bodies: dict[str, list[Token]] = {}
    body, position, depth = None, 0, 0
    while position < len(text):
        found = _TOKEN.match(text, position)
        kind = (found and found.lastgroup) or ""
        depth += {"(": 1, ")": -1}.get(text[position], 0)
        misplaced = depth > 0 if kind == "rule" else body is None and kind != "space"
        if not found or misplaced or depth < 0:
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"unexpected {text[position : position + 20]!r} on line {line}")
        if kind == "token":
            raise ValueError(f"{found[kind]} names a token, and only text in quotes is matched")
        if kind == "rule":
            body = bodies[found[kind]] = []
        elif kind != "space" and body is not None:
            body.append((kind, found[kind]))
        position = found.end()
    if depth:
        raise ValueError("a parenthesis is not closed")
    return bodies


def _parse(bodies: dict[str, list[Token]]) -> Rules:
    """Each group in parentheses becomes a rule too."""
    numbers = {name: number for number, name in enumerate(bodies)}
    rules: Rules = {number: [[]] for number in numbers.values()}
    unused = count(len(rules))
    for name, body in bodies.items():
        opened = [numbers[name]]
        for kind, text in body:
            items = rules[opened[-1]][-1]
            if kind == "name":
                items.append(Item(numbers[text]))
            elif kind == "repeat":
                if not items:
                    raise ValueError(f"{text} follows nothing in the rule {name}")
                if items[-1] != Item(items[-1].symbol):  # it is repeated already
                    rules[inner := next(unused)] = [[items[-1]]]
                    items[-1] = Item(inner)
                items[-1] = Item(items[-1].symbol, *_bounds(text))
            elif kind != "operator":
                items.append(Item(_characters(kind, text)))
            elif text == "|":
                rules[opened[-1]].append([])
            elif text == "(":
                opened.append(next(unused))
                rules[opened[-1]] = [[]]
                items.append(Item(opened[-1]))
            else:
                opened.pop()
    return rules


def _bounds(repeat: str) -> tuple[int, int | None]:
    if repeat in _REPEATS:
        return _REPEATS[repeat]
    bounds = [bound.strip() for bound in repeat[1:-1].split(",")]
    least, most = int(bounds[0]), int(bounds[-1]) if bounds[-1] else None
    if most is not None and most < least:
        raise ValueError(f"{repeat} is in the wrong order")
    return least, most


def _characters(kind: str, text: str) -> str:
    if kind == "any":
        return "/(?s:.)/"
    if kind == "literal":
        characters = [f"/{_escaped(one)}/" for one in re.findall(_CHARACTER, text)]
        return f"({' '.join(characters)})" if characters else '""'
    ranges = [[*filter(None, ends)] for ends in _IN_CLASS.findall(text.removeprefix("^"))]
    if not ranges:
        raise ValueError(f"[{text}] lists no characters")
    if any(_code(ends[0]) > _code(ends[-1]) for ends in ranges):
        raise ValueError(f"[{text}] has a range in the wrong order")
    listed = "".join("-".join(map(_escaped, ends)) for ends in ranges)
    return f"/[{'^' * text.startswith('^')}{listed}]/"


def _escaped(character: str) -> str:
    return f"\\x{{{_code(character):x}}}"


def _code(character: str) -> int:
    if len(character) == 2 and character[1].isalnum() and character[1] not in _ESCAPES:
        raise ValueError(f"{character} is not an escape")
    if len(character) == 2:
        character = _ESCAPES.get(character[1], character[1])
    code = ord(character) if len(character) == 1 else int(character[2:], 16)
    if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF:
        raise ValueError(f"U+{code:X} is not a character")
    return code
