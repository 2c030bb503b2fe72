"""The attention block, in native code. A head's keys and its values are a matrix each."""

import numpy as np

from ...jit.native import call, floats, helper, integers, native, words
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
from .linear import apply_norm, at, divide_up, normalize_chunk, prepare_inputs, project
from .pool import run_tasks
from .query_tiles import (
    CORRECTION,
    LARGEST,
    NO_SCORE,
    OLDEST,
    QUERY_TILE,
    ROW_BYTES,
    SOFTMAX_ROWS,
    STOP,
    TOTAL,
)
from .records import ATTENTION, WORKSPACE, Pointer

# Keys that a tile of queries takes together, from multiples of this however a prompt is cut.
KEY_TILE = 64


def tile_floats(width: int) -> int:
    """The scratch of `attend_tile`, for a padded head."""
    return (SOFTMAX_ROWS + 2 * width + KEY_TILE) * QUERY_TILE + KEY_TILE * width


@helper
def _position(work: Pointer, token: int) -> int:
    return words(work.positions, work.tokens)[token]


@helper
def _stored_head(work: Pointer, block: Pointer, token: int, head: int) -> int:
    """In the state of the token's own sequence. Heads of values follow those of keys."""
    return words(work.states, work.tokens)[token] + head * block.head_stride


@helper
def _seen(work: Pointer, block: Pointer, token: int) -> tuple[int, int]:
    """The first position that a token sees, and the one after its last."""
    if not block.causal:
        return 0, words(work.source_lengths, work.tokens)[token]
    stop = _position(work, token) + 1
    return max(0, stop - block.window) if block.window else 0, stop


@helper
def _copy_head(work: Pointer, block: Pointer, token: int, head: int, target: int) -> np.ndarray:
    """One head of `qkv`, with its position if it is a query or a key, and padded."""
    size, values = block.head_size, floats(target, block.width)
    copy(floats(at(work.qkv, token) + 4 * head * size, size), values)
    clear(values[size:])
    if block.rotary and head < block.heads + block.kv_heads:
        table = floats(block.rotary + 4 * block.rotated * _position(work, token), block.rotated)
        rotate(values[: block.rotated], table)
    return values


@helper
def _query(work: Pointer, block: Pointer, token: int, head: int, target: int) -> np.ndarray:
    query, factor = _copy_head(work, block, token, head, target), block.scale
    if block.score_growth:
        periods = np.float32(_position(work, token) // block.growth_period)
        factor *= np.float32(1) + block.score_growth * np.log1p(periods)
    scale(query, factor)
    if block.hadamard:
        call(block.hadamard, (target,))
    return query


@helper
def _finish_head(work: Pointer, block: Pointer, token: int, head: int, result: int) -> None:
    """Into its columns of `inputs`."""
    size = block.head_size
    if block.hadamard:
        call(block.hadamard, (result,))
    target = floats(at(work.inputs, token) + 4 * head * size, size)
    copy(floats(result, size), target)
    if block.gated:
        column = (block.heads + head) * size + 2 * block.key_rows
        gates = floats(at(work.qkv, token) + 4 * column, size)
        sigmoid(gates)
        multiply(target, gates)


@helper
def _normalize_heads(work: Pointer, norm: Pointer, token: int, first: int, count: int) -> None:
    """So many of the columns of `qkv`."""
    if norm.gain:
        for column in range(first, first + count, norm.size):
            values = floats(at(work.qkv, token) + 4 * column, norm.size)
            apply_norm(norm, values, values)


@native(int, int, WORKSPACE, ATTENTION, int, int)
def prepare_heads(
    token: int, thread: int, work: Pointer, block: Pointer, store: int, attend: int
) -> None:
    """Normalise a token's heads, and store its keys and values."""
    query_rows, scratch = block.heads * block.head_size, at(work.head, thread)
    if attend:
        _normalize_heads(work, block.query_norm, token, np.int64(0), query_rows)
    if not store:
        return
    _normalize_heads(work, block.key_norm, token, query_rows, block.key_rows)
    _normalize_heads(work, block.value_norm, token, query_rows + block.key_rows, block.key_rows)
    row = _position(work, token) % block.capacity * block.stride
    for head in range(2 * block.kv_heads):
        _copy_head(work, block, token, block.heads + head, scratch)
        call(block.store, (scratch, _stored_head(work, block, token, head) + row))


@helper
def _position_bias(block: Pointer, head: int, distance: int) -> np.float32:
    reach = block.max_distance
    biases = floats(block.position_bias + 4 * head * (2 * reach + 1), 2 * reach + 1)
    return biases[min(max(distance, -reach), reach) + reach]


@native(int, int, WORKSPACE, ATTENTION)
def attend_token(task: int, thread: int, work: Pointer, block: Pointer) -> None:
    """One head of one decoded token."""
    head, token = task // work.tokens, task % work.tokens
    oldest, stop = _seen(work, block, token)
    kv_head, own = head // (block.heads // block.kv_heads), at(work.head, thread)
    keys = _stored_head(work, block, token, kv_head)
    values = _stored_head(work, block, token, block.kv_heads + kv_head)
    rows, shares = (
        (block.ring + 4 * (oldest % block.capacity), stop - oldest),
        at(work.shares, thread),
    )
    halves = (block.stride, block.blocks) + rows

    _query(work, block, token, head, own)
    if block.hadamard:
        call(block.score, (keys,) + rows + (own, shares))
    else:
        call(block.score, (keys,) + halves + (own, 0, 1, shares, 0))
    scores = floats(shares, stop - oldest)
    if block.score_cap:
        soft_cap(scores, block.score_cap)
    for key in range(len(scores) if block.position_bias else 0):
        scores[key] += _position_bias(block, head, oldest + key - _position(work, token))
    softmax(scores, floats(block.sinks, block.heads)[head] if block.sinks else NO_SINK)
    if block.hadamard:
        call(block.mix, (values,) + rows + (shares, own))
    else:
        call(block.mix, (values,) + halves + (shares, own))
    _finish_head(work, block, token, head, own)


@helper
def _start_tile(
    work: Pointer, block: Pointer, head: int, first: int, tokens: int, own: int, scratch: int
) -> None:
    """The softmax's rows, the queries and the zeroed results. Spare lanes see nothing."""
    rows = floats(scratch, (SOFTMAX_ROWS + 2 * block.width) * QUERY_TILE)
    bounds = integers(scratch, SOFTMAX_ROWS * QUERY_TILE)
    clear(rows)
    for lane in range(tokens):
        oldest, stop = _seen(work, block, first + lane)
        bounds[OLDEST * QUERY_TILE + lane], bounds[STOP * QUERY_TILE + lane] = oldest, stop
        sink = floats(block.sinks, block.heads)[head] if block.sinks else np.float32(NO_SCORE)
        rows[LARGEST * QUERY_TILE + lane] = sink
        rows[TOTAL * QUERY_TILE + lane] = block.sinks != 0
        column = rows[SOFTMAX_ROWS * QUERY_TILE + lane :]
        for index, value in enumerate(_query(work, block, first + lane, head, own)):
            column[index * QUERY_TILE] = value


@native(int, int, WORKSPACE, ATTENTION)
def attend_tile(task: int, thread: int, work: Pointer, block: Pointer) -> None:
    """One head for a tile of a prompt's tokens, with a running softmax."""
    tiles, width, functions = divide_up(work.tokens, QUERY_TILE), block.width, work.functions
    head, first = task // tiles, task % tiles * QUERY_TILE
    tokens, own = min(QUERY_TILE, work.tokens - first), at(work.head, thread)
    running = at(work.scratch, thread)
    queries = running + SOFTMAX_ROWS * ROW_BYTES
    results = queries + width * ROW_BYTES
    shares = results + width * ROW_BYTES
    expanded, kv_head = shares + KEY_TILE * ROW_BYTES, head // (block.heads // block.kv_heads)
    _start_tile(work, block, head, first, tokens, own, running)

    oldest, stop = _seen(work, block, first)[0], _seen(work, block, first + tokens - 1)[1]
    for aligned in range(oldest - oldest % KEY_TILE, stop, KEY_TILE):
        start = max(aligned, oldest)
        keys = min(aligned + KEY_TILE, stop) - start
        rows = (block.ring + 4 * (start % block.capacity), keys, expanded)
        call(block.expand, (_stored_head(work, block, first, kv_head),) + rows)
        call(
            functions.multiply_tile,
            (expanded, 4 * width, 4, keys, width, queries, tokens, shares, 0),
        )
        scores = floats(shares, keys * QUERY_TILE)
        if block.score_cap:
            soft_cap(scores, block.score_cap)
        for key in range(keys if block.position_bias else 0):
            for lane in range(tokens):
                distance = start + key - _position(work, first + lane)
                scores[key * QUERY_TILE + lane] += _position_bias(block, head, distance)
        call(functions.advance_softmax, (shares, keys, start, tokens, running))
        call(block.expand, (_stored_head(work, block, first, block.kv_heads + kv_head),) + rows)
        mixing = (shares, tokens, results, running + CORRECTION * ROW_BYTES)
        call(functions.multiply_tile, (expanded, 4, 4 * width, width, keys) + mixing)

    result, totals = floats(own, width), floats(running + TOTAL * ROW_BYTES, tokens)
    for lane in range(tokens):
        column, share = floats(results + 4 * lane, width * QUERY_TILE), np.float32(1) / totals[lane]
        for index in range(width):
            result[index] = column[index * QUERY_TILE] * share
        _finish_head(work, block, first + lane, head, own)


@native(WORKSPACE, ATTENTION, int, int)
def run_attention(work: Pointer, block: Pointer, store: int, attend: int) -> None:
    query_rows, functions, none = block.heads * block.head_size, work.functions, np.int64(0)
    start = 0 if attend else query_rows
    stop = block.qkv.rows if store or block.gated else query_rows
    normalize_chunk(work, block.norm, work.width)
    project(work, block.qkv, start, stop, work.inputs, work.tokens, work.qkv, none)
    run_tasks(work.pool, functions.prepare_heads, work.tokens, (work, block, store, attend))
    if not attend:
        return
    each = functions.attend_token if work.decoding else functions.attend_tile
    tasks = block.heads * (work.tokens if work.decoding else divide_up(work.tokens, QUERY_TILE))
    run_tasks(work.pool, each, tasks, (work, block))
    prepare_inputs(work, work.no_norm, work.inputs, query_rows)
    results = work.held if block.deferred else work.hidden
    project(
        work, block.output, none, work.width, work.inputs, work.tokens, results, 1 - block.deferred
    )


@native(WORKSPACE, ATTENTION)
def finish_attention(work: Pointer, block: Pointer) -> None:
    for token in range(work.tokens):
        add(floats(at(work.hidden, token), work.width), floats(at(work.held, token), work.width))
