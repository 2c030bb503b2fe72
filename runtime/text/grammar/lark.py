"""Writes a grammar in llguidance's Lark dialect.

Its lexer takes the longest match and never goes back. So a fixed stretch of a call is one pattern,
and free text is one lexeme together with whatever ends it.
"""

import re
from collections.abc import Iterable
from itertools import count

ANYTHING = "(?s:.*)"

# What Lark cannot hold between slashes, and the classes that are ASCII in a schema's patterns.
_RESPELT = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", r"\d": "[0-9]", r"\D": "[^0-9]"}
_RESPELT |= {r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]"}


class Lark:
    """Each method defines something and returns its name. Patterns are regular expressions."""

    def __init__(self) -> None:
        self._lines, self._names, self._numbers = list[str](), dict[str, str](), count()

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, name: str | None = None) -> str:
        name = name or self.new_name()
        self._lines.append(f"{name}: {body.strip() or chr(34) * 2}")
        return name

    def new_name(self) -> str:
        """For a rule that refers to itself."""
        return f"r{next(self._numbers)}"

    def terminal(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.rule(body, self.new_name().upper())
        return self._names[body]

    def choice(self, bodies: Iterable[str]) -> str:
        if not (listed := list(bodies)):
            raise ValueError("no value fits it")
        return self.rule(" | ".join(body.strip() or '""' for body in listed))

    def pattern(self, pattern: str) -> str:
        spelt = re.sub(r"(?s)\\.|.", lambda piece: _RESPELT.get(piece[0], piece[0]), pattern)
        return self.terminal(f"/{spelt}/") if pattern else ""

    def literal(self, text: str) -> str:
        return self.pattern(re.escape(text))

    def around(self, before: str, body: str, after: str) -> str:
        return self.rule(f"{self.pattern(before)} {body} {self.pattern(after)}")

    def without(self, pattern: str) -> str:
        """Any text in which the pattern does not occur."""
        return self.terminal(f"{self.any_text} & ~{self.pattern(ANYTHING + pattern + ANYTHING)}")

    def up_to(self, pattern: str, after: str = ANYTHING) -> str:
        """It ends with the pattern's first match, even where a longer lexeme could go on."""
        name = self.new_name()
        self.rule(self.pattern(after + pattern), f"{name}[lazy]")
        return name

    @property
    def any_text(self) -> str:
        return self.pattern(ANYTHING)
