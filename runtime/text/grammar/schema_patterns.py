"""Turns a pattern with look-aheads or `\\b`, which llguidance lacks, into plain ones.

Such a pattern is followed through every kind of character to find its automaton, and that is
written out as a pattern again.
"""

import re
from functools import cache
from importlib import import_module
from itertools import pairwise
from typing import Any

_parser = import_module("re._parser")  # it has no type stubs
_LAST, _MOST_STATES = 0x10FFFF, 2000
_WORD = ((48, 57), (65, 90), (95, 95), (97, 122))
_SPACES = (9, 13), (32, 32), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A)
_RARE_SPACES = tuple((code, code) for code in (0x2028, 0x2029, 0x202F, 0x205F, 0x3000))
_CATEGORIES = {"DIGIT": _WORD[:1], "WORD": _WORD, "SPACE": _SPACES + _RARE_SPACES}

Ranges = tuple[tuple[int, int], ...]
Steps = tuple[tuple[Any, ...], ...]  # each is a kind and its arguments
# A way on: its steps, and the look-aheads that must (or must not) match from here.
Thread = tuple[Steps, frozenset[tuple[bool, "State"]]]
State = frozenset[Thread]

_ANYTHING: Steps = (("repeat", 0, None, (("set", ((0, _LAST),)),)),)
_MATCHED: Thread = (_ANYTHING, frozenset())


def plain_patterns(pattern: str) -> list[str]:
    """A text matches `pattern` if it matches all of these. Raises ValueError with the reason."""
    try:
        parsed = _parser.parse(re.sub(r"(?<!\\)\(\?<(?=\w)", "(?P<", pattern))
    except (re.error, OverflowError) as error:
        raise ValueError(str(error)) from None
    _check_flags(parsed.state.flags & ~re.UNICODE)
    steps = _steps(parsed)
    if steps[:1] != (("start",),):
        return [_through_automaton(_ANYTHING + steps)]
    # Apart, the opening look-aheads have small automata. Together they multiply.
    parts, rest = [], steps[1:]
    while rest and rest[0][0] == "ahead":
        parts.append(rest[0][2] if rest[0][1] else rest[:1])
        rest = rest[1:]
    return [_directly(part) or _through_automaton(part) for part in [*parts, rest]]


def _check_flags(flags: int) -> None:
    if flags:
        raise ValueError("flags such as (?i) do not work together with look-aheads or \\b")


def _steps(parsed: Any) -> Steps:
    steps: list[tuple[Any, ...]] = []
    for operation, value in parsed:
        match str(value if str(operation) == "AT" else operation):
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN":
                steps.append(("set", _ranges(str(operation), value)))
            case "BRANCH":
                steps.append(("either", tuple(map(_steps, value[1]))))
            case "SUBPATTERN":
                _check_flags(value[1] | value[2])
                steps += _steps(value[3])
            case "MAX_REPEAT" | "MIN_REPEAT":
                most = None if value[1] == _parser.MAXREPEAT else value[1]
                steps.append(("repeat", value[0], most, _steps(value[2])))
            case "ASSERT" | "ASSERT_NOT" if value[0] > 0:
                steps.append(("ahead", str(operation) == "ASSERT", _steps(value[1])))
            case "ASSERT" | "ASSERT_NOT":
                raise ValueError("look-behinds are not supported")
            case "AT_BEGINNING" | "AT_BEGINNING_STRING":
                steps.append(("start",))
            case "AT_END" | "AT_END_STRING":
                steps.append(("end",))
            case "AT_BOUNDARY" | "AT_NON_BOUNDARY":
                steps.append(("boundary", str(value) == "AT_BOUNDARY"))
            case _:
                raise ValueError("back-references and atomic groups are not supported")
    return tuple(steps)


def _ranges(kind: str, value: Any) -> Ranges:
    if kind == "IN":
        listed = [_ranges(str(k), v) for k, v in value if str(k) != "NEGATE"]
        others = _others(tuple(span for spans in listed for span in spans))
        return others if len(listed) < len(value) else _others(others)
    if kind == "CATEGORY":
        ranges = _CATEGORIES[str(value).rsplit("_", 1)[1]]
        return _others(ranges) if "NOT" in str(value) else ranges
    if kind in ("ANY", "NOT_LITERAL"):
        return _others(((10, 10) if kind == "ANY" else (value, value),))
    return (value if kind == "RANGE" else (value, value),)


def _others(ranges: Ranges) -> Ranges:
    others, start = [], 0
    for low, high in [*sorted([*ranges, (0xD800, 0xDFFF)]), (_LAST + 1, _LAST + 1)]:
        if low > start:
            others.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(others)


def _has(ranges: Ranges, code: int) -> bool:
    return any(low <= code <= high for low, high in ranges)


def _class(ranges: Ranges) -> str:
    spans = (f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in _others(_others(ranges)))
    return f"[{''.join(spans)}]"


def _directly(steps: Steps) -> str | None:
    """None if it has an assertion anywhere but at its end."""

    def written(steps: Steps) -> str:
        parts = []
        for kind, *given in steps:
            if kind == "set":
                parts.append(_class(given[0]))
            elif kind == "either":
                parts.append(f"(?:{'|'.join(map(written, given[0]))})")
            elif kind == "repeat":
                most = "" if given[1] is None else given[1]
                parts.append(f"(?:{written(given[2])}){{{given[0]},{most}}}")
            else:
                parts.append("!")
        return "".join(parts)

    text = written(steps[:-1]) + "$" if steps[-1:] == (("end",),) else written(steps)
    return None if "!" in text else "^" + text


@cache
def _open(steps: Steps, previous: int | None) -> State:
    """The ways on that begin with a character or have ended. `previous` is the last character."""
    threads, seen = set[Thread](), set[Thread]()
    pending: list[Thread] = [(steps, frozenset())]
    while pending:
        if (thread := pending.pop()) in seen:
            continue
        seen.add(thread)
        steps, needs = thread
        if not steps or steps[0][0] == "set" or steps == _ANYTHING:
            threads.add(thread)
            continue
        (kind, *given), rest = steps[0], steps[1:]
        if kind == "either":
            pending += [(choice + rest, needs) for choice in given[0]]
        elif kind == "repeat":
            least, most, body = given
            if least == 0:
                pending.append((rest, needs))
            if most != 0:
                again = ("repeat", max(0, least - 1), most and most - 1, body)
                pending.append(((*body, again, *rest), needs))
        elif kind == "start" and previous is None:
            pending.append((rest, needs))
        elif kind == "end":
            pending.append((rest, needs | {(True, _open((), previous))}))
        elif kind != "start":
            if kind == "boundary":
                after_word = previous is not None and _has(_WORD, previous)
                given = [given[0] != after_word, (("set", _WORD),)]
            pending.append((rest, needs | {(given[0], _open(given[1] + _ANYTHING, previous))}))
    return frozenset(threads)


@cache
def _after(state: State, code: int) -> State:
    threads = set[Thread]()
    for steps, needs in state:
        if steps == _ANYTHING or (steps and _has(steps[0][1], code)):
            moved = {(wanted, _after(ahead, code)) for wanted, ahead in needs}
            undecided = {need for need in moved if need[1] and _MATCHED not in need[1]}
            if all(wanted == bool(ahead) for wanted, ahead in moved - undecided):
                ways = _open(steps if steps == _ANYTHING else steps[1:], code)
                threads |= {(rest, more | undecided) for rest, more in ways}
    return frozenset([_MATCHED] if _MATCHED in threads else threads)


def _accepts(state: State) -> bool:
    return any(
        steps in ((), _ANYTHING) and all(wanted == _accepts(ahead) for wanted, ahead in needs)
        for steps, needs in state
    )


def _edges(steps: Steps) -> set[int]:
    """The characters at which a set begins or ends."""
    edges = set()
    for kind, *given in steps:
        if kind in ("set", "boundary"):
            ranges = given[0] if kind == "set" else _WORD
            edges |= {edge for low, high in ranges for edge in (low, high + 1)}
        elif given:
            edges.update(*map(_edges, given[0] if kind == "either" else given[-1:]))
    return edges


def _through_automaton(steps: Steps) -> str:
    edges = sorted(_edges(steps) | {0, 0xD800, 0xE000, _LAST + 1})
    spans = [(low, end - 1) for low, end in pairwise(edges) if not 0xD800 <= low < 0xE000]
    states = [_open(steps + _ANYTHING, None)]
    numbers, moves = {states[0]: 0}, []
    for state in states:
        targets = [_after(state, low) for low, _ in spans]
        for target in targets:
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
        if len(states) > _MOST_STATES:
            raise ValueError(f"its automaton has over {_MOST_STATES:,} states")
        moves.append([numbers[target] for target in targets])

    accepting = list(map(_accepts, states))
    groups, merged = list[int](), list(map(int, accepting))
    while groups != merged:  # states with the same future share the number of the first
        groups, first = merged, dict[tuple[int, ...], int]()
        futures = [(groups[i], *(groups[j] for j in row)) for i, row in enumerate(moves)]
        merged = [first.setdefault(future, i) for i, future in enumerate(futures)]
    paths = {(-1, 0): ""} | {(i, -2): "" for i in groups if accepting[i]}
    for i in set(groups):
        targets_of = [groups[j] for j in moves[i]]
        for j in set(targets_of):
            paths[i, j] = _class(tuple(s for s, t in zip(spans, targets_of, strict=True) if t == j))
    return f"^{_eliminate(paths, set(groups))}$"


def _eliminate(paths: dict[tuple[int, int], str], states: set[int]) -> str:
    """The pattern of all paths from -1 to -2."""
    for state in sorted(states, reverse=True):
        loop = f"(?:{paths.pop((state, state))})*" if (state, state) in paths else ""
        into = {i: paths.pop((i, j)) for i, j in list(paths) if j == state}
        out = {j: paths.pop((i, j)) for i, j in list(paths) if i == state}
        for i, before in into.items():
            for j, after in out.items():
                path = before + loop + after
                paths[i, j] = f"(?:{paths[i, j]}|{path})" if (i, j) in paths else path
                if len(paths[i, j]) > 2_000_000:
                    raise ValueError("it is too intricate without its look-aheads")
    if not paths:
        raise ValueError("no text matches it")
    return paths[-1, -2]
