"""Matrices that are too large to hold in float32, and what works alike on them and on tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_NEIGHBOURS = 64  # rows that cost about as much to read as one does


@dataclass(frozen=True, eq=False)
class Streamed:
    """It keeps nothing: rows are read again whenever they are wanted."""

    shape: tuple[int, ...]
    step: int  # how many rows to read at a time. Of an FFN's matrix, one expert's.
    read: Callable[[slice], Tensor]

    def __len__(self) -> int:
        return self.shape[0]

    def to(self, device: torch.device) -> "Streamed":
        return replace(self, read=lambda rows: self.read(rows).to(device))


AnyMatrix = Tensor | Streamed


def pieces(matrix: AnyMatrix, rows: int = 1) -> Iterator[tuple[slice, Tensor]]:
    """Of at least so many rows, each with its place. A tensor is one piece."""
    if isinstance(matrix, Tensor):
        yield slice(0, len(matrix)), matrix
        return
    step = -(-rows // matrix.step) * matrix.step
    for first in range(0, len(matrix), step):
        own = slice(first, min(first + step, len(matrix)))
        yield own, matrix.read(own)


def changed(matrix: AnyMatrix, change: Callable[[Tensor, slice], Tensor]) -> AnyMatrix:
    """`change` is given some rows and their place, and keeps their shape."""
    if isinstance(matrix, Tensor):
        return change(matrix, slice(0, len(matrix)))
    return replace(matrix, read=lambda rows: change(matrix.read(rows), rows))


def by_row(matrix: AnyMatrix, function: Callable[[Tensor], Tensor]) -> Tensor:
    """For a function that treats each row on its own."""
    if isinstance(matrix, Tensor):
        return function(matrix)
    return torch.cat([function(piece) for _, piece in pieces(matrix)])


def largest(matrix: AnyMatrix) -> float:
    """In magnitude."""
    ends = [end for _, piece in pieces(matrix) for end in in_memory_order(piece).aminmax()]
    return float(torch.stack(ends).abs().max())


def in_memory_order(tensor: Tensor) -> Tensor:
    """With its axes sorted so that `aminmax` need not copy it."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def look_up(table: AnyMatrix, tokens: list[int]) -> Tensor:
    """Reads only those rows, and what lies between close ones."""
    if isinstance(table, Tensor):
        return table[torch.tensor(tokens)]
    distinct, places = torch.tensor(tokens).unique(return_inverse=True)
    counts = (distinct // _NEIGHBOURS).unique_consecutive(return_counts=True)[1]
    runs = distinct.split(counts.tolist())
    found = [table.read(slice(int(run[0]), int(run[-1]) + 1))[run - run[0]] for run in runs]
    return torch.cat(found)[places]
