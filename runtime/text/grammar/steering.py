"""Constrains a reply whose reasoning is free, within a budget, and whose answer may not be."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from .constraint import Constraint
from .vocabulary import Vocabulary

Way = tuple[Constraint, ...]  # to answer: one grammar after another


@dataclass(frozen=True)
class Reasoning:
    opening: bytes
    closing: bytes
    pause: bytes  # written before the closing, once the budget is spent
    body: Constraint  # all between the opening and the answer
    budget: int | None  # tokens
    opened: bool  # by the prompt


class Steering:
    """It follows each way to answer while the tokens fit it. With no ways, the answer is free."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        ways: Sequence[Way],
        ends: Collection[int],
        reasoning: Reasoning | None,
    ) -> None:
        """`ends` are the tokens that end a reply, of which a grammar knows only the model's own."""
        self._vocabulary, self._ends, self._reasoning = vocabulary, list(ends), reasoning
        self._answers, self._ways = ways, _copies(ways)
        self._masks = list[np.ndarray]()  # each way's, for the next token
        self._begun = b"" if reasoning else None  # the reply, while it could become the opening
        self._body: Constraint | None = None  # while the reasoning lasts
        self._latest: bytes | None = b""  # of the reasoning, until its closing has come
        self._spent, self._forced = 0, list[int]()
        if reasoning and reasoning.opened:
            self._begun, self._body = None, reasoning.body.copy()

    def copy(self) -> "Steering":
        other = copy(self)
        other._ways, other._body = _copies(self._ways), self._body and self._body.copy()
        return other

    def allowed(self) -> np.ndarray | None:
        """For each token, whether it may come next. None if all may."""
        if self._reasoning and self._body:
            return self._within_budget(self._mask(self._body), self._reasoning)
        if not self._answers:
            return None
        self._masks = self._masks or [self._mask(way[0]) for way in self._ways]
        allowed = np.zeros(len(self._vocabulary.texts), bool)
        for mask in self._masks:
            allowed |= mask
        if self._reasoning and self._begun is not None:
            allowed[self._openers(self._reasoning.opening, self._begun)] = True
        return allowed

    def advance(self, token: int) -> bool:
        """Returns whether nothing more can follow."""
        text, reasoning = self._vocabulary.texts[token], self._reasoning
        if reasoning and self._body:
            self._spent, self._forced = self._spent + 1, self._forced[1:]
            if self._latest is not None:
                latest = self._latest[-len(reasoning.closing) :] + text
                self._latest = None if reasoning.closing in latest else latest
            if self._body.advance(token):
                self._body, self._ways = None, _copies(self._answers)
            return False
        if reasoning and self._begun is not None:
            begun = self._begun + text
            if begun.lstrip().startswith(reasoning.opening):
                self._begun, self._body, self._masks = None, reasoning.body.copy(), []
                return False
            self._begun = begun if reasoning.opening.startswith(begun.lstrip()) else None
        masks, self._masks = self._masks or [self._mask(way[0]) for way in self._ways], []
        fitting = [way for way, mask in zip(self._ways, masks, strict=True) if mask[token]]
        self._ways = [way[1:] if way[0].advance(token) else way for way in fitting]
        return not all(self._ways)

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        if self._body:
            return self._forced or self._body.forced()
        if self._begun is not None or not self._ways:
            return []
        columns = zip(*(way[0].forced() for way in self._ways), strict=False)
        return [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, columns)]

    def _mask(self, constraint: Constraint) -> np.ndarray:
        mask = constraint.allowed()[: len(self._vocabulary.texts)]
        mask[self._ends] = constraint.is_whole
        return mask

    def _within_budget(self, allowed: np.ndarray, reasoning: Reasoning) -> np.ndarray:
        over = reasoning.budget is not None and self._spent >= reasoning.budget
        if over and self._latest is not None and not self._forced:
            closing = self._vocabulary.spell(reasoning.pause + reasoning.closing)
            self._forced = closing if allowed[closing[0]] else []  # else a character is unfinished
        if self._forced:
            return np.arange(len(allowed)) == self._forced[0]
        return allowed

    def _openers(self, opening: bytes, begun: bytes) -> list[int]:
        """The tokens that go on with the opening. GLM puts a new line before it."""
        rest = opening[len(begun.lstrip()) :]
        texts = [rest[:size] for size in range(1, len(rest) + 1)] + [b"\n"] * (not begun)
        return [token for text in texts for token in self._vocabulary.tokens_of.get(text, ())]


def _copies(ways: Sequence[Way]) -> list[Way]:
    return [tuple(constraint.copy() for constraint in way) for way in ways]
