"""GPTQ's innermost step: a block of each row gets its scale, and then its levels in turn."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...runtime.jit.native import floats, helper, integers, native, octets, words
from ...runtime.model.formats import (
    BLOCK,
    LEVELS,
    SMALLEST_SCALES,
    UNEVEN_LEVELS,
    Format,
    levels_by_half_step,
    nearest_scales,
)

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
_ROWS = 128  # at a time


class Block(NamedTuple):
    """Its tables are [column, row]. The last three are filled in."""

    wanted: Tensor
    aims: Tensor  # what makes up for the errors of earlier blocks
    pull: Tensor  # [column, later column]
    costs: Tensor  # of each column
    levels: Tensor
    scales: Tensor
    errors: Tensor


def round_in_torch(block: Block, format: Format) -> None:
    scales = block.scales.copy_(_best_scale(block.aims, block.costs, format))
    inverse = 1 / scales
    for column, errors in enumerate(block.errors):
        aim = torch.addmv(block.aims[column], block.errors[:column].T, block.pull[:column, column])
        block.levels[column] = levels = _to_levels(aim.mul_(inverse), format)
        torch.addcmul(block.wanted[column], levels, scales, value=-1, out=errors)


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


def round_natively(block: Block, format: Format) -> None:
    """The same on a CPU, where torch spends most of its time between operations."""
    block, rows = block._replace(costs=block.costs / block.costs.max()), len(block.scales)
    addresses = np.array([each.data_ptr() for each in block])
    held = _grid(format)  # which the cache may not keep, if two threads came together
    grid = [word for array in held for word in (array.ctypes.data, len(array))]

    scratch = np.empty((BLOCK + 8) * _ROWS, np.float32)
    _round_rows.run(rows, addresses.ctypes.data, *grid, scratch.ctypes.data)


@cache
def _grid(format: Format) -> tuple[np.ndarray, ...]:
    """The levels by half step, the stretches, and the scales' range and bits of mantissa."""
    if format in LEVELS:
        levels = np.ceil(np.arange(LEVELS[format][0], LEVELS[format][1] + 0.5, 0.5))
    else:
        levels = levels_by_half_step(format)
    largest = nearest_scales(np.array([np.inf], np.float32), format)[0]
    scales = SMALLEST_SCALES.get(format, 2.0**-24), largest, 3 if format in SMALLEST_SCALES else 10
    return tuple(np.array(each, np.float32) for each in (levels, _STRETCHES[format], scales))


@helper
def _make_storable(address: int, count: int, limits: np.ndarray) -> None:
    scales, bits, dropped = floats(address, count), integers(address, count), 23 - int(limits[2])
    for row in range(count):
        scales[row] = np.copysign(min(max(abs(scales[row]), limits[0]), limits[1]), scales[row])
    for row in range(count):
        bits[row] = bits[row] + (1 << dropped - 1) >> dropped << dropped
    for row in range(count):  # float16's smallest ones have fewer bits
        scales[row] = np.rint(scales[row] * np.float32(2**24)) * np.float32(2**-24)


@helper
def _nearest(values: np.ndarray, inverses: np.ndarray, table: np.ndarray, target: int) -> None:
    """In two loops, so that the first is vector code."""
    steps, levels = integers(target, len(values)), floats(target, len(values))
    lowest, last = table[0], np.float32(len(table) - 1)
    for row in range(len(values)):
        step = np.float32(2) * (values[row] * inverses[row] - lowest)
        steps[row] = np.int32(min(step, last) if step > 0 else np.float32(0))
    for row in range(len(values)):
        levels[row] = table[np.uint32(steps[row])]


@helper
def _choose_scales(
    aims: np.ndarray,
    costs: np.ndarray,
    best: np.ndarray,
    table: np.ndarray,
    stretches: np.ndarray,
    limits: np.ndarray,
    scratch: int,
) -> None:
    count = len(best)
    levels, scales = floats(scratch, count), floats(scratch + 4 * _ROWS, count)
    extremes, least = floats(scratch + 8 * _ROWS, count), floats(scratch + 12 * _ROWS, count)
    overlaps, sizes = floats(scratch + 16 * _ROWS, count), floats(scratch + 20 * _ROWS, count)
    for row in range(count):
        extremes[row], least[row], best[row] = 0, np.inf, 1
    for column in range(BLOCK):
        own = aims[column * _ROWS :]
        for row in range(count):
            extremes[row] = own[row] if abs(own[row]) > abs(extremes[row]) else extremes[row]
    for stretch in stretches:
        for row in range(count):
            scales[row], overlaps[row], sizes[row] = extremes[row] / (stretch * table[0]), 0, 1e-30
        _make_storable(scratch + 4 * _ROWS, count, limits)
        for row in range(count):
            scales[row] = np.float32(1) / scales[row]
        for column in range(BLOCK):
            own, cost = aims[column * _ROWS :][:count], costs[column]
            _nearest(own, scales, table, scratch)
            for row in range(count):
                overlaps[row] += cost * levels[row] * own[row]
                sizes[row] += cost * levels[row] * levels[row]
        for row in range(count):
            scales[row] = overlaps[row] / sizes[row]
        _make_storable(scratch + 4 * _ROWS, count, limits)
        for row in range(count):
            cost = scales[row] * (scales[row] * sizes[row] - np.float32(2) * overlaps[row])
            if cost < least[row]:
                best[row], least[row] = scales[row], cost


@native(*[int] * 9)
def _round_rows(
    rows: int,
    block: int,
    table: int,
    steps: int,
    stretches: int,
    tries: int,
    limits: int,
    _: int,
    scratch: int,
) -> None:
    wanted, given, pulls, costs, stored, chosen, errors = words(block, 7)
    aims, pull = floats(scratch + 32 * _ROWS, BLOCK * _ROWS), floats(pulls, BLOCK * BLOCK)
    grid = floats(table, steps)
    for first in range(0, rows, _ROWS):
        count = min(_ROWS, rows - first)
        for column in range(BLOCK):
            aim = aims[column * _ROWS :]
            for row, value in enumerate(floats(given + 4 * (column * rows + first), count)):
                aim[row] = value
        scales, tried = floats(chosen + 4 * first, count), floats(stretches, tries)
        _choose_scales(aims, floats(costs, BLOCK), scales, grid, tried, floats(limits, 3), scratch)
        levels, inverses = floats(scratch, count), floats(scratch + 4 * _ROWS, count)
        for row in range(count):
            inverses[row] = np.float32(1) / scales[row]
        for column in range(BLOCK):
            place = column * rows + first
            _nearest(aims[column * _ROWS :][:count], inverses, grid, scratch)
            weights, missed = floats(wanted + 4 * place, count), floats(errors + 4 * place, count)
            found = octets(stored + place, count)
            for row in range(count):
                found[row] = np.int32(levels[row])
                missed[row] = weights[row] - levels[row] * scales[row]
            for later in range(column + 1, BLOCK):
                aim, factor = aims[later * _ROWS :], pull[column * BLOCK + later]
                for row in range(count):
                    aim[row] += factor * missed[row]
