"""Rewrites recursive rules so that a long text costs no more for each token than a short one.

llguidance's Earley parser keeps an item for each place where an unfinished rule may have begun.
In `(text | element)*` a `text` may have begun at every character, and so may a rule that ends by
calling itself. So rules are copied into their callers as the states of an automaton, written
`state: earlier_state "x"`, all of which begin where the caller does. Only true nesting is a call.
"""

from collections import defaultdict
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import count, pairwise
from typing import NamedTuple

# Copies multiply, and every state is work for the parser. Past these, a rule is called instead.
_MOST_LINES_IN_A_COPY, _MOST_LINES_IN_A_RULE, _MOST_LINES = 100, 400, 20_000
_MOST_REPEATS = _DEEPEST_COPY = 32


class Item(NamedTuple):
    symbol: int | str  # a rule's number, or characters in Lark
    least: int = 1
    most: int | None = 1

    def lark(self, prefix: str = "r") -> str:
        name = self.symbol if isinstance(self.symbol, str) else f"{prefix}{self.symbol}"
        if self.most == 0:
            return '""'
        return name if self == Item(self.symbol) else f"{name}{{{self.least},{self.most or ''}}}"


Rules = dict[int, list[list[Item]]]  # each one's alternatives


def regular_rules(rules: Rules) -> list[int]:
    """Those that lead to no recursion, each after the ones that it uses."""
    sorter = TopologicalSorter({rule: _uses(choices) for rule, choices in rules.items()})
    with suppress(CycleError):
        sorter.prepare()
    ordered = list[int]()
    while ready := sorter.get_ready():
        ordered += ready
        sorter.done(*ready)
    return ordered


def left_linear(rules: Rules, root: int) -> str:
    rules = dict(rules)
    for rule in sorted(rules.keys() - regular_rules(rules)):
        _turn_left_recursion(rules, rule)
    for rule in sorted(rules.keys() - regular_rules(rules)):
        _name_alternatives(rules, rule)
    return _Writer(rules).grammar(root)


def _uses(choices: list[list[Item]]) -> set[int]:
    return {item.symbol for items in choices for item in items if isinstance(item.symbol, int)}


def _turn_left_recursion(rules: Rules, rule: int) -> None:
    """`a ::= a x | y` becomes `a ::= y more` with `more ::= | x more`, which is a loop."""
    itself, more = [Item(rule)], len(rules)

    def then_more(items: list[Item]) -> list[Item]:
        return items if items[-1:] == itself else [*items, Item(more)]

    later = [then_more(items[1:]) for items in rules[rule] if items[:1] == itself]
    first = [then_more(items) for items in rules[rule] if items[:1] != itself]
    if later and first:
        rules[rule], rules[more] = first, [[], *later]


def _name_alternatives(rules: Rules, rule: int) -> None:
    """So that of `node ::= text | "(" node* ")"`, only the second needs to be a call."""
    if len(choices := rules[rule]) > 1:
        rules[rule] = [[Item(len(rules) + index)] for index in range(len(choices))]
        rules.update(enumerate(([items] for items in choices), len(rules)))


class _Copy(NamedTuple):
    rule: int
    entry: str
    state: str


class _Writer:
    """Its methods add lines by which `state` matches `before` and then a rule or an item."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._regular = rules, set(ordered := regular_rules(rules))
        self._called = set[int]()
        for rule in ordered:  # a short text can have begun in only a few places
            counts = [item.most for items in rules[rule] for item in items]
            short = all(most is not None and most <= _MOST_REPEATS for most in counts)
            if short and _uses(rules[rule]) <= self._called:
                self._called.add(rule)
        self._lines = list[tuple[str, str]]()
        self._endless = set[str]()  # states that may get no line, as in `a ::= "x" a`
        self._entered_from = dict[str, str]()  # with no character between them
        self._room = 0  # how many lines there may be before copying stops
        self._wanted, self._copies = list[int](), list[_Copy]()
        self._states = (f"s{number}" for number in count())

    def grammar(self, root: int) -> str:
        self._wanted, written = [root], set()
        while self._wanted:
            if (rule := self._wanted.pop()) not in written:
                written.add(rule)
                self._called.add(rule)
                self._room = min(len(self._lines) + _MOST_LINES_IN_A_RULE, _MOST_LINES)
                self._copy(rule, "", f"r{rule}")
        choices = defaultdict(list)
        for state, text in dict.fromkeys(self._lines):
            choices[state].append(text.strip() or '""')
        for state in self._endless - choices.keys():
            choices[state].append(state)
        lines = (f"{state}: {' | '.join(texts)}" for state, texts in choices.items())
        return "\n".join([f"start: r{root}", *lines])

    def _item(self, item: Item, before: str, state: str) -> None:
        symbol, least, most = item
        if most and most > max(_MOST_REPEATS, 2 * least) and self._leads_back(state, before):
            most = None  # (x{2,99} | y)* is (x{2,} | y)*, which needs no counting
        if most == 0:
            self._lines.append((state, before))
        elif item == Item(symbol) or (before == state and least <= 1):  # (x+)* is x*
            self._symbol(symbol, before, state)
        elif most is None:
            self._item(Item(symbol, least, least), before, entry := next(self._states))
            self._lines += [(loop := next(self._states), entry), (state, loop)]
            self._symbol(symbol, loop, loop)
        elif most > 1 and (most > _MOST_REPEATS or not self._may_copy(symbol)):
            self._call(item, before, state)
        else:
            for done in range(most):
                if done >= least:
                    self._lines.append((state, before))
                after = state if done == most - 1 else next(self._states)
                self._symbol(symbol, before, after)
                before = after

    def _symbol(self, symbol: int | str, before: str, state: str) -> None:
        for index, copy in enumerate(self._copies):
            if copy.rule == symbol and copy.state == state:  # it ends by calling itself
                self._lines.append((copy.entry, before))
                self._endless.add(state)
                return
            if copy.rule == symbol and symbol not in self._called:
                self._called.add(
                    self._nesting([*self._copies[index:], _Copy(copy.rule, "", state)])
                )
                self._call(Item(symbol), before, state)
                return
        if isinstance(symbol, int) and self._may_copy(symbol):
            lines, wanted = len(self._lines), len(self._wanted)
            self._copy(symbol, before, state)
            if symbol not in self._called and len(self._lines) - lines <= _MOST_LINES_IN_A_COPY:
                return
            self._called.add(symbol)
            del self._lines[lines:], self._wanted[wanted:]
        self._call(Item(symbol), before, state)

    def _leads_back(self, state: str, before: str) -> bool:
        while before != state and before in self._entered_from:
            before = self._entered_from[before]
        return before == state

    def _may_copy(self, symbol: int | str) -> bool:
        room = len(self._lines) < self._room and len(self._copies) < _DEEPEST_COPY
        return room and isinstance(symbol, int) and symbol not in self._called

    def _nesting(self, cycle: list[_Copy]) -> int:
        """The rule of a cycle to call: at best one that opens with characters, like a bracket."""
        nesting = [outer.rule for outer, inner in pairwise(cycle) if outer.state != inner.state]
        firsts = {rule: self._rules[rule][0] for rule in nesting}
        return max(nesting, key=lambda r: (not _uses([firsts[r][:1]]), len(firsts[r]) > 1))

    def _copy(self, rule: int, before: str, state: str) -> None:
        if rule not in self._regular or " " in before:
            self._lines.append((entry := next(self._states), before))
            self._entered_from[entry], before = before, entry
        self._copies.append(_Copy(rule, before, state))
        for items in self._rules[rule]:
            text = before
            for item in items[:-1]:
                if item.most is not None and not self._may_copy(item.symbol):
                    self._wanted += _uses([[item]])
                    text += f" {item.lark()}"
                else:
                    self._item(item, text, text := next(self._states))
            self._item(items[-1] if items else Item('""'), text, state)
        self._copies.pop()

    def _call(self, item: Item, before: str, state: str) -> None:
        self._wanted += _uses([[item]])
        self._lines.append((state, f"{before} {item.lark()}"))
