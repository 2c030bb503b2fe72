"""Weight formats: how a row of floats is laid out in bytes. See docs/formats.md.

The quantised formats hold GGUF's Q8_0 and Q4_0 blocks, regrouped so that each 32-bit SIMD lane
stays within one block. One vector multiply then applies eight scales. `q3` is Q4_0 with even
nibbles and a one-byte scale, so that the same kernels run it once it is unpacked. `mxfp4` is
GGUF's MXFP4, regrouped likewise: a nibble picks a level, and a scale is a power of two.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Literal

import numpy as np

from ..system.errors import HotcoldError

Format = Literal["f16", "q8_0", "q4_0", "q3", "mxfp4"]

BLOCK = 32  # weights that share a scale; rows are padded with zeros to whole blocks
GROUP_BLOCKS = 8  # the last group of a row may have fewer
GROUP = BLOCK * GROUP_BLOCKS
BLOCK_BYTES: dict[Format, int] = {"f16": 64, "q8_0": 34, "q4_0": 18, "q3": 13, "mxfp4": 17}
LEVELS: dict[Format, tuple[int, int]] = {"q8_0": (-127, 127), "q4_0": (-8, 7), "q3": (-4, 3)}
# By nibble: twice the four-bit floats, so that they are integers. The scale is halved to match.
MXFP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

LOW_BITS = 0x11111111  # of each nibble
Q3_SCALE_BIAS = 0x0800  # added to the float16 that a q3 scale's seven bits are the middle of
Q3_SCALES = (2.0**-12, 15.0)
_SPREAD = np.array([1, 2, 3], np.uint32)  # which bit of the fourth word each other word carries
_LARGEST_HALF = 65504.0
LARGEST: dict[str, float] = {
    "f16": _LARGEST_HALF,
    "q8_0": 127 * _LARGEST_HALF,
    "q4_0": 8 * _LARGEST_HALF,
    "q3": 4 * Q3_SCALES[1],
    "mxfp4": 12 * _LARGEST_HALF,
}
_MXFP4_LEVELS = np.array(MXFP4_LEVELS, np.int8)
_MXFP4_NIBBLES = np.abs(np.arange(-12, 13)[:, None] - _MXFP4_LEVELS).argmin(1).astype(np.uint8)
_MXFP4_SCALES = 2.0**-126, 2.0**126

_WEIGHTS_AT_ONCE = 2**18  # keeps the temporaries in the cache


def blocks_in(width: int) -> int:
    return -(-width // BLOCK)


def row_bytes(width: int, format: Format) -> int:
    return blocks_in(width) * BLOCK_BYTES[format]


def gpu_row_bytes(width: int, format: Format) -> int:
    """There, a block has at least four bits a weight, and two bytes of scale."""
    return max(row_bytes(width, format), row_bytes(width, "q4_0"))


def encode(weights: np.ndarray, format: Format) -> np.ndarray:
    """Floats [rows, width] to bytes [rows, row_bytes], each rounded to the nearest level."""
    rows, width = weights.shape
    encoded = np.empty((rows, row_bytes(width, format)), np.uint8)
    step = max(1, _WEIGHTS_AT_ONCE // width)
    for first in range(0, rows, step):
        chunk = np.pad(weights[first : first + step], ((0, 0), (0, -width % BLOCK)))
        check_range(float(np.abs(chunk).max()), format)
        if format == "f16":
            encoded[first : first + step] = chunk.astype(np.float16, order="C").view(np.uint8)
        else:
            encoded[first : first + step] = from_levels(*nearest_levels(chunk, format), format)
    return encoded


def check_range(largest: float, format: Format) -> None:
    if not math.isfinite(largest):
        raise HotcoldError("The model has weights that are not finite. Download it again.")
    if largest > LARGEST[format]:
        roomy = [name for name in ("q4_0", "q8_0") if largest <= LARGEST[name]]
        raise HotcoldError(
            f"The model has a weight of {largest:.3g}, which {format} cannot hold. "
            + (f"Give --weights {roomy[0]}." if roomy else "Check that it is not damaged.")
        )


def from_levels(levels: np.ndarray, scales: np.ndarray, format: Format) -> np.ndarray:
    """Rows whose weights are levels [rows, blocks, BLOCK] times scales [rows, blocks]."""
    if format == "q8_0":
        return _interleave(
            scales.astype(np.float16), levels.astype(np.int8, order="C").view(np.uint32)
        )
    if format == "mxfp4":
        nibbles = _MXFP4_NIBBLES.take((levels + 12).astype(np.uint8))
    else:
        nibbles = (levels * (2 if format == "q3" else 1) + 8).astype(np.uint8)
    words = np.ascontiguousarray(nibbles[..., :16] | nibbles[..., 16:] << 4).view(np.uint32)
    if format == "q4_0":
        return _interleave(scales.astype(np.float16), words)
    if format == "mxfp4":
        exponents = (2 * scales).astype(np.float32).view(np.uint32) >> 23
        return _interleave(exponents.astype(np.uint8), words)
    halves = (scales / 2).astype(np.float16).view(np.uint16)
    small = (halves >> 8 & 0x80 | ((halves & 0x7FFF) - Q3_SCALE_BIAS) >> 7).astype(np.uint8)
    return _interleave(small, words[..., :3] | words[..., 3:] >> _SPREAD & LOW_BITS)


def nearest_scales(scales: np.ndarray, format: Format) -> np.ndarray:
    """The closest ones that the format can store."""
    if format == "mxfp4":
        bits = np.abs(scales).clip(*_MXFP4_SCALES).astype(np.float32).view(np.uint32)
        return (bits + (1 << 22) & 0xFF800000).view(np.float32)
    if format != "q3":
        return scales.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16).astype(np.float32)
    bits = np.abs(scales).clip(*Q3_SCALES).astype(np.float32).view(np.uint32)
    return np.copysign((bits + (1 << 19) & 0xFFF00000).view(np.float32), scales)


def decode(encoded: np.ndarray, format: Format, width: int) -> np.ndarray:
    """Bytes [rows, row_bytes] to floats [rows, width]."""
    if format == "f16":
        return encoded.view(np.float16)[:, :width].astype(np.float32)
    blocks = plain_blocks(encoded, format)
    if format == "mxfp4":
        scales = (blocks[..., :1].astype(np.uint32) << 23).view(np.float32) / 2
        levels = _MXFP4_LEVELS.take(_nibbles(blocks[..., 1:]))
    else:
        scales, payload = blocks[..., :2].view(np.float16).astype(np.float32), blocks[..., 2:]
        levels = payload.view(np.int8) if format == "q8_0" else _nibbles(payload).view(np.int8) - 8
    return (levels * scales).reshape(len(encoded), blocks.shape[1] * BLOCK)[:, :width]


def _nibbles(payload: np.ndarray) -> np.ndarray:
    return np.concatenate([payload & 15, payload >> 4], -1)


def widened(format: Format) -> Format:
    """The GGUF format that holds the same values exactly."""
    return "q4_0" if format == "q3" else format


def plain_blocks(encoded: np.ndarray, format: Format) -> np.ndarray:
    """Quantised rows as GGUF blocks of the widened format: [rows, blocks, bytes]."""
    if format in ("q8_0", "q4_0"):  # in one gather, since every token's embedding comes this way
        pairs = encoded.view(np.uint16).take(_plain_order(encoded.shape[1], format), 1)
        return pairs.view(np.uint8)
    scales, words = _separate(encoded, format)
    if format == "mxfp4":
        return np.concatenate([scales, words.view(np.uint8)], -1)
    small = scales.astype(np.uint16)
    scales = (small << 8 & 0x8000 | ((small & 0x7F) << 7) + Q3_SCALE_BIAS).view(np.uint8)
    fourth = np.bitwise_or.reduce((words & LOW_BITS) << _SPREAD, -1, keepdims=True)
    words = np.concatenate([words & ~np.uint32(LOW_BITS), fourth], -1)
    return np.concatenate([scales, words.view(np.uint8)], -1)


@cache
def _plain_order(size: int, format: Format) -> np.ndarray:
    """Where each pair of a plain block's bytes is, in a row of that size. [blocks, pairs]"""
    scales, words = _separate(np.arange(size // 2, dtype=np.uint16).view(np.uint8)[None], format)
    return np.concatenate([scales[0].view(np.uint16), words[0].view(np.uint16)], -1).astype(np.intp)


def from_plain_blocks(blocks: np.ndarray) -> np.ndarray:
    """GGUF's Q8_0 or Q4_0 blocks [rows, blocks, bytes] as rows of the same values."""
    scales = np.ascontiguousarray(blocks[..., :2]).view(np.float16)[..., 0]
    return _interleave(scales, np.ascontiguousarray(blocks[..., 2:]).view(np.uint32))


def nearest_levels(weights: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    blocks = weights.reshape(len(weights), -1, BLOCK)
    if format == "mxfp4":
        return _nearest_mxfp4(blocks)
    lowest, highest = LEVELS[format]
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    scales = nearest_scales((-np.abs(extremes) if format == "q8_0" else extremes) / lowest, format)
    levels = np.rint(blocks / np.where(scales == 0, np.inf, scales))
    return levels.clip(lowest, highest), scales[..., 0]


def _nearest_mxfp4(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A block's largest weight comes to between 6.75 and 13.5, so MXFP4's own stay as they are."""
    scales = nearest_scales(np.abs(blocks).max(-1, keepdims=True) / 9, "mxfp4")
    sizes = np.abs(scaled := blocks / scales)
    steps = 1 + (sizes > 4).view(np.int8) + 2 * (sizes > 8).view(np.int8)
    return np.rint(scaled / steps) * steps, scales[..., 0]


def _interleave(scales: np.ndarray, words: np.ndarray) -> np.ndarray:
    rows, pieces = len(scales), []
    for run, groups, lanes in _runs(scales.shape[1]):
        planes = words[:, run].reshape(rows, groups, lanes, -1).swapaxes(-1, -2)
        fields = (np.ascontiguousarray(f).view(np.uint8) for f in (scales[:, run], planes))
        joined = np.concatenate([field.reshape(rows, groups, -1) for field in fields], -1)
        pieces.append(joined.reshape(rows, -1))
    return np.concatenate(pieces, -1)


def _separate(encoded: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """Each block's scale as bytes, and its payload as words."""
    rows, size = len(encoded), BLOCK_BYTES[format]
    blocks, (count, scale_size) = encoded.shape[1] // size, divmod(size, 4)
    scales = np.empty((rows, blocks, scale_size), np.uint8)
    words = np.empty((rows, blocks, count), np.uint32)
    for run, groups, lanes in _runs(blocks):
        source = encoded[:, run.start * size : run.stop * size].reshape(rows, groups, lanes * size)
        head, payload = np.split(source, [scale_size * lanes], -1)
        scales[:, run] = head.reshape(rows, groups * lanes, scale_size)
        planes = payload.view(np.uint32).reshape(rows, groups, count, lanes)
        words[:, run] = planes.swapaxes(-1, -2).reshape(rows, groups * lanes, count)
    return scales, words


def _runs(blocks: int) -> Iterator[tuple[slice, int, int]]:
    """A row's whole groups, then its short one: (their blocks, groups, blocks in each)."""
    groups, tail = divmod(blocks, GROUP_BLOCKS)
    if groups:
        yield slice(0, blocks - tail), groups, GROUP_BLOCKS
    if tail:
        yield slice(blocks - tail, blocks), 1, tail
