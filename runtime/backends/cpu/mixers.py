"""Convolutions and recurrent heads, in native code.

A state is the convolution's last inputs, and then each head's tiles. A task takes its own part of
it through all of a batch's tokens. So a chunk of a prompt finds a tile in the nearest cache for
every token but the first, and gives exactly the state that single steps would.
"""

import numpy as np

from ...jit.native import floats, helper, native, words
from ...model.mixers import TILE
from .elementwise import (
    SILU,
    activate,
    add_products,
    clear,
    copy,
    dot,
    multiply,
    standardize,
)
from .linear import at, divide_up
from .pool import run_tasks
from .records import MIXER, WORKSPACE, Pointer
from .recurrence import read_tile, update_tile

_CHANNELS = 512  # in one task
_f32 = np.float32


@helper
def _state(work: Pointer, token: int, first: int, count: int) -> int:
    """The address of some floats in its state, which a sequence's first token empties."""
    address = words(work.states, work.tokens)[token] + 4 * first
    if words(work.positions, work.tokens)[token] == 0:
        clear(floats(address, count))
    return address


@native(int, int, WORKSPACE, MIXER)
def convolve_channels(task: int, thread: int, work: Pointer, block: Pointer) -> None:
    first, channels, past = task * _CHANNELS, block.channels, block.taps - 1
    count = min(_CHANNELS, channels - first)
    total = floats(at(work.scratch, thread), count)
    for token in range(work.tokens):
        row = at(work.first, token) + 4 * first
        inputs = floats(row, count)
        if not block.heads:
            multiply(inputs, floats(row + 8 * channels, count))
        if block.convolution_bias:
            copy(floats(block.convolution_bias + 4 * first, count), total)
        else:
            clear(total)
        older = 0
        for tap in range(block.taps):
            seen = _state(work, token, tap * channels + first, count) if tap < past else row
            weights = floats(block.convolution + 4 * (tap * channels + first), count)
            add_products(total, floats(seen, count), weights)
            if older:
                copy(floats(seen, count), floats(older, count))
            older = seen
        if block.heads:
            activate(SILU, _f32(0), total)
            copy(total, inputs)
        else:
            multiply(total, floats(row + 4 * channels, count))
            copy(total, floats(at(work.second, token) + 4 * first, count))


@helper
def _query(work: Pointer, block: Pointer, token: int, head: int) -> int:
    return at(work.first, token) + 4 * (head // (block.heads // block.groups)) * block.key_size


@helper
def _factors(work: Pointer, block: Pointer, token: int, head: int, found: np.ndarray) -> None:
    """A head's decay, and what multiplies its value, what its key reads, and its result."""
    inner, size = block.heads * block.value_size, block.key_size
    steps = floats(at(work.first, token) + 4 * (block.channels + inner), 2 * block.heads)
    step = steps[head] + floats(block.step_bias, block.heads)[head]
    step = max(step, _f32(0)) + np.log1p(np.exp(-abs(step)))
    # The floor keeps the state out of the subnormal range, where processors crawl.
    found[0] = np.exp(max(-floats(block.rates, block.heads)[head] * step, _f32(-40)))
    if block.skips:
        found[1], found[2], found[3] = step, 0, 1
        return
    address = _query(work, block, token, head)
    query, key = floats(address, size), floats(address + 4 * block.groups * size, size)
    to_unit = _f32(1) / np.sqrt(dot(key, key) + _f32(1e-6))
    found[1] = to_unit / (_f32(1) + np.exp(-steps[block.heads + head]))
    found[2] = found[0] * found[1] * to_unit
    found[3] = _f32(1) / np.sqrt(_f32(size) * (dot(query, query) + _f32(1e-6)))


@native(int, int, WORKSPACE, MIXER)
def scan_head(head: int, thread: int, work: Pointer, block: Pointer) -> None:
    size, tiles = block.key_size, divide_up(block.value_size, TILE)
    scratch, keys = at(work.scratch, thread), 4 * block.groups * size
    row, factors = floats(scratch, TILE), floats(scratch + 4 * TILE, 4 * work.tokens)
    for token in range(work.tokens):
        _factors(work, block, token, head, factors[4 * token :])
    skip = floats(block.skips, block.heads)[head] if block.skips else _f32(0)
    for tile in range(tiles):
        own = (block.taps - 1) * block.channels + (head * tiles + tile) * size * TILE
        column = 4 * (head * block.value_size + tile * TILE)
        count = min(TILE, block.value_size - tile * TILE)
        for token in range(work.tokens):
            state, query = _state(work, token, own, size * TILE), _query(work, block, token, head)
            decay, of_value, of_read, of_result = factors[4 * token : 4 * token + 4]
            values = floats(at(work.first, token) + 2 * keys + column, count)
            if block.skips:
                clear(row)
            else:
                read_tile(state, size, query + keys, scratch)
            for i in range(count):
                row[i] = of_value * values[i] - of_read * row[i]
            update_tile(state, size, query + keys, query, scratch, decay)
            results = floats(at(work.second, token) + column, count)
            for i in range(count):
                results[i] = of_result * row[i] + skip * values[i]


@native(int, int, WORKSPACE, MIXER)
def gate_token(token: int, thread: int, work: Pointer, block: Pointer) -> None:
    inner = block.heads * block.value_size
    results = floats(at(work.second, token), inner)
    gates = floats(at(work.first, token) + 4 * block.channels, inner)
    activate(SILU, _f32(0), gates)
    if block.skips:
        multiply(results, gates)
    for first in range(0, inner, block.norm_size):
        group = results[first : first + block.norm_size]
        standardize(group, group, np.int64(0), block.epsilon)
    multiply(results, floats(block.inner_gain, inner))
    if not block.skips:
        multiply(results, gates)


@native(WORKSPACE, MIXER)
def run_mixer(work: Pointer, block: Pointer) -> None:
    arguments = (work, block)
    run_tasks(work.pool, block.convolve_channels, divide_up(block.channels, _CHANNELS), arguments)
    if block.heads:
        run_tasks(work.pool, block.scan_head, block.heads, arguments)
        run_tasks(work.pool, block.gate_token, work.tokens, arguments)
