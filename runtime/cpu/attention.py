"""The attention block, in native code. A head's keys and values are two f16 matrices."""

import numpy as np

from ..model.formats import BLOCK, GROUP
from .elementwise import add, clear, copy, rotate, scale, softmax
from .linear import apply_norm, at, divide_up, normalize_chunk, pack, project
from .native import call, floats, helper, native, words
from .pool import run_tasks
from .records import ATTENTION, CACHE, WORKSPACE, Record

QUERY_TILE = 48  # queries that pass over a head's keys together
CAUSAL, NONE = -1, 0  # special values of `visible`


@helper
def _position(work: Record, token: int) -> int:
    return words(work.positions, work.tokens)[token] if work.positions else work.start + token


@helper
def _cache_of(cache: Record, token: int, visible: int) -> tuple[int, int, int]:
    """The keys, the values and `visible` for a token, which in a batch has its own."""
    if not cache.each:
        return cache.keys, cache.values, visible
    own = words(cache.each + 3 * 8 * token, 3)
    return own[0], own[1], visible if visible == CAUSAL else own[2]


@helper
def _tile_size(work: Record) -> int:
    return 1 if work.stepping else QUERY_TILE


@helper
def _copy_head(work: Record, token: int, head: int, rotated: bool, target: int) -> np.ndarray:
    """One head of `qkv`, padded with zeros to whole blocks."""
    size = work.head_size
    values = floats(target, size)
    copy(floats(at(work.qkv, token) + 4 * head * size, size), values)
    clear(floats(target + 4 * size, -size % BLOCK))
    if rotated and work.rotary:
        table = floats(work.rotary + 4 * work.rotated * _position(work, token), work.rotated)
        rotate(values[: work.rotated], table)
    return values


@helper
def _normalize_heads(work: Record, norm: Record, first: int, count: int) -> None:
    for token in range(work.tokens):
        for head in range(first, first + count):
            values = floats(at(work.qkv, token) + 4 * head * work.head_size, work.head_size)
            apply_norm(work, norm, values, values)


@helper
def _first_seen(block: Record, position: int, visible: int) -> int:
    return max(0, position + 1 - block.window) if block.window and visible == CAUSAL else 0


@helper
def _store(work: Record, block: Record, cache: Record) -> None:
    for token in range(work.tokens):
        keys, values, _ = _cache_of(cache, token, np.int64(CAUSAL))
        for index in range(2 * work.kv_heads):
            is_key = index < work.kv_heads
            rotated = is_key and block.rotates != 0
            _copy_head(work, token, work.heads + index, rotated, work.queries.address)
            head = (keys if is_key else values) + index % work.kv_heads * cache.head_stride
            target = head + _position(work, token) * cache.stride
            call(work.functions.store_halves, (work.queries.address, cache.blocks, target))


@helper
def _add_position_bias(work: Record, table: int, head: int, query: int, row: np.ndarray) -> None:
    reach = work.max_distance
    biases = floats(table + 4 * head * (2 * reach + 1), 2 * reach + 1)
    for key in range(len(row)):
        row[key] += biases[min(max(key - query, -reach), reach) + reach]


@native(int, int, WORKSPACE, ATTENTION, CACHE, int)
def attend_head(
    task: int, thread: int, work: Record, block: Record, cache: Record, visible: int
) -> None:
    """One head for one tile of tokens, into its columns of `inputs`."""
    tile = _tile_size(work)
    tiles = divide_up(work.tokens, tile)
    head, first = task // tiles, task % tiles * tile
    tokens, own, start = min(tile, work.tokens - first), thread * QUERY_TILE, _position(work, first)
    all_keys, all_values, visible = _cache_of(cache, first, visible)
    skipped = _first_seen(block, start, visible)  # positions that are not even read
    length = (start + tokens if visible == CAUSAL else visible) - skipped
    offset = head // (work.heads // work.kv_heads) * cache.head_stride + skipped * cache.stride
    keys = (all_keys + offset, cache.stride, cache.blocks)
    values = (all_values + offset, cache.stride, cache.blocks)
    shares = (at(work.shares, own), work.shares.stride)
    mixed = (at(work.mixed, own), work.mixed.stride)

    for token in range(tokens):
        query = _copy_head(
            work, first + token, head, block.rotates != 0, at(work.queries, own + token)
        )
        scale(query, work.attention_scale)
    queries = (at(work.queries, own), work.queries.stride, tokens)
    call(work.functions.dot_halves, keys + (work.every_row, length) + queries + shares)

    for token in range(tokens):
        position = start + token
        oldest = _first_seen(block, position, visible) - skipped
        seen = (position + 1 if visible == CAUSAL else visible) - skipped
        row = floats(at(work.shares, own + token), length)
        if block.position_bias:
            _add_position_bias(work, block.position_bias, head, position - skipped, row)
        clear(row[:oldest])
        softmax(row[oldest:seen])
        clear(row[seen:])

    if work.stepping:
        call(work.functions.add_halves, values + (work.every_row, length, shares[0], mixed[0]))
    else:
        for group in range(divide_up(work.head_size, GROUP)):
            rows = values + (work.every_row, length, group)
            scratch = at(work.scratch, thread)
            call(work.functions.combine_halves, rows + shares + (tokens,) + mixed + (scratch,))
    for token in range(tokens):
        target = floats(at(work.inputs, first + token) + 4 * head * work.head_size, work.head_size)
        copy(floats(at(work.mixed, own + token), work.head_size), target)


@native(WORKSPACE, ATTENTION, CACHE, int, int)
def run_attention(work: Record, block: Record, cache: Record, store: int, visible: int) -> None:
    """Store the chunk's keys and values if `store`, then attend unless `visible` is NONE."""
    query_rows = work.heads * work.head_size
    start = query_rows if visible == NONE else 0
    stop = block.qkv.rows if store else query_rows
    normalize_chunk(work, block.norm)
    project(work, block.qkv, start, stop, work.inputs, work.tokens, work.qkv)
    if block.query_norm.gain and visible != NONE:
        _normalize_heads(work, block.query_norm, np.int64(0), work.heads)
    if store:
        if block.key_norm.gain:
            _normalize_heads(work, block.key_norm, work.heads, work.kv_heads)
        _store(work, block, cache)
    if visible == NONE:
        return
    tasks = work.heads * divide_up(work.tokens, _tile_size(work))
    run_tasks(work.pool, work.functions.attend_head, tasks, (work, block, cache, visible))
    for token in range(work.tokens):
        pack(work, at(work.inputs, token), query_rows)
    results = work.held if block.deferred else work.outputs
    project(work, block.output, np.int64(0), work.width, work.inputs, work.tokens, results)
    if not block.deferred:
        _add_to_hidden(work, results)


@native(WORKSPACE, ATTENTION)
def finish_attention(work: Record, block: Record) -> None:
    _add_to_hidden(work, work.held)


@helper
def _add_to_hidden(work: Record, results: Record) -> None:
    for token in range(work.tokens):
        add(floats(at(work.hidden, token), work.width), floats(at(results, token), work.width))
