"""Tensors whose shape is known at once, and whose values are read when they are called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Protocol

import numpy as np

Shape = tuple[int, ...]
Change = Callable[[np.ndarray], np.ndarray]


class Lazy(Protocol):
    @property
    def shape(self) -> Shape: ...

    def rows(self, first: int, count: int) -> "Lazy":
        """Along the first axis."""

    def __call__(self) -> np.ndarray: ...


@dataclass(frozen=True)
class Derived:
    shape: Shape
    read: Callable[[], np.ndarray]

    def rows(self, first: int, count: int) -> "Derived":
        return Derived((count, *self.shape[1:]), lambda: self()[first : first + count])

    def __call__(self) -> np.ndarray:
        return self.read().reshape(self.shape)


@dataclass(frozen=True)
class Stacked:
    """Such as a layer's experts, some of which can be read without the rest."""

    parts: Sequence[Lazy]

    @property
    def shape(self) -> Shape:
        return (len(self.parts), *self.parts[0].shape)

    def rows(self, first: int, count: int) -> "Stacked":
        return Stacked(self.parts[first : first + count])

    def __call__(self) -> np.ndarray:
        values = np.empty(self.shape, np.float32)
        for place, part in zip(values, self.parts, strict=True):
            place[:] = part()
        return values


def changed(change: Change, source: Lazy) -> Lazy:
    """Of the same shape."""
    return Derived(source.shape, lambda: change(source()))


def reshaped(source: Lazy, *shape: int) -> Lazy:
    if prod(shape) != prod(source.shape):
        raise ValueError(f"a tensor of {source.shape} should be one of {shape}")
    return Derived(shape, source)


def transposed(source: Lazy) -> Lazy:
    return Derived(source.shape[::-1], lambda: source().T)


def joined(*parts: Lazy, groups: int = 1) -> Lazy:
    """By rows. With `groups`, each is cut into so many pieces, which take turns."""

    def read() -> np.ndarray:
        return np.concatenate([part().reshape(groups, -1) for part in parts], 1)

    if len({part.shape[1:] for part in parts}) != 1:
        raise ValueError(f"tensors of {' and '.join(str(p.shape) for p in parts)} do not match")
    return Derived((sum(part.shape[0] for part in parts), *parts[0].shape[1:]), read)
