"""Reading a call's text from left to right, so that a marker inside a string is never seen."""

import json
import re
from typing import Any

from ..json_types import PYTHON_CONSTANTS

_JSON = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


class Scanner:
    """Its methods raise ValueError where the text is cut off or is not what was expected."""

    def __init__(self, text: str) -> None:
        self.text, self.place = text, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        """Passes any white space and the pattern, if that comes next."""
        found = re.compile(pattern).match(self.text, self._after_space())
        self.place = found.end() if found else self.place
        return found

    def need(self, pattern: str) -> re.Match[str]:
        if not (found := self.take(pattern)):
            raise ValueError(f"{pattern} is missing")
        return found

    def skip(self, marker: str) -> bool:
        return bool(self.take(re.escape(marker)))

    def expect(self, marker: str) -> None:
        self.need(re.escape(marker))

    def until(self, marker: str) -> str:
        """The text before the marker, which is passed too."""
        start, end = self.place, self.text.index(marker, self.place)
        self.place = end + len(marker)
        return self.text[start:end]

    def before(self, pattern: str) -> str:
        """The text up to the pattern, or all that is left."""
        start, found = self.place, re.compile(pattern).search(self.text, self.place)
        self.place = found.start() if found else len(self.text)
        return self.text[start : self.place]

    def json(self) -> Any:
        value, self.place = _JSON.raw_decode(self.text, self._after_space())
        return value

    def value(self) -> Any:
        """JSON, or Python's name for a constant, which models write where their templates do."""
        found = self.take("|".join(PYTHON_CONSTANTS))
        return PYTHON_CONSTANTS[found[0]] if found else self.json()

    def _after_space(self) -> int:
        space = _SPACE.match(self.text, self.place)
        return space.end() if space else self.place
