"""Parts a reply into reasoning, text and calls as it comes, however it is cut into pieces."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ..conversation import Tool, ToolCall
from ..markers import any_of
from .dialect import Dialect

# Where a prompt leaves the reply: where reasoning may yet open, just after its opening, within it,
# just after its closing, or within the answer.
Phase = Literal["start", "opened", "reasoning", "closed", "answer"]


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Reader:
    """Calls come whole and at the end, since nothing but further calls may follow one."""

    def __init__(
        self, dialect: Dialect, tools: Sequence[Tool], phase: Phase, calls_first: bool = False
    ) -> None:
        """With `calls_first`, an answer that does not begin with a call has none."""
        self._syntax, self._thinking = dialect.syntax, dialect.thinking
        self._tools = {tool.name: tool for tool in tools}
        openings = self._syntax.openings if tools else ()
        self._first_openings = (*openings, *self._syntax.first_openings) if tools else ()
        self._openings = () if calls_first else openings
        self._channels = dialect.channels
        self._held, self._parts = "", Parts()
        self._calls: list[str] | None = None  # their text, once one has opened
        self._ended = False
        self.reasoning = phase in ("opened", "reasoning")  # whether it is in the midst of that
        self._state: Callable[[], bool] = {  # each returns whether it has moved on
            "start": self._header if self._channels else self._start,
            "opened": self._reasoning_start,
            "reasoning": self._reasoning,
            "closed": self._gap,
            "answer": self._answer_start,
        }[phase]

    def feed(self, text: str) -> Parts:
        """What has become certain."""
        if self._calls is not None:
            self._calls.append(text)
        else:
            self._held += text
            while self._calls is None and self._state():
                pass
        parts, self._parts = self._parts, Parts()
        return parts

    def finish(self) -> Parts:
        self._ended = True
        parts = self.feed("")
        if self._calls is not None:
            parts.calls, words = self._syntax.read("".join(self._calls), self._tools)
            parts.text += words
        return parts

    def _start(self) -> bool:
        opening = self._thinking.opening if self._thinking else None
        if opening and self._undecided([opening]):
            return False
        if opening and self._held.lstrip().startswith(opening):
            self._held = self._held.lstrip().removeprefix(opening)
            return self._open_reasoning()
        self._state = self._answer_start
        return True

    def _header(self) -> bool:
        header, found, rest = self._held.partition("<|message|>")
        if not found:
            if self._ended and "<|" not in header and "to=" not in header:
                self._parts.text += header  # a model that has left its format
            return False
        if re.search(r"\bto=(?!assistant)", header):
            return self._open_calls()
        self._held = rest
        if "<|channel|>analysis" in header:
            return self._open_reasoning()
        self._state = self._answer
        return True

    def _open_reasoning(self) -> bool:
        self.reasoning, self._state = True, self._reasoning_start
        return True

    def _reasoning_start(self) -> bool:
        self._held = self._held.lstrip("\n")
        self._state = self._reasoning if self._held else self._state
        return bool(self._held)

    def _reasoning(self) -> bool:
        assert self._thinking
        text, closing = self._up_to([self._thinking.closing], spaces="\n")
        self._parts.reasoning += text
        if closing:
            self._held, self.reasoning = self._held.removeprefix(closing), False
            self._state = self._header if self._channels else self._gap
        return bool(closing)

    def _gap(self) -> bool:
        assert self._thinking
        marker = self._thinking.gap.strip()
        self._held = self._held.lstrip("\n")
        if not self._held or (marker and self._undecided([marker])):
            return False
        self._held, self._state = self._held.removeprefix(marker), self._answer_start
        return True

    def _answer_start(self) -> bool:
        if self._undecided(self._first_openings):
            return False
        if self._held.lstrip().startswith(self._first_openings):
            return self._open_calls()
        self._state = self._answer
        return True

    def _answer(self) -> bool:
        closing = self._thinking.answer_closing if self._thinking else ""
        closing = "<|end|>" if self._channels else closing
        markers = [*self._openings, *filter(None, [closing])]
        text, marker = self._up_to(markers, spaces=" \n" if self._openings else "")
        self._parts.text += text
        if marker in self._openings:
            return self._open_calls()
        if marker:
            self._held = self._held.removeprefix(marker)
            self._state = self._header if self._channels else self._state
        return bool(marker)

    def _open_calls(self) -> bool:
        self._calls, self._held = [self._held], ""
        return True

    def _undecided(self, markers: Sequence[str]) -> bool:
        """Whether what is held could yet begin with one of these."""
        begun = self._held.lstrip()
        return not self._ended and any(m.startswith(begun) and m != begun for m in markers)

    def _up_to(self, markers: Sequence[str], spaces: str) -> tuple[str, str]:
        """Releases the text before the first marker, less the `spaces` that end it.

        Without a marker it keeps what could lead up to one, and gives an empty marker.
        """
        held = self._held
        if found := re.search(any_of(markers), held):
            self._held = held[found.start() :]
            return held[: found.start()].rstrip(spaces), found[0]
        end = len(held)
        if not self._ended:
            begun = (n for m in markers for n in range(1, len(m)) if held.endswith(m[:n]))
            end = len(held[: end - max(begun, default=0)].rstrip(spaces))
        self._held = held[end:]
        return held[:end], ""
