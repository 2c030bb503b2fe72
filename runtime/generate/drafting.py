"""Guessing a text's next tokens. A wrong guess costs time, and can never change the text."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from .generation import Generation

_LONGEST_MATCH = 24
# Matches are told apart from these lengths up. Each kind starts with this chance of being right.
_LENGTHS = (1, 2, 3, 4, 6, 12, _LONGEST_MATCH)
_CHANCES = (0.2, 0.45, 0.6, 0.8, 0.86, 0.92, 0.96)
_TRUST = 16  # a starting chance counts as so many guesses
_MEMORY = 0.97  # of a kind's record, at each new guess
# A match this long is a copy. After an edit of a few tokens, it is likely to go on from close by.
_COPY, _LONGEST_EDIT = 6, 6


class Guess(NamedTuple):
    token: int
    chance: float  # that it is right, if all before it are


class Drafter(Protocol):
    """Serves one generation, whose `history` it reads."""

    def follow(self, hidden: Callable[[], np.ndarray] | None) -> None:
        """The history has one more token. During this call, `hidden` gives the last layer's output
        from which that was chosen: what a prediction layer needs. None just after the prompt."""

    def extend(self, draft: Sequence[int], most: int) -> list[Guess]:
        """Up to `most` tokens, to come after the history and what others have drafted."""


class Forced:
    """What is certain: the text that a grammar leaves no choice of, or a prompt being scored."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def follow(self, hidden: Callable[[], np.ndarray] | None) -> None:
        pass

    def extend(self, draft: Sequence[int], most: int) -> list[Guess]:
        return [] if draft else [Guess(token, 1.0) for token in self._generation.forced(most)]


class Lookup:
    """Finds the text's end earlier in it, and guesses that what came next will come again.

    It keeps score at every token, drafted or not, so learning when to draft costs no passes.
    """

    def __init__(self, generation: Generation) -> None:
        self._history = generation.history
        self._text = np.array(generation.source + generation.history, np.int32)
        self._match = 0, 0  # where the earlier text goes on, and how many tokens agree before that
        self._left = 0, 0  # where a copy was last broken off, and how long the text was then
        self._right, self._guessed = [0.0] * len(_LENGTHS), [0.0] * len(_LENGTHS)

    def follow(self, hidden: Callable[[], np.ndarray] | None) -> None:
        token, (place, length) = self._history[-1], self._match
        right = length > 0 and token == self._text.item(place)
        if length:
            kind = _kind(length)
            self._right[kind] = _MEMORY * self._right[kind] + right
            self._guessed[kind] = _MEMORY * self._guessed[kind] + 1
        self._text = np.append(self._text, np.int32(token))
        if right:  # no other match can have overtaken it
            self._match = place + 1, length + 1
            return
        if length >= _COPY:
            self._left = place, len(self._text)
        self._match = max(longest_match(self._text), self._resumed(), key=lambda match: match[1])

    def extend(self, draft: Sequence[int], most: int) -> list[Guess]:
        text = np.append(self._text, draft) if draft else self._text
        place, length = longest_match(text) if draft else self._match
        if not length:
            return []
        following = text[place : place + most].tolist()  # if it runs into the draft, it repeats
        return [Guess(following[i % len(following)], self._chance(length + i)) for i in range(most)]

    def _resumed(self) -> tuple[int, int]:
        """The copy that was left, if the last token takes it up again. It keeps its standing."""
        (place, since), text = self._left, self._text
        if place and len(text) - since <= _LONGEST_EDIT:
            near = text[place : min(place + _LONGEST_EDIT, len(text) - 1)].tolist()
            if (token := text.item(-1)) in near:
                return place + near.index(token) + 1, _COPY
        return 0, 0

    def _chance(self, length: int) -> float:
        kind = _kind(length)
        return (self._right[kind] + _TRUST * _CHANCES[kind]) / (self._guessed[kind] + _TRUST)


def _kind(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1


def longest_match(text: np.ndarray) -> tuple[int, int]:
    """Where the longest earlier run that its end repeats goes on, and that run's length."""
    ends, length = np.flatnonzero(text[:-1] == text[-1]), 1
    if not len(ends):
        return 0, 0
    while length < _LONGEST_MATCH:
        longer = ends[ends >= length]
        if not len(longer := longer[text[longer - length] == text[-1 - length]]):
            break
        ends, length = longer, length + 1
    return int(ends[-1]) + 1, length


# Each makes a generation's drafter, which goes on from where those before it stop.
Drafters = Sequence[Callable[[Generation], Drafter]]
DRAFTERS: Drafters = (Forced, Lookup)
