"""The attention block, in native code. A head's keys and values are two f16 matrices."""

import numpy as np

from ...jit.native import call, floats, helper, native, words
from ...model.formats import BLOCK, GROUP
from .elementwise import (
    NO_SINK,
    add,
    clear,
    copy,
    multiply,
    rotate,
    scale,
    sigmoid,
    soft_cap,
    softmax,
)
from .linear import apply_norm, at, divide_up, normalize_chunk, pack, project
from .pool import run_tasks
from .records import ATTENTION, WORKSPACE, Pointer

QUERY_TILE = 48  # queries that pass over a head's keys together


@helper
def _position(work: Pointer, token: int) -> int:
    return words(work.positions, work.tokens)[token]


@helper
def _stored_head(work: Pointer, block: Pointer, token: int, head: int) -> int:
    """In the state of the token's own sequence. Heads of values follow those of keys."""
    return words(work.states, work.tokens)[token] + head * block.head_stride


@helper
def _tile_size(work: Pointer) -> int:
    return 1 if work.decoding else QUERY_TILE


@helper
def _copy_head(work: Pointer, block: Pointer, token: int, head: int, target: int) -> np.ndarray:
    """One head of `qkv`, rotated if it is a query or a key, and padded to whole blocks."""
    size = block.head_size
    values = floats(target, size)
    copy(floats(at(work.qkv, token) + 4 * head * size, size), values)
    clear(floats(target + 4 * size, -size % BLOCK))
    if block.rotary and head < block.heads + block.kv_heads:
        table = floats(block.rotary + 4 * block.rotated * _position(work, token), block.rotated)
        rotate(values[: block.rotated], table)
    return values


@helper
def _normalize_heads(work: Pointer, norm: Pointer, first: int, count: int) -> None:
    """So many of the columns of `qkv`."""
    for token in range(work.tokens if norm.gain else 0):
        for column in range(first, first + count, norm.size):
            values = floats(at(work.qkv, token) + 4 * column, norm.size)
            apply_norm(norm, values, values)


@helper
def _seen(work: Pointer, block: Pointer, token: int) -> tuple[int, int]:
    """The first position that a token sees, and the one after its last."""
    if not block.causal:
        return 0, words(work.source_lengths, work.tokens)[token]
    stop = _position(work, token) + 1
    return max(0, stop - block.window) if block.window else 0, stop


@helper
def _store(work: Pointer, block: Pointer) -> None:
    for token in range(work.tokens):
        row = _position(work, token) % block.capacity
        for head in range(2 * block.kv_heads):
            _copy_head(work, block, token, block.heads + head, work.queries.address)
            target = _stored_head(work, block, token, head) + row * block.stride
            call(work.functions.store_halves, (work.queries.address, block.blocks, target))


@helper
def _add_position_bias(block: Pointer, head: int, query: int, row: np.ndarray) -> None:
    reach = block.max_distance
    biases = floats(block.position_bias + 4 * head * (2 * reach + 1), 2 * reach + 1)
    for key in range(len(row)):
        row[key] += biases[min(max(key - query, -reach), reach) + reach]


@native(int, int, WORKSPACE, ATTENTION)
def attend_head(task: int, thread: int, work: Pointer, block: Pointer) -> None:
    """One head for one tile of tokens, into its columns of `inputs`."""
    tile, size = _tile_size(work), block.head_size
    tiles = divide_up(work.tokens, tile)
    head, first = task // tiles, task % tiles * tile
    tokens, own = min(tile, work.tokens - first), thread * QUERY_TILE
    skipped = _seen(work, block, first)[0]  # positions that are not even read
    length = _seen(work, block, first + tokens - 1)[1] - skipped
    kv_head = head // (block.heads // block.kv_heads)
    rows = (block.stride, block.blocks, block.ring + 4 * (skipped % block.capacity), length)
    keys = (_stored_head(work, block, first, kv_head),) + rows
    values = (_stored_head(work, block, first, block.kv_heads + kv_head),) + rows
    shares = (at(work.shares, own), work.shares.stride)
    mixed = (at(work.mixed, own), work.mixed.stride)

    for token in range(tokens):
        query = _copy_head(work, block, first + token, head, at(work.queries, own + token))
        periods = np.float32(_position(work, first + token) // block.growth_period)
        scale(query, block.scale * (np.float32(1) + block.score_growth * np.log1p(periods)))
    queries = (at(work.queries, own), work.queries.stride, tokens)
    call(work.functions.dot_halves, keys + queries + shares)

    sink = floats(block.sinks, block.heads)[head] if block.sinks else NO_SINK
    for token in range(tokens):
        oldest, stop = _seen(work, block, first + token)
        row = floats(at(work.shares, own + token), length)
        if block.score_cap:
            soft_cap(row, block.score_cap)
        if block.position_bias:
            _add_position_bias(block, head, _position(work, first + token) - skipped, row)
        clear(row[: oldest - skipped])
        softmax(row[oldest - skipped : stop - skipped], sink)
        clear(row[stop - skipped :])

    if work.decoding:
        call(work.functions.add_halves, values + (shares[0], mixed[0]))
    else:
        for group in range(divide_up(size, GROUP)):
            targets = (tokens,) + mixed + (at(work.scratch, thread),)
            call(work.functions.combine_halves, values + (group,) + shares + targets)
    for token in range(tokens):
        target = floats(at(work.inputs, first + token) + 4 * head * size, size)
        copy(floats(at(work.mixed, own + token), size), target)
        if block.gated:
            column = (block.heads + head) * size + 2 * block.key_rows
            gates = floats(at(work.qkv, first + token) + 4 * column, size)
            sigmoid(gates)
            multiply(target, gates)


@native(WORKSPACE, ATTENTION, int, int)
def run_attention(work: Pointer, block: Pointer, store: int, attend: int) -> None:
    query_rows = block.heads * block.head_size
    start = 0 if attend else query_rows
    stop = block.qkv.rows if store or block.gated else query_rows
    normalize_chunk(work, block.norm, work.width)
    project(work, block.qkv, start, stop, work.inputs, work.tokens, work.qkv)
    if store:
        _normalize_heads(work, block.key_norm, query_rows, block.key_rows)
        _normalize_heads(work, block.value_norm, query_rows + block.key_rows, block.key_rows)
        _store(work, block)
    if not attend:
        return
    _normalize_heads(work, block.query_norm, np.int64(0), query_rows)
    tasks = block.heads * divide_up(work.tokens, _tile_size(work))
    run_tasks(work.pool, work.functions.attend_head, tasks, (work, block))
    for token in range(work.tokens):
        pack(work, at(work.inputs, token), query_rows)
    results = work.held if block.deferred else work.outputs
    project(work, block.output, np.int64(0), work.width, work.inputs, work.tokens, results)
    if not block.deferred:
        _add_to_hidden(work, results)


@native(WORKSPACE, ATTENTION)
def finish_attention(work: Pointer, block: Pointer) -> None:
    _add_to_hidden(work, work.held)


@helper
def _add_to_hidden(work: Pointer, results: Pointer) -> None:
    for token in range(work.tokens):
        add(floats(at(work.hidden, token), work.width), floats(at(results, token), work.width))
