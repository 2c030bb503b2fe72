"""Storing weights that were quantised before as they are, since rounding twice loses more.

Sources give only floats, so each block's levels and scale are found again from those.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...runtime.model.formats import (
    BLOCK,
    Format,
    check_range,
    from_levels,
    nearest_levels,
    nearest_scales,
    row_bytes,
)

_LOWEST = {"q4_0": -8, "q8_0": -128}  # and the highest level is one less in size
_CELLS = 2**16  # fractions whose denominators are at most 128 lie four of these apart
_NOISE = 1e-6  # of float32, relative to a block's largest weight
_PROBED_BLOCKS, _BLOCKS_AT_ONCE = 256, 2**13
_ENOUGH = 0.25  # a smaller share on levels may be chance, as in FP8


@dataclass(frozen=True)
class Kept:
    encoded: np.ndarray  # blocks that are not on levels are rounded to nearest
    on_levels: np.ndarray  # for each row, whether all of its blocks are
    unchanged: int  # how many weights come back as the very same number


def keep(matrix: np.ndarray, format: Format) -> Kept | None:
    """None if it was not quantised in a way that `format` can hold."""
    if share_on_levels(matrix, format) < _ENOUGH:
        return None
    rows, width = matrix.shape
    encoded = np.empty((rows, row_bytes(width, format)), np.uint8)
    on_levels, unchanged = np.empty(rows, bool), 0
    for run, blocks in _in_runs(matrix):
        check_range(float(np.abs(blocks).max()), format)
        levels, scales, found = _fit(blocks, format)
        encoded[run], on_levels[run] = from_levels(levels, scales, format), found.all(1)
        same = levels * scales[..., None] == blocks
        unchanged += int(np.count_nonzero(same.reshape(len(same), -1)[:, :width]))
    return Kept(encoded, on_levels, unchanged)


def share_on_levels(matrix: np.ndarray, format: Format) -> float:
    """From a sample. Zeros are on any levels, so they do not count."""
    blocks = sample_blocks(matrix)
    if format not in (*_LOWEST, "mxfp4") or not len(blocks) or not np.isfinite(blocks).all():
        return 0.0
    levels, scales, found = _fit(blocks[None], format)
    if format == "mxfp4":  # even in blocks that ran the other way, most weights stay as they are
        return float((levels * scales[..., None] == blocks)[0, blocks != 0].mean())
    return float(found.mean())


def sample_blocks(matrix: np.ndarray) -> np.ndarray:
    """Whole ones from all over it, less those that are all zero. [blocks, BLOCK]"""
    if not (whole := matrix.shape[1] // BLOCK):
        return np.empty((0, BLOCK), np.float32)
    rows = np.linspace(0, len(matrix) - 1, _PROBED_BLOCKS).astype(int)
    columns = np.arange(_PROBED_BLOCKS)[:, None] % whole * BLOCK + np.arange(BLOCK)
    blocks = matrix[rows[:, None], columns]
    return blocks[blocks.any(1)]


def largest_levels(blocks: np.ndarray) -> np.ndarray:
    """For each: how many of the coarsest steps that all its weights are multiples of make up its
    largest. 0 if more than 128."""
    sizes = np.abs(blocks)
    peaks = sizes.max(-1, keepdims=True)
    ratios = np.divide(sizes, peaks, out=sizes, where=peaks > 0)
    denominators = _denominators().take((ratios * _CELLS + 0.5).astype(np.int32))
    counts = denominators.max(-1)
    unsure = (counts[..., None] % np.maximum(denominators, 1)).any(-1)  # which is seldom
    common = np.lcm.reduce(denominators[unsure].astype(np.int64), -1)
    counts[unsure] = np.where((common > 0) & (common <= 128), common, 0)
    multiples = ratios * counts[..., None]
    return counts * (np.abs(multiples - np.rint(multiples)).max(-1) <= _NOISE * counts)


@cache
def _denominators() -> np.ndarray:
    """Of the fraction in lowest terms that lies in or beside each cell from 0 to 1, or 0."""
    table = np.zeros(_CELLS + 1, np.uint8)
    for denominator in range(128, 0, -1):
        cells = np.rint(np.linspace(0, _CELLS, denominator + 1)).astype(int)
        table[(cells[:, None] + [-1, 0, 1]).clip(0, _CELLS)] = denominator
    return table


def _in_runs(matrix: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    step = max(1, _BLOCKS_AT_ONCE * BLOCK // matrix.shape[1])
    for first in range(0, len(matrix), step):
        rows = np.ascontiguousarray(matrix[first : first + step])
        padded = np.pad(rows, ((0, 0), (0, -matrix.shape[1] % BLOCK)))
        yield slice(first, first + step), padded.reshape(len(rows), -1, BLOCK)


def _fit(blocks: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The levels and scales of [rows, blocks, BLOCK], and which blocks were on levels already."""
    if format == "mxfp4":  # whose nearest are its own
        levels, scales = nearest_levels(blocks, format)
        return levels, scales, (levels * scales[..., None] == blocks).all(-1)
    lowest, low, high = _LOWEST[format], blocks.min(-1), blocks.max(-1)
    counts = largest_levels(blocks).astype(np.int32)
    # The largest weight takes a negative level, since there is one more of those.
    extremes, most = np.where(high > -low, high, low), -lowest - (high == -low)
    found = (counts > 0) & (counts <= most)
    steps = -extremes / np.maximum(counts, 1).astype(np.float32)
    # Levels that share a factor hide a finer step, and only that may be a float16.
    for factor in range(3, -lowest, 2):
        if not (may := found & (counts * factor <= most) & ~_is_stored(steps, format)).any():
            break
        finer = -extremes / np.maximum(counts * factor, 1).astype(np.float32)
        steps = np.where(may & _is_stored(finer, format), finer, steps)
    scales = nearest_scales(steps, format)
    found &= np.abs(scales - steps) <= np.abs(steps) / 2**8  # a tiny float16 has few digits
    levels = np.rint(blocks / np.where(steps == 0, 1, steps)[..., None])
    if not found.all():
        (levels[~found],), (scales[~found],) = nearest_levels(blocks[~found][None], format)
    return levels, scales, found


def _is_stored(scales: np.ndarray, format: Format) -> np.ndarray:
    return nearest_scales(scales, format) == scales
