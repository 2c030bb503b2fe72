"""Telling the markers that a chat template wrote from text that only spells one."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

# It takes the meaning from the next character, as a backslash would. Nobody can type it, and
# digits pass unchanged through all that a template does to text, such as `tojson` or `upper`.
_ESCAPE = str(10**23 + secrets.randbelow(9 * 10**23))


class Span(NamedTuple):
    start: int
    end: int
    token: int


def any_of(strings: Iterable[str]) -> str:
    """A pattern that matches the longest."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


def alias(token: int) -> str:
    """A spelling for a marker that no text has."""
    return f"{_ESCAPE}{token:010}"


def with_aliases(text: str, spans: Iterable[Span]) -> str:
    parts, done = [], 0
    for start, end, token in spans:
        parts += [text[done:start], alias(token)]
        done = end
    return "".join([*parts, text[done:]])


class Markers:
    """The added tokens that give a conversation its structure, so that a user may not type them."""

    def __init__(self, numbers: Mapping[str, int], sought: Collection[str] = ()) -> None:
        """`sought` is what the template looks for in messages, and must still find there."""
        self.numbers = {name: number for name, number in numbers.items() if name.strip()}
        self.tokens = frozenset(self.numbers.values())
        self._marker = re.compile(any_of(self.numbers))
        self._marker_or_escape = re.compile(f"{_ESCAPE}|{any_of(self.numbers)}")
        whole = f"(?={any_of(name.lstrip() for name in self.numbers)})"
        firsts = {name.lstrip()[0] for name in self.numbers}
        signs = any_of(first for first in firsts if not first.isalnum())
        self._whole = re.compile(whole)
        self._whole_or_part = re.compile(f"{whole}|(?={signs})(?!{any_of(sought)})")
        self._start = re.compile(rf"\A\s*(?=\S)(?!{_ESCAPE}|{any_of(sought)})")

    def escape(self, text: str) -> str:
        return self._whole.sub(_ESCAPE, text)

    def escape_parts(self, text: str) -> str:
        """Also whatever could begin a marker, once a template has joined or cut the text."""
        return self._whole_or_part.sub(_ESCAPE, text)

    def escape_start(self, text: str) -> str:
        """So that it cannot complete a marker which the template has begun."""
        return self._start.sub(lambda space: space[0] + _ESCAPE, text)

    def escape_all(self, value: Any) -> Any:
        """The parts of markers in every string of a JSON value."""
        if isinstance(value, str):
            return self.escape_parts(value)
        if isinstance(value, Mapping):
            return {self.escape_all(key): self.escape_all(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape_all(each) for each in value]
        return value

    def count(self, text: str) -> int:
        return len(self._marker.findall(text))

    def read(self, escaped: str) -> tuple[str, list[Span]]:
        """The text without its escapes, and the markers in it that had none."""
        spans, removed, spared = [], 0, -1
        for match in self._marker_or_escape.finditer(escaped):
            if match[0] == _ESCAPE:
                removed, spared = removed + len(_ESCAPE), match.end()
            elif match.start() != spared:
                start, end = match.start() - removed, match.end() - removed
                spans.append(Span(start, end, self.numbers[match[0]]))
        return escaped.replace(_ESCAPE, ""), spans
