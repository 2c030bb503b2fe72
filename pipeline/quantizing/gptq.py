"""GPTQ (Frantar et al., 2022): a weight's error is passed on to the free ones in its row.

A matrix's Hessian H says what an error e in one of its rows costs: e' H e.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...predictors.streamed import AnyMatrix, largest, pieces
from ...predictors.threads import side_by_side
from ...runtime.model.formats import (
    BLOCK,
    Format,
    check_range,
    from_levels,
    row_bytes,
)
from .gptq_blocks import Block, round_in_torch, round_natively

DAMPING = 0.1  # the Hessian is only a sample, so correlations are not fully trusted
_MOST_DAMPING = 4
_ROWS_AT_ONCE, _CACHED_ROWS, _BLOCKS_AT_ONCE = 4096, 1024, 4
_WORTH_COMPILING = 2**17  # weights
# The squared error of a weight, over the square of its block's largest
NOISE = {
    "q8_0": 5.2e-6,
    "q4_0": 1.2e-3,
    "q3": 4.8e-3,
    "nl4": 1.04e-3,
    "nl3": 4.2e-3,
    "nl2": 1.9e-2,
}


class Gptq:
    def __init__(self, hessian: Tensor, tokens: int | None = None) -> None:
        """The fewer `tokens` it was summed over for each column, the less it is trusted."""
        self.width = len(hessian)
        padding = -self.width % BLOCK
        hessian = functional.pad(hessian.float(), (0, padding, 0, padding))
        costs = hessian.diagonal()
        own, typical = DAMPING, DAMPING
        if tokens:
            own, typical = DAMPING / 4, min(max(2 * self.width / tokens, DAMPING), _MOST_DAMPING)
        costs.mul_(1 + own).add_(typical * costs[: self.width].median() + 1e-30)
        # Costly weights go first, while others can still make up for them. Blocks stay whole.
        within = costs.view(-1, BLOCK).argsort(descending=True, stable=True)
        self.blocks = costs.view(-1, BLOCK).sum(1).argsort(descending=True, stable=True)
        self.order = (within[self.blocks] + BLOCK * self.blocks[:, None]).flatten()
        # With the order reversed, a Cholesky factor gives each column's pull towards earlier ones.
        backwards = self.order.flip(0)
        root = torch.linalg.cholesky(hessian[backwards].index_select(1, backwards)).flip(0, 1)
        self.pull = root / root.diagonal()
        self.costs = root.diagonal().square()  # once later weights have done their best

    def quantize(self, weights: AnyMatrix, format: Format) -> np.ndarray:
        encoded = np.empty((len(weights), row_bytes(self.width, format)), np.uint8)
        on_cpu = self.pull.is_cpu
        for rows, piece in pieces(weights, _ROWS_AT_ONCE // 2):
            check_range(largest(piece), format)
            lots = piece.split(_CACHED_ROWS if on_cpu else _ROWS_AT_ONCE)
            lanes = len(lots) if on_cpu else 1
            found = side_by_side(partial(self._quantize, format=format), lots, lanes)
            np.concatenate(list(found), out=encoded[rows])
        return encoded

    def expected_cost(self, weights: Tensor, row_shares: Tensor, format: Format) -> float:
        """What `quantize` is estimated to cost, if each row counts by its share."""
        costs = self.costs.view(-1, BLOCK).sum(1)[self.blocks.argsort()]
        peaks = torch.cat([_blocks(rows).abs().amax(-1) for rows in weights.split(_ROWS_AT_ONCE)])
        return NOISE[format] * float(row_shares @ peaks.square() @ costs)

    def _quantize(self, weights: Tensor, format: Format) -> np.ndarray:
        columns = _blocks(weights.to(self.pull.device)).flatten(1).T.contiguous()
        wanted = columns.index_select(0, self.order)  # [column, row], as are the others
        errors, levels = torch.empty_like(wanted), torch.empty_like(wanted, dtype=torch.int8)
        scales = wanted.new_empty(len(self.blocks), len(weights))
        compiled = wanted.is_cpu and wanted.numel() >= _WORTH_COMPILING
        step = BLOCK * _BLOCKS_AT_ONCE
        for start in range(0, len(wanted), step):
            run = slice(start, start + step)
            aims = torch.addmm(wanted[run], self.pull[:start, run].T, errors[:start])
            for first in range(start, start + len(aims), BLOCK):
                own = slice(first, first + BLOCK)
                aim = aims[first - start :][:BLOCK]
                aim = aim.addmm_(self.pull[start:first, own].T, errors[start:first])
                given = wanted[own], aim, self.pull[own, own].contiguous(), self.costs[own]
                block = Block(*given, levels[own], scales[first // BLOCK], errors[own])
                (round_natively if compiled else round_in_torch)(block, format)
        restored = (
            levels.index_select(0, self.order.argsort())
            .T.contiguous()
            .view(len(weights), -1, BLOCK)
        )
        steps = scales[self.blocks.argsort()].T
        return from_levels(restored.cpu().numpy(), steps.cpu().numpy(), format)


def _blocks(weights: Tensor) -> Tensor:
    padding = -weights.shape[1] % BLOCK
    return (functional.pad(weights, (0, padding)) if padding else weights).unflatten(1, (-1, BLOCK))
