"""Weight formats: how a row of floats is laid out in bytes. See docs/formats.md.

The quantised formats hold GGUF's Q8_0 and Q4_0 blocks, regrouped so that each 32-bit SIMD lane
stays within one block. One vector multiply then applies eight scales. `q3` is Q4_0 with even
nibbles and a one-byte scale, so that the same kernels run it once it is unpacked. `mxfp4` is
GGUF's MXFP4, regrouped likewise: a nibble picks a level, and a scale is a power of two. In `nl4`,
`nl3` and `nl2` so many bits pick one of levels that lie closer together where weights are common.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Literal

import numpy as np

from ..system.errors import HotcoldError

Format = Literal["f16", "q8_0", "q4_0", "q3", "mxfp4", "nl4", "nl3", "nl2"]

BLOCK = 32  # weights that share a scale; rows are padded with zeros to whole blocks
GROUP_BLOCKS = 8  # the last group of a row may have fewer
GROUP = BLOCK * GROUP_BLOCKS
BLOCK_BYTES: dict[Format, int] = {
    "f16": 64,
    "q8_0": 34,
    "q4_0": 18,
    "q3": 13,
    "mxfp4": 17,
    "nl4": 17,
    "nl3": 13,
    "nl2": 9,
}
LEVELS: dict[Format, tuple[int, int]] = {"q8_0": (-127, 127), "q4_0": (-8, 7), "q3": (-4, 3)}
# Lopsided, so that a scale's sign gives each block two grids to choose from. Zero must be one, or a
# huge weight would drag its block's others away from it. The lowest is a power of two, and small
# enough for products to be added in 16 bits.
UNEVEN_LEVELS: dict[Format, tuple[int, ...]] = {
    "nl4": (-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29),
    "nl3": (-16, -10, -6, -3, 0, 3, 7, 12),
    "nl2": (-16, -7, 0, 9),
}
# Levels by nibble. Bits of a nibble that a format uses for other weights make no difference.
TABLES: dict[Format, tuple[int, ...]] = {
    # Twice the four-bit floats, so that they are integers. The scale is halved to match.
    "mxfp4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    "nl4": UNEVEN_LEVELS["nl4"],
    "nl3": tuple(UNEVEN_LEVELS["nl3"][nibble // 2] for nibble in range(16)),
    "nl2": UNEVEN_LEVELS["nl2"] * 4,
}
# Of the scales that are a sign, four bits of exponent and three of mantissa
SMALLEST_SCALES: dict[Format, float] = {
    "q3": 2.0**-12,
    **{format: 2.0**-10 / -levels[0] for format, levels in UNEVEN_LEVELS.items()},
}
_SCALE_RANGE = 2**15 * 15 / 8
# Rounding to nearest tries a block's largest weight at these multiples of the lowest level.
_STRETCHES: dict[Format, tuple[float, ...]] = {
    "nl4": (0.96, 1.05, -0.88, -0.96),
    "nl3": (1, 1.12, -0.8, -0.9),
    "nl2": (1.05, 1.3, -0.7, -0.9),
}

LOW_BITS, _LOW_PAIRS = 0x11111111, np.uint32(0x33333333)  # of each nibble
_SPREAD = np.array([1, 2, 3], np.uint32)  # which bit of the fourth word each other word carries
_LARGEST_HALF = 65504.0
LARGEST: dict[str, float] = {
    "f16": _LARGEST_HALF,
    "q8_0": 127 * _LARGEST_HALF,
    "q4_0": 8 * _LARGEST_HALF,
    "mxfp4": 12 * _LARGEST_HALF,
    **dict.fromkeys(SMALLEST_SCALES, 2.0**-10 * _SCALE_RANGE),
}
_MXFP4_SCALES = 2.0**-126, 2.0**126

_WEIGHTS_AT_ONCE = 2**18  # keeps the temporaries in the cache


def blocks_in(width: int) -> int:
    return -(-width // BLOCK)


def row_bytes(width: int, format: Format) -> int:
    return blocks_in(width) * BLOCK_BYTES[format]


def scale_bytes(format: Format) -> int:
    """Of a block. Its payload is whole words."""
    return BLOCK_BYTES[format] % 4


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
    if format in TABLES:
        nibbles = _nibbles_by_level(format).take(levels.astype(np.int8).view(np.uint8))
    else:
        nibbles = (levels * (2 if format == "q3" else 1) + 8).astype(np.uint8)
    words = np.ascontiguousarray(nibbles[..., :16] | nibbles[..., 16:] << 4).view(np.uint32)
    if format == "q4_0":
        return _interleave(scales.astype(np.float16), words)
    if format == "mxfp4":
        exponents = (2 * scales).astype(np.float32).view(np.uint32) >> 23
        return _interleave(exponents.astype(np.uint8), words)
    bits = scales.astype(np.float32).view(np.uint32)
    small = bits >> 24 & 0x80 | (bits & 0x7FFFFFFF) - scale_bias(format) >> 20
    if format in ("q3", "nl3"):
        words = words[..., :3] | words[..., 3:] >> _SPREAD & np.uint32(LOW_BITS)
    elif format == "nl2":
        words = words[..., :2] | words[..., 2:] << np.uint32(2)
    return _interleave(small.astype(np.uint8), words)


@cache
def _nibbles_by_level(format: Format) -> np.ndarray:
    """The lowest that gives each, by its byte."""
    levels = np.arange(256, dtype=np.uint8).view(np.int8).astype(int)
    return np.abs(levels[:, None] - TABLES[format]).argmin(1).astype(np.uint8)


def scale_bias(format: Format) -> int:
    """Added to a one-byte scale's seven bits, shifted up by 20, it gives a float's."""
    return int(np.float32(SMALLEST_SCALES[format]).view(np.uint32))


def nearest_scales(scales: np.ndarray, format: Format) -> np.ndarray:
    """The closest ones that the format can store."""
    if format == "mxfp4":
        bits = np.abs(scales).clip(*_MXFP4_SCALES).astype(np.float32).view(np.uint32)
        return (bits + (1 << 22) & 0xFF800000).view(np.float32)
    if format not in SMALLEST_SCALES:
        return scales.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16).astype(np.float32)
    smallest = SMALLEST_SCALES[format]
    bits = np.abs(scales).clip(smallest, smallest * _SCALE_RANGE).astype(np.float32).view(np.uint32)
    return np.copysign((bits + (1 << 19) & 0xFFF00000).view(np.float32), scales)


def decode(encoded: np.ndarray, format: Format, width: int) -> np.ndarray:
    """Bytes [rows, row_bytes] to floats [rows, width]."""
    if format == "f16":
        return encoded.view(np.float16)[:, :width].astype(np.float32)
    if format in UNEVEN_LEVELS:
        levels, scales = _uneven_blocks(encoded, format)
    elif format == "mxfp4":
        blocks = plain_blocks(encoded, format)
        scales = (blocks[..., :1].astype(np.uint32) << 23).view(np.float32) / 2
        levels = _looked_up(blocks[..., 1:], format)
    else:
        blocks = plain_blocks(encoded, format)
        scales, payload = blocks[..., :2].view(np.float16).astype(np.float32), blocks[..., 2:]
        levels = payload.view(np.int8) if format == "q8_0" else _nibbles(payload).view(np.int8) - 8
    return (levels * scales).reshape(len(encoded), levels.shape[1] * BLOCK)[:, :width]


def _uneven_blocks(encoded: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    small, words = _separate(encoded, format)
    return _looked_up(_four_words(words).view(np.uint8), format), _small_scales(small, format)


def _small_scales(small: np.ndarray, format: Format) -> np.ndarray:
    bits = small.astype(np.uint32)
    return (bits >> 7 << 31 | ((bits & 0x7F) << 20) + scale_bias(format)).view(np.float32)


def _four_words(words: np.ndarray) -> np.ndarray:
    """A nibble for each weight, from a payload that may have fewer bits."""
    if words.shape[-1] == 2:
        return np.concatenate([words & _LOW_PAIRS, words >> 2 & _LOW_PAIRS], -1)
    if words.shape[-1] == 3:
        fourth = np.bitwise_or.reduce((words & LOW_BITS) << _SPREAD, -1, keepdims=True)
        return np.concatenate([words & ~np.uint32(LOW_BITS), fourth], -1)
    return words


def _looked_up(payload: np.ndarray, format: Format) -> np.ndarray:
    return np.array(TABLES[format], np.int8).take(_nibbles(payload))


def _nibbles(payload: np.ndarray) -> np.ndarray:
    return np.concatenate([payload & 15, payload >> 4], -1)


def widened(format: Format) -> Format:
    """The GGUF format that holds the same values exactly."""
    return "q4_0" if format == "q3" else "q8_0" if format in UNEVEN_LEVELS else format


def plain_blocks(encoded: np.ndarray, format: Format) -> np.ndarray:
    """Quantised rows as GGUF blocks of the widened format: [rows, blocks, bytes]."""
    if format in ("q8_0", "q4_0"):  # in one gather, since every token's embedding comes this way
        pairs = encoded.view(np.uint16).take(_plain_order(encoded.shape[1], format), 1)
        return pairs.view(np.uint8)
    if format in UNEVEN_LEVELS:
        levels, scales = _uneven_blocks(encoded, format)
        return np.concatenate([scales.astype(np.float16).view(np.uint8), levels.view(np.uint8)], -1)
    scales, words = _separate(encoded, format)
    if format == "q3":
        scales = (_small_scales(scales, format) / 2).astype(np.float16).view(np.uint8)
    return np.concatenate([scales, _four_words(words).view(np.uint8)], -1)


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
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    if format in UNEVEN_LEVELS:
        return _nearest_uneven(blocks, extremes, format)
    lowest, highest = LEVELS[format]
    scales = nearest_scales((-np.abs(extremes) if format == "q8_0" else extremes) / lowest, format)
    levels = np.rint(blocks / np.where(scales == 0, np.inf, scales))
    return levels.clip(lowest, highest), scales[..., 0]


@cache
def levels_by_half_step(format: Format) -> np.ndarray:
    """Entry i is the uneven level that is nearest to the lowest plus i / 2, and up to half more."""
    levels = np.array(UNEVEN_LEVELS[format], np.float32)
    middles = np.arange(levels[0], levels[-1] + 0.5, 0.5) + 0.25
    return levels[np.abs(middles[:, None] - levels).argmin(1)]


def _nearest_uneven(
    blocks: np.ndarray, extremes: np.ndarray, format: Format
) -> tuple[np.ndarray, np.ndarray]:
    nearest, lowest = levels_by_half_step(format), UNEVEN_LEVELS[format][0]

    def levels_at(scales: np.ndarray) -> np.ndarray:
        return nearest.take((blocks * (2 / scales) - 2 * lowest).astype(np.intp), mode="clip")

    tried = np.stack([nearest_scales(extremes / (s * lowest), format) for s in _STRETCHES[format]])
    misses = (levels_at(scales) * scales - blocks for scales in tried)
    best = np.argmin([np.einsum("rbw,rbw->rb", miss, miss) for miss in misses], 0)
    scales = np.take_along_axis(tried, best[None, ..., None], 0)[0]
    return levels_at(scales), scales[..., 0]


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
