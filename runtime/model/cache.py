"""What a model keeps of one sequence, and how to go back to an earlier point in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, Self
from weakref import WeakSet

import numpy as np

from .blocks import BlockSpec


class State(Protocol):
    """One block's share of a cache, on the device that computes it. Lengths are in tokens."""

    def copy_from(self, other: Self, length: int) -> None: ...

    def save(self, length: int) -> np.ndarray:
        """A copy in RAM."""

    def load(self, saved: np.ndarray) -> None: ...


@dataclass(eq=False)
class Snapshot:
    """Copies only what further tokens would destroy. The rest stays in the cache that it is of,
    so it lapses when that is cut any shorter."""

    cache: Cache
    length: int
    reached: int
    saved: dict[str, np.ndarray]
    lapsed: bool = False

    @property
    def shortest(self) -> int:
        """The shortest prefix that can be restored from it."""
        return self.cache.shortest_after(self.reached)


class Cache:
    def __init__(self, blocks: dict[str, tuple[BlockSpec, State]], context: int) -> None:
        self.context = context
        self.states: dict[str, Any] = {name: state for name, (_, state) in blocks.items()}
        self.length = 0
        self.source_length = 0  # of the encoder's input
        self._reached = 0  # its greatest length since it was empty
        self._specs = {name: spec for name, (spec, _) in blocks.items()}
        self._forgetful = {name: s for name, s in self._specs.items() if s.forgets(context)}
        self._snapshots: WeakSet[Snapshot] = WeakSet()

    def grow_to(self, length: int) -> None:
        """Before a pass, since one that fails may have written too."""
        if length > self.context:
            raise IndexError(f"positions up to {length} are outside the cache")
        self.length, self._reached = length, max(length, self._reached)

    @property
    def shortest(self) -> int:
        """It can be emptied, or truncated to any length from this one up."""
        return self.shortest_after(self._reached)

    def shortest_after(self, reached: int) -> int:
        specs = self._forgetful.values()
        return max((spec.shortest_prefix(reached, self.context) for spec in specs), default=0)

    def truncate(self, length: int) -> None:
        _check_prefix(length, self.shortest, self.length)
        self.length, self._reached = length, self._reached if length else 0
        for snapshot in self._snapshots:
            snapshot.lapsed |= snapshot.length > length

    def snapshot(self) -> Snapshot:
        saved = {name: self.states[name].save(self.length) for name in self._forgetful}
        self._snapshots.add(snapshot := Snapshot(self, self.length, self._reached, saved))
        return snapshot

    def restore(self, snapshot: Snapshot, length: int | None = None) -> None:
        """Become what this cache or another of the model's was, or its first `length` tokens."""
        source, length = snapshot.cache, snapshot.length if length is None else length
        if snapshot.lapsed:
            raise ValueError("the snapshot's cache has been cut shorter since it was taken")
        _check_prefix(length, snapshot.shortest, snapshot.length)
        if source is not self:
            self.set_source(source.source_length)
            for name in self.states.keys() - snapshot.saved.keys():
                held = self._specs[name].held(length, source.source_length)
                self.states[name].copy_from(source.states[name], held)
        for name, saved in snapshot.saved.items():
            self.states[name].load(saved)
        self.length, self._reached = snapshot.length, snapshot.reached
        self.truncate(length)

    def set_source(self, length: int) -> None:
        """Start afresh, for an encoder's input of this length."""
        self.truncate(0)
        self.source_length = length
        for snapshot in self._snapshots:
            snapshot.lapsed = True


def _check_prefix(length: int, shortest: int, longest: int) -> None:
    if length and not shortest <= length <= longest:
        raise ValueError(f"only prefixes of {shortest} to {longest} tokens are held, not {length}")
