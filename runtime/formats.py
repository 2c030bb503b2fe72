"""Weight formats: how a row of floats is laid out in bytes. See docs/formats.md.

The quantised formats hold GGUF's Q8_0 and Q4_0 blocks, regrouped so that each 32-bit SIMD lane
stays within one block. One vector multiply then applies eight scales.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from .errors import HotcoldError

Format = Literal["f16", "q8_0", "q4_0"]

BLOCK = 32  # weights that share a scale; rows are padded with zeros to whole blocks
GROUP_BLOCKS = 8  # the last group of a row may have fewer
GROUP = BLOCK * GROUP_BLOCKS
BLOCK_BYTES: dict[Format, int] = {"f16": 64, "q8_0": 34, "q4_0": 18}

_WEIGHTS_AT_ONCE = 2**18  # keeps the temporaries in the cache


def blocks_in(width: int) -> int:
    return -(-width // BLOCK)


def row_bytes(width: int, format: Format) -> int:
    return blocks_in(width) * BLOCK_BYTES[format]


def encode(weights: np.ndarray, format: Format) -> np.ndarray:
    """Floats [rows, width] to bytes [rows, row_bytes]."""
    rows, width = weights.shape
    encoded = np.empty((rows, row_bytes(width, format)), np.uint8)
    step = max(1, _WEIGHTS_AT_ONCE // width)
    for first in range(0, rows, step):
        chunk = np.pad(weights[first : first + step], ((0, 0), (0, -width % BLOCK)))
        if not np.abs(chunk).max() <= np.finfo(np.float16).max:
            raise HotcoldError(
                "The model has weights that are NaN or too large for float16. "
                "Check that the checkpoint is not damaged."
            )
        if format == "f16":
            encoded[first : first + step] = chunk.astype(np.float16, order="C").view(np.uint8)
        else:
            encoded[first : first + step] = _interleave(_quantize(chunk, format))
    return encoded


def decode(encoded: np.ndarray, format: Format, width: int) -> np.ndarray:
    """Bytes [rows, row_bytes] to floats [rows, width]."""
    if format == "f16":
        return encoded.view(np.float16)[:, :width].astype(np.float32)
    blocks = plain_blocks(encoded, format)
    scales, payload = blocks[..., :2].view(np.float16).astype(np.float32), blocks[..., 2:]
    if format == "q8_0":
        levels = payload.view(np.int8)
    else:
        levels = np.concatenate([payload & 15, payload >> 4], -1).view(np.int8) - 8
    return (levels * scales).reshape(len(encoded), blocks.shape[1] * BLOCK)[:, :width]


def plain_blocks(encoded: np.ndarray, format: Format) -> np.ndarray:
    """Quantised rows as GGUF blocks: [rows, blocks, scale and payload bytes]."""
    rows, size = len(encoded), BLOCK_BYTES[format]
    blocks = np.empty((rows, encoded.shape[1] // size, size), np.uint8)
    for run, groups, lanes in _runs(blocks.shape[1]):
        source = encoded[:, run.start * size : run.stop * size].reshape(rows, groups, lanes * size)
        target = blocks[:, run].reshape(rows, groups, lanes, size)
        target[..., :2].view(np.uint16)[..., 0] = source[..., : 2 * lanes].view(np.uint16)
        words = source[..., 2 * lanes :].view(np.uint32).reshape(rows, groups, size // 4, lanes)
        target[..., 2:].view(np.uint32)[:] = words.swapaxes(-1, -2)
    return blocks


def _quantize(weights: np.ndarray, format: Format) -> np.ndarray:
    blocks = weights.astype(np.float32).reshape(len(weights), -1, BLOCK)
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    scales = (np.abs(extremes) / 127 if format == "q8_0" else extremes / -8).astype(np.float16)
    levels = np.rint(blocks / np.where(scales == 0, np.inf, scales).astype(np.float32))
    if format == "q8_0":
        payload = levels.clip(-127, 127).astype(np.int8).view(np.uint8)
    else:
        nibbles = (levels.clip(-8, 7) + 8).astype(np.uint8)
        payload = nibbles[..., :16] | nibbles[..., 16:] << 4
    return np.concatenate([scales.view(np.uint8), np.ascontiguousarray(payload)], -1)


def _interleave(blocks: np.ndarray) -> np.ndarray:
    rows, count, size = blocks.shape
    pieces = []
    for run, groups, lanes in _runs(count):
        source = np.ascontiguousarray(blocks[:, run]).reshape(rows, groups, lanes, size)
        words = np.ascontiguousarray(source[..., 2:].view(np.uint32).swapaxes(-1, -2))
        fields = (source[..., :2], words.view(np.uint8))
        joined = np.concatenate([field.reshape(rows, groups, -1) for field in fields], -1)
        pieces.append(joined.reshape(rows, -1))
    return np.concatenate(pieces, -1)


def _runs(blocks: int) -> Iterator[tuple[slice, int, int]]:
    """A row's whole groups, then its short one: (their blocks, groups, blocks in each)."""
    groups, tail = divmod(blocks, GROUP_BLOCKS)
    if groups:
        yield slice(0, blocks - tail), groups, GROUP_BLOCKS
    if tail:
        yield slice(blocks - tail, blocks), 1, tail
