"""What a model keeps of one sequence, and how to go back to an earlier point in it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self
from weakref import WeakSet

import numpy as np

from .blocks import AttentionSpec, BlockSpec


class State(Protocol):
    """One block's share of a cache, on the device that computes it. Lengths are in tokens."""

    def copy_from(self, other: Self, length: int) -> None: ...

    def save(self, length: int) -> np.ndarray:
        """A copy in RAM."""

    def load(self, saved: np.ndarray) -> None: ...


class AttentionState(State, Protocol):
    """Position p is in row p % capacity. These two are never asked to go round the ring."""

    def read_rows(self, first: int, count: int) -> np.ndarray:
        """A copy in RAM: [head of keys or of values, row, whatever a row is on this device]."""

    def write_rows(self, first: int, rows: np.ndarray) -> None: ...


class Span(NamedTuple):
    """What the blocks that are alike in their window keep of these positions."""

    window: int | None  # 0 for attention that sees all, and None for recurrent states
    start: int
    stop: int


Arrays = dict[str, np.ndarray]  # by block


@dataclass(eq=False)
class Snapshot:
    """Copies only what further tokens would destroy. The rest stays in the cache that it is of,
    so it lapses when that is cut any shorter."""

    cache: Cache
    length: int
    reached: int
    shortest: int  # the shortest prefix that can be restored from it
    saved: Arrays
    lapsed: bool = False


class Cache:
    def __init__(self, blocks: dict[str, tuple[BlockSpec, State]], context: int) -> None:
        self.context = context
        self.states: dict[str, Any] = {name: state for name, (_, state) in blocks.items()}
        self.length = 0
        self.source_length = 0  # of the encoder's input
        self._reached = 0  # its greatest length since it was empty
        self._floor = 0  # it was given too little of some window to go back further
        self._specs = {name: spec for name, (spec, _) in blocks.items()}
        self._forgetful = {name: s for name, s in self._specs.items() if s.forgets(context)}
        self._snapshots: WeakSet[Snapshot] = WeakSet()
        self._alike: dict[int | None, list[str]] = {}
        for name, spec in self._specs.items():
            window = spec.window if isinstance(spec, AttentionSpec) else None
            self._alike.setdefault(window, []).append(name)

    def grow_to(self, length: int) -> None:
        """Before a pass, since one that fails may have written too."""
        if length > self.context:
            raise IndexError(f"positions up to {length} are outside the cache")
        self.length, self._reached = length, max(length, self._reached)

    @property
    def shortest(self) -> int:
        """It can be emptied, or truncated to any length from this one up."""
        specs = self._forgetful.values()
        return max([self._floor, *(s.shortest_prefix(self._reached, self.context) for s in specs)])

    def truncate(self, length: int) -> None:
        _check_prefix(length, self.shortest, self.length)
        self.length = length
        if not length:
            self._reached = self._floor = 0
        for snapshot in self._snapshots:
            snapshot.lapsed |= snapshot.length > length

    def snapshot(self) -> Snapshot:
        saved = {name: self.states[name].save(self.length) for name in self._forgetful}
        snapshot = Snapshot(self, self.length, self._reached, self.shortest, saved)
        self._snapshots.add(snapshot)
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
        self._floor = snapshot.shortest
        self.truncate(length)

    def set_source(self, length: int) -> None:
        """Start afresh, for an encoder's input of this length."""
        self.truncate(0)
        self.source_length = length
        for snapshot in self._snapshots:
            snapshot.lapsed = True

    def spans(self, length: int, page: int) -> list[Span]:
        """All that a decoder needs to go on from so many tokens, cut at multiples of `page`."""
        spans = []
        for window in sorted(window for window in self._alike if window is not None):
            first = max(0, length - window + 1) if window else 0
            starts = range(first - first % page, length, page)
            spans += [Span(window, start, min(start + page, length)) for start in starts]
        return spans + [Span(None, 0, length)] * (None in self._alike)

    def span_bytes(self, span: Span) -> int:
        size = sum(self._specs[name].state_bytes(context=1) for name in self._alike[span.window])
        return size if span.window is None else size * (span.stop - span.start)

    def holds(self, spans: list[Span]) -> bool:
        """Whether it still has all the spans of one prefix."""
        rings = (span for span in spans if span.window)
        return self.shortest <= max(span.stop for span in spans) <= self.length and all(
            span.start >= self._reached - self._capacity(span) for span in rings
        )

    def read(self, span: Span) -> Arrays:
        names = self._alike[span.window]
        if span.window is None:
            return {name: self.states[name].save(span.stop) for name in names}
        first, straight = self._rows(span)
        arrays = {name: self.states[name].read_rows(first, straight) for name in names}
        if rest := span.stop - span.start - straight:
            for name in names:
                arrays[name] = np.hstack([arrays[name], self.states[name].read_rows(0, rest)])
        return arrays

    def write(self, span: Span, arrays: Arrays) -> None:
        """Into an emptied cache, which `resume` then puts to use."""
        for name in self._alike[span.window]:
            state, array = self.states[name], arrays[name]
            if span.window is None:
                state.load(array)
                continue
            first, straight = self._rows(span)
            state.write_rows(first, array[:, :straight])
            if straight < array.shape[1]:
                state.write_rows(0, array[:, straight:])

    def resume(self, spans: list[Span]) -> None:
        """Become the prefix whose spans have all been written."""
        self.length = self._reached = max(span.stop for span in spans)
        firsts = {span.window: span.start for span in reversed(spans) if span.window}
        self._floor = max((at + window - 1 for window, at in firsts.items() if at), default=0)

    def _capacity(self, span: Span) -> int:
        spec = self._specs[self._alike[span.window][0]]
        assert isinstance(spec, AttentionSpec)
        return spec.capacity(self.context)

    def _rows(self, span: Span) -> tuple[int, int]:
        """Its first row, and how many follow before the ring goes round."""
        capacity = self._capacity(span)
        first = span.start % capacity
        return first, min(span.stop - span.start, capacity - first)


def _check_prefix(length: int, shortest: int, longest: int) -> None:
    if length and not shortest <= length <= longest:
        raise ValueError(f"only prefixes of {shortest} to {longest} tokens are held, not {length}")
