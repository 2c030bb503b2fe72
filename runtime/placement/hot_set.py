"""Which of a layer's units belong in the faster of two memories, as the conversation goes on.

A unit is what moves as one: a run of an expert's neurons, or a group of a plain FFN's. All of a
layer's are the same size. This only counts and proposes, so it serves VRAM over RAM and RAM over
the disk alike.
"""

import numpy as np

_REMEMBERED_USES = 12  # counts decay over the tokens in which an average unit is used this often
_LONGEST_MEMORY = 1024  # tokens
_PAYBACK_TOKENS = 12  # a swap must repay its copy within these
_CHANCE = 3.0  # standard deviations by which one count exceeds another through luck alone
_MOST_FOLLOWED = 256  # experts, since the table of which follows which grows with their square
_REPEATING, _LEARNING_RATE = 0.12, 0.4


class HotSet:
    def __init__(
        self,
        frequencies: np.ndarray,
        held: np.ndarray,
        copy_cost: float,
        expert_of: np.ndarray | None = None,
    ) -> None:
        """For each unit: the share of calibration tokens that needed it, whether the placement
        holds it, and any expert that it is part of.

        `copy_cost` is the time to bring a unit in, over the time that a miss loses.
        """
        self.held, self._expert_of = held.copy(), expert_of
        self._margin = copy_cost / _PAYBACK_TOKENS
        self._shares = frequencies.astype(np.float32)
        if expert_of is not None:
            self._shares = np.zeros(expert_of.max() + 1, np.float32)
            np.maximum.at(self._shares, expert_of, frequencies)
        mean = max(float(self._shares.mean()), _REMEMBERED_USES / _LONGEST_MEMORY)
        self._rate = mean / _REMEMBERED_USES
        # A free swap can be undone at the next token, so it pays to foresee that very token.
        follows = expert_of is not None and not copy_cost and len(self._shares) <= _MOST_FOLLOWED
        self._successors = _Successors(len(self._shares)) if follows else None

    def observe(self, needed: np.ndarray) -> None:
        """Of a prompt or a decoded batch: [tokens, experts], or without experts [tokens, units]."""
        if self._successors:
            self._successors.learn(needed - self._shares)
        for row in needed:
            self._shares += self._rate * (row - self._shares)

    def proposals(
        self, among: np.ndarray | None = None, most: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Units to bring in, of those in the mask `among`, and one to drop for each. Best first."""
        chances = self._shares + self._successors.expected if self._successors else self._shares
        if self._expert_of is not None:
            chances = chances[self._expert_of]
        outside = np.flatnonzero(~self.held if among is None else among & ~self.held)
        inside = np.flatnonzero(self.held)
        if not len(outside) or not len(inside):
            return outside[:0], inside[:0]
        ours, theirs = chances[inside], chances[outside]
        if self._expert_of is None:  # among thousands of rare neurons, some are always lucky
            theirs -= np.maximum(
                self._margin, _CHANCE * np.sqrt(theirs * np.abs(1 - theirs) * self._rate / 2)
            )
        else:
            theirs -= self._margin
        entering, leaving = theirs > ours.min(), ours < theirs.max()
        outside, theirs = outside[entering], theirs[entering]
        inside, ours = inside[leaving], ours[leaving]
        # Of equals, the unit that is stored first is the hotter.
        best = np.argsort(-theirs, kind="stable")[: len(inside)][:most]
        worst = np.argsort(-ours, kind="stable")[::-1][: len(best)]
        pays = theirs[best] > ours[worst]
        return outside[best[pays]], inside[worst[pays]]

    def swap(self, entering: np.ndarray, leaving: np.ndarray) -> None:
        """Record proposals that are being carried out."""
        self.held[leaving], self.held[entering] = False, True


class _Successors:
    """Learns, by least mean squares, how one token's experts foretell the next one's."""

    def __init__(self, experts: int) -> None:
        self._table = _REPEATING * np.eye(experts, dtype=np.float32)
        self._last = np.zeros((1, experts), np.float32)
        self.expected = np.zeros(experts, np.float32)

    def learn(self, surprises: np.ndarray) -> None:
        """For each token, how far each expert's use was from its usual share."""
        for first in range(0, len(surprises), 8):
            now = surprises[first : first + 8]
            before = np.concatenate([self._last, now[:-1]])
            errors = now - before @ self._table
            self._table += before.T @ (errors * (_LEARNING_RATE / len(self._table)))
            self._last = now[-1:]
        self.expected = self._last[0] @ self._table
