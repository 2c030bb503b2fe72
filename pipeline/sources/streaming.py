"""Which of a checkpoint's matrices are too large to hold, and reading those in pieces."""

import zipfile
from collections.abc import Callable
from functools import lru_cache
from math import prod

import torch
from torch import Tensor

from ...predictors.streamed import Streamed, in_memory_order
from ...runtime.model.blocks import DOWN, FeedForwardSpec
from .families.family import Convert
from .heap import heap
from .stored_tensors import EVERY_ROW, Stored, check_finite

_PIECE_WEIGHTS = 2**22  # few enough that the allocator reuses its pages


def can_stream(sources: list[Stored]) -> bool:
    """torch's oldest format can only be read whole."""
    paths = {source.file.path for source in sources}
    return all(
        p.suffix.lower() in (".safetensors", ".gguf") or zipfile.is_zipfile(p) for p in paths
    )


def streamed_table(source: Stored, columns: slice, scale: float | None) -> Streamed:
    """A matrix with a row for each token, of which only some columns may be wanted."""

    def read(rows: slice) -> Tensor:
        piece = check_finite(source, source.read(rows)[:, columns].float())
        heap().note_read(piece.numel())
        return piece if scale is None else piece * scale

    rows, width = source.shape
    step = max(1, _PIECE_WEIGHTS // prod(source.shape[1:]))
    return Streamed((rows, len(range(width)[columns])), step, read)


class ExpertReader:
    """One layer's experts. A converter takes any one expert's sources as it takes them all."""

    def __init__(self, ffn: FeedForwardSpec, mismatch: Callable[[str], Exception]) -> None:
        assert ffn.experts
        self.ffn, self.experts, self.mismatch = ffn, ffn.experts, mismatch
        self._read = lru_cache(2)(_read)  # an expert's gate and up may be one tensor

    def matrix(
        self, name: str, sources: list[Stored], convert: Convert, scale: float | None
    ) -> Streamed:
        """`sources` are the routed experts', each on its own or stacked, then any shared MLP's."""
        width, scored, shared = self.ffn.expert_width, self.experts.scored, self.experts.shared
        routed = sources[:-1] if shared else sources
        is_stack = len(routed[0].shape) == 3
        counts = {source.shape[:1] for source in routed} if is_stack else {(len(routed),)}
        if counts != {(scored,)}:
            raise self.mismatch(routed[0].name)

        def converted(own: list[Stored], expert: int | None, rows: int) -> Tensor:
            try:
                tensor = convert(*(self._read(source, expert) for source in own))
                tensor = tensor.T if name == DOWN else tensor
            except (IndexError, RuntimeError):
                tensor = torch.empty(0)
            if tensor.shape != (rows, self.ffn.hidden):
                raise self.mismatch(own[0].name)
            return tensor.float() if scale is None else tensor.float() * scale

        def of(expert: int) -> Tensor:
            if expert >= scored:
                return converted(sources[-1:], None, shared * width).split(width)[expert - scored]
            if is_stack:
                return converted(routed, expert, width)
            return converted([routed[expert]], None, width)

        def read(rows: slice) -> Tensor:
            first = rows.start // width
            found = [of(expert) for expert in range(first, -(-rows.stop // width))]
            joined = torch.cat(found) if found[1:] else found[0]
            return joined[rows.start - first * width : rows.stop - first * width]

        return Streamed((self.ffn.neurons, self.ffn.hidden), width, read)


def _read(source: Stored, expert: int | None) -> Tensor:
    """A matrix is rearranged in its own type, which is quicker. Only a vector multiplies one."""
    tensor = source.read(EVERY_ROW if expert is None else slice(expert, expert + 1))
    check_finite(source, in_memory_order(tensor))
    heap().note_read(tensor.numel())
    return tensor.float() if tensor.ndim == 1 else tensor
