"""GPTQ (Frantar et al., 2022): a weight's error is passed on to the free ones in its row.

A matrix's Hessian H says what an error e in one of its rows costs: e' H e.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...predictors.streamed import AnyMatrix, largest, pieces
from ...runtime.model.formats import (
    BLOCK,
    LEVELS,
    UNEVEN_LEVELS,
    Format,
    check_range,
    from_levels,
    levels_by_half_step,
    nearest_scales,
    row_bytes,
)

DAMPING = 0.1  # the Hessian is only a sample, so correlations are not fully trusted
_MOST_DAMPING = 4
_ROWS_AT_ONCE, _BLOCKS_AT_ONCE = 4096, 4
# A block's largest weight is tried at these multiples of the lowest level.
_STRETCHES = {
    "q8_0": (1.0,),
    "q4_0": (0.88, 0.94, 1, 1.06, 1.12, 1.18),
    "q3": (0.9, 1, 1.1, 1.2, 1.3, 1.45),
    # A negative one puts it on the other side of zero.
    "nl4": (0.92, 1, 1.09, -0.83, -0.91, -0.99),
    "nl3": (0.95, 1.05, 1.18, -0.72, -0.8, -0.9),
    "nl2": (1.05, 1.25, 1.5, -0.6, -0.72, -0.86),
}
# The squared error of a weight, over the square of its block's largest
_NOISE = {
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
        hessian = functional.pad(hessian.double(), (0, padding, 0, padding))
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
        root = torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
        self.pull = (root / root.diagonal()).float()
        self.costs = root.diagonal().square().float()  # once later weights have done their best

    def quantize(self, weights: AnyMatrix, format: Format) -> np.ndarray:
        encoded = np.empty((len(weights), row_bytes(self.width, format)), np.uint8)
        for rows, piece in pieces(weights, _ROWS_AT_ONCE // 2):
            check_range(largest(piece), format)
            for first in range(0, len(piece), _ROWS_AT_ONCE):
                own = slice(first, first + _ROWS_AT_ONCE)
                encoded[rows][own] = self._quantize(piece[own].to(self.pull.device), format)
        return encoded

    def expected_cost(self, weights: Tensor, row_shares: Tensor, format: Format) -> float:
        """What `quantize` is estimated to cost, if each row counts by its share."""
        costs = self.costs.view(-1, BLOCK).sum(1)[self.blocks.argsort()]
        peaks = torch.cat([_blocks(rows).abs().amax(-1) for rows in weights.split(_ROWS_AT_ONCE)])
        return _NOISE[format] * float(row_shares @ peaks.square() @ costs)

    def _quantize(self, weights: Tensor, format: Format) -> np.ndarray:
        wanted = _blocks(weights).flatten(1).T[self.order]  # [column, row], as are the others
        errors, levels = torch.empty_like(wanted), torch.empty_like(wanted)
        scales = wanted.new_empty(len(self.blocks), len(weights))
        step = BLOCK * _BLOCKS_AT_ONCE
        for start in range(0, len(wanted), step):
            run = slice(start, start + step)
            aims = torch.addmm(wanted[run], self.pull[:start, run].T, errors[:start])
            for first in range(start, start + len(aims), BLOCK):
                block = slice(first, first + BLOCK)
                aim = aims[first - start :][:BLOCK]
                aim = aim.addmm_(self.pull[start:first, block].T, errors[start:first])
                scale = scales[first // BLOCK] = _best_scale(aim, self.costs[block], format)
                inverse = 1 / scale
                for column in range(first, first + BLOCK):
                    pull, level = self.pull[first:column, column], levels[column]
                    torch.addmv(aim[column - first], errors[first:column].T, pull, out=level)
                    _to_levels(level.mul_(inverse), format)
                    torch.addcmul(wanted[column], level, scale, value=-1, out=errors[column])
        restored = levels.to(torch.int8)[self.order.argsort()].T.reshape(len(weights), -1, BLOCK)
        steps = scales[self.blocks.argsort()].T
        return from_levels(restored.cpu().numpy(), steps.cpu().numpy(), format)


def _blocks(weights: Tensor) -> Tensor:
    return functional.pad(weights, (0, -weights.shape[1] % BLOCK)).reshape(len(weights), -1, BLOCK)


def _to_levels(values: Tensor, format: Format) -> Tensor:
    """The nearest, in place."""
    if format in LEVELS:
        return values.round_().clamp_(*LEVELS[format])
    lowest, *_, highest = UNEVEN_LEVELS[format]
    steps = values.clamp_(lowest, highest).sub_(lowest).mul_(2).int().flatten()
    torch.index_select(_half_steps(format, values.device), 0, steps, out=values.view(-1))
    return values


@cache
def _half_steps(format: Format, device: torch.device) -> Tensor:
    return torch.tensor(levels_by_half_step(format), device=device)


def _best_scale(block: Tensor, costs: Tensor, format: Format) -> Tensor:
    """For each row of a block [column, row]. Never zero."""
    lowest = (LEVELS.get(format) or UNEVEN_LEVELS[format])[0]
    low, high = block.aminmax(dim=0)
    extremes = torch.where(high > -low, high, low)
    costs = costs / costs.max()

    def storable(scales: Tensor) -> Tensor:
        stored = torch.from_numpy(nearest_scales(scales.cpu().numpy(), format)).to(scales.device)
        return stored.masked_fill_(stored == 0, 2.0**-24)

    best, least = torch.ones_like(extremes), torch.full_like(extremes, torch.inf)
    for stretch in _STRETCHES[format]:
        levels = _to_levels(block / storable(extremes / (stretch * lowest)), format)
        overlap, size = costs @ (levels * block), costs @ levels.square_()
        scale = storable(overlap / size.clamp(min=1e-30))
        cost = scale * (scale * size - 2 * overlap)
        best, least = torch.where(cost < least, scale, best), cost.minimum(least)
    return best
