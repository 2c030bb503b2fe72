"""Translates GBNF to the Lark dialect that llguidance reads.

llguidance's own translation makes greedy lexemes of some rules, so that `word "ing"` can never
match. Here a grammar is either one regular expression or is parsed character by character, and
both are exact.
"""

import re
from graphlib import CycleError, TopologicalSorter

_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|[^\\]"
_IN_CLASS = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?")
_TOKEN = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    | (?P<rule>[\w-]+)\s*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:\\.|[^"\\])*)"
    | \[(?P<set>(?:\\.|[^\]\\])*)\]
    | (?P<any>\.)
    | (?P<operator>[|()*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\})""",
    re.VERBOSE | re.ASCII,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}

Token = tuple[str, str]  # a group of _TOKEN, and its text


def to_lark(text: str) -> str:
    """Raises ValueError for what is not GBNF."""
    rules = _read_rules(text)
    uses = {rule: {name for kind, name in body if kind == "name"} for rule, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"it has no rule named {min(missing)}")
    try:
        TopologicalSorter(uses).prepare()
        prefix = "R"  # Lark makes terminals of names in capitals
    except CycleError:
        prefix = "r"
    names = {rule: f"{prefix}{number}" for number, rule in enumerate(rules)}
    lines = [f"{names[rule]}: {_body(body, names)}" for rule, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _read_rules(text: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    body, position, depth = None, 0, 0
    while position < len(text):
        found = _TOKEN.match(text, position)
        kind = (found and found.lastgroup) or ""
        depth += {"(": 1, ")": -1}.get(text[position], 0)
        misplaced = depth > 0 if kind == "rule" else body is None and kind != "space"
        if not found or misplaced or depth < 0:
            line = text.count("\n", 0, position) + 1
            raise ValueError(f"unexpected {text[position : position + 20]!r} on line {line}")
        if kind == "rule":
            body = rules[found[kind]] = []
        elif kind != "space" and body is not None:
            body.append((kind, found[kind]))
        position = found.end()
    if depth:
        raise ValueError("a parenthesis is not closed")
    return rules


def _body(tokens: list[Token], names: dict[str, str]) -> str:
    parts = ["("]
    for kind, text in [*tokens, ("operator", ")")]:
        if kind == "name":
            parts.append(names[text])
        elif kind == "literal":
            characters = [f"/{_escaped(one)}/" for one in re.findall(_CHARACTER, text)]
            parts.append(f"({' '.join(characters)})" if characters else '""')
        elif kind == "set":
            ranges = _IN_CLASS.findall(text.removeprefix("^"))
            listed = "".join("-".join(map(_escaped, filter(None, ends))) for ends in ranges)
            parts.append(f"/[{'^' * text.startswith('^')}{listed}]/")
        elif kind == "any":
            parts.append("/(?s:.)/")
        else:
            if text in "|)" and parts[-1] in ("(", "|"):
                parts.append('""')
            parts.append("".join(text.split()))
    return " ".join(parts)


def _escaped(character: str) -> str:
    if len(character) > 2:
        return f"\\x{{{character[2:]}}}"
    if len(character) == 2:
        if character[1].isalnum() and character[1] not in _ESCAPES:
            raise ValueError(f"{character} is not an escape")
        character = _ESCAPES.get(character[1], character[1])
    return f"\\x{{{ord(character):x}}}"
