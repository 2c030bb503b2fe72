"""Large float products by way of 16-bit integers, which x86 multiplies nearly twice as fast.

Each run of a row is scaled to a length of 2**15, so no result can overflow. That leaves an error of
about 0.04% of a typical result, where bfloat16 leaves 0.2%. The sums are exact, so a result depends
neither on the threads nor on the other rows.

Without VNNI, multiplying is scarcer than adding, and Winograd's identity (1968) halves it:
ac + bd = (a + d)(b + c) - ab - cd. The last two are each one row's own *excess*.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor
from torch.nn import functional

from ..runtime.backends.cpu.products import FLOATS, WORDS, add_short_products, in_order
from ..runtime.jit.native import floats, helper, integers, native
from ..runtime.jit.simd import F32, I16, I32, Code, Value, Variable
from ..runtime.jit.target import LANES, VNNI
from .threads import share

_RUN = 1024  # columns that share a scale
_LENGTH, _LARGEST = 2.0**15, 2.0**14 - 1  # two values must add up within 16 bits
# A packed run is two halves of words, each word with two values; then its scale and its excess.
_HALF = _RUN // 4
_SCALE, _EXCESS, _PACKED = 2 * _HALF, 2 * _HALF + 1, 2 * _HALF + 16
# A tile of sums stays in registers: so many tokens, by a panel of rows with one in each lane.
_TOKENS, _PANEL = 4, 2 * LANES
_ROWS, _PACKED_TOKENS = 96, 64  # in one task. A run of those rows stays in the cache.


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, for float32 matrices on the CPU."""
    if x.shape[1] != weight.shape[1] or {x.dtype, weight.dtype} != {torch.float32}:
        raise ValueError(f"cannot multiply {x.dtype} {x.shape} by {weight.dtype} {weight.shape}")
    if padding := -x.shape[1] % 4:
        x, weight = (functional.pad(each, (0, padding)) for each in (x, weight))
    (tokens, width), rows = x.shape, len(weight)
    result = x.new_empty(tokens + -tokens % _TOKENS, rows + -rows % _PANEL)
    inputs = torch.empty(-(-width // _RUN), len(result), _PACKED, dtype=torch.int32)
    pack, run = _pack_tokens.run, _multiply_rows.run

    def pack_tokens(firsts: Iterator[int]) -> None:
        copies = x.new_empty(_PANEL, _RUN + 16)
        for first in firsts:
            pack(
                first,
                x.data_ptr(),
                tokens,
                width,
                *x.stride(),
                inputs.data_ptr(),
                len(result),
                copies.data_ptr(),
            )

    def multiply_rows(firsts: Iterator[int]) -> None:
        copies, panels = x.new_empty(_PANEL, _RUN + 16), x.new_empty(_ROWS + 1, _PACKED)
        scratch = copies.data_ptr(), panels.data_ptr()
        for first in firsts:
            own = weight.data_ptr() + 4 * first * weight.stride(0), min(_ROWS, rows - first), width
            target = result.data_ptr() + 4 * first, result.stride(0)
            run(*own, *weight.stride(), inputs.data_ptr(), len(result), *target, *scratch)

    share(pack_tokens, range(0, len(result), _PACKED_TOKENS))
    share(multiply_rows, range(0, rows, _ROWS))
    return result[:tokens, :rows].contiguous()


@helper
def _in_rows(
    source: int, rows: int, count: int, row_step: int, column_step: int, copies: int
) -> tuple[int, int]:
    """An address and a step between rows, at which each has its `count` floats side by side."""
    if column_step == 1:
        return source, row_step
    values, target = floats(source, 2**40), floats(copies, _PANEL * (_RUN + 16))
    for column in range(count):
        for row in range(rows):
            found = values[np.uint64(row * row_step + column * column_step)]
            target[np.uint64(row * (_RUN + 16) + column)] = found
    return copies, _RUN + 16


@helper
def _pack(source: int, count: int, target: int) -> None:
    values, magnitudes = floats(source, count), integers(source, count)
    fields, largest, squares = floats(target, _PACKED), np.int32(0), np.float32(0)
    for column in range(count):  # floats compare as their bits do, and that is vector code
        largest = max(largest, np.int32(magnitudes[column] & 0x7FFFFFFF))
    integers(target, _PACKED)[_SCALE] = largest
    peak = fields[_SCALE] + np.float32(1e-30)
    for column in range(count):
        squares += (values[column] * (np.float32(1) / peak)) ** 2
    scale = peak * np.float32(max(1 / _LARGEST, np.sqrt(squares) / _LENGTH))
    factor, size, excess = np.float32(1) / scale, count // 4, np.int32(0)
    a, b, c, d = values, values[size:], values[2 * size :], values[3 * size :]
    first, second = integers(target, size), integers(target + 4 * _HALF, size)
    for i in range(size):
        a_i, b_i = np.int32(np.rint(a[i] * factor)), np.int32(np.rint(b[i] * factor))
        c_i, d_i = np.int32(np.rint(c[i] * factor)), np.int32(np.rint(d[i] * factor))
        first[i], second[i] = a_i & 0xFFFF | b_i << 16, c_i & 0xFFFF | d_i << 16
        excess = np.int32(excess + a_i * c_i + b_i * d_i)
    fields[_SCALE], integers(target, _PACKED)[_EXCESS] = scale, excess


@native(*[int] * 9)
def _pack_tokens(
    first: int,
    source: int,
    tokens: int,
    width: int,
    row_step: int,
    column_step: int,
    packed: int,
    padded_tokens: int,
    copies: int,
) -> None:
    """Into [run, token]. Those that only pad a tile are left as they are."""
    for start in range(0, width, _RUN):
        for token in range(first, min(first + _PACKED_TOKENS, tokens), _PANEL):
            rows, count = min(_PANEL, tokens - token), min(_RUN, width - start)
            own = source + 4 * (token * row_step + start * column_step)
            own, step = _in_rows(own, rows, count, row_step, column_step, copies)
            target = packed + 4 * _PACKED * (start // _RUN * padded_tokens + token)
            for row in range(rows):
                _pack(own + 4 * row * step, count, target + 4 * _PACKED * row)


@intrinsic
def _add_tile(_: Any, tokens: Any, panel: Any, size: Any, target: Any, step: Any, adds: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        code = Code(builder)
        _emit_tile(code, *(Value(code, value) for value in values))

    return types.void(*[types.int64] * 6), build


def _emit_tile(
    code: Code, tokens: Value, panel: Value, size: Value, target: Value, step: Value, adds: Value
) -> None:
    def of_token(token: int, word: Value | int, kind: ir.Type = I32) -> Value:
        return code.load(tokens + 4 * _PACKED * token + word * 4, kind).repeat(LANES)

    def of_rows(lane: int, word: Value | int, kind: ir.Type = WORDS) -> Value:
        return code.load(panel + 4 * lane + word * (4 * _PANEL), kind)

    lanes = range(0, _PANEL, LANES)
    sums = [[Variable(code.constant(WORDS, 0)) for _ in lanes] for _ in range(_TOKENS)]
    for token in range(_TOKENS):
        code.prefetch(target + step * token, 4 * _PANEL)
    with code.loop(0, size) as word:
        code.prefetch(tokens + 4 * _PACKED * _TOKENS + word * 32, 1)  # the next tile's
        rows = [(of_rows(lane, word), of_rows(lane, word + _HALF)) for lane in lanes]
        for token, totals in enumerate(sums):
            a, b = of_token(token, word), of_token(token, word + _HALF)
            for total, (c, d) in zip(totals, rows, strict=True):
                total.value = in_order(_add_products(total.value, a, b, c, d))
    for token, totals in enumerate(sums):
        for total, lane in zip(totals, lanes, strict=True):
            excess = 0 if VNNI else of_token(token, _EXCESS) + of_rows(lane, _EXCESS)
            found = (total.value - excess).to_float() * of_token(token, _SCALE, F32)
            found, place = found * of_rows(lane, _SCALE, FLOATS), target + step * token + 4 * lane
            code.store(place, (found + code.load(place, FLOATS)).where(adds > 0, found))


def _add_products(sums: Value, a: Value, b: Value, c: Value, d: Value) -> Value:
    if VNNI:
        return add_short_products(add_short_products(sums, a, c), b, d)
    first, second = a.view(I16) + d.view(I16), b.view(I16) + c.view(I16)
    return add_short_products(sums, first.view(I32), second.view(I32))


@native(*[int] * 11)
def _multiply_rows(
    source: int,
    rows: int,
    width: int,
    row_step: int,
    column_step: int,
    packed: int,
    tokens: int,
    result: int,
    result_step: int,
    copies: int,
    panels: int,
) -> None:
    one = panels + 4 * _PACKED * _ROWS
    for start in range(0, width, _RUN):
        count = min(_RUN, width - start)
        for first in range(0, rows, _PANEL):
            own, some = source + 4 * (first * row_step + start * column_step), rows - first
            own, step = _in_rows(own, min(_PANEL, some), count, row_step, column_step, copies)
            for row in range(min(_PANEL, some)):
                _pack(own + 4 * row * step, count, one)
                lane = integers(panels + 4 * (_PACKED * first + row), _PACKED * _PANEL)
                for index, word in enumerate(integers(one, _PACKED)):
                    lane[np.uint64(index * _PANEL)] = word
        for token in range(0, tokens, _TOKENS):
            inputs = packed + 4 * _PACKED * (start // _RUN * tokens + token)
            for first in range(0, rows, _PANEL):
                panel, target = panels + 4 * _PACKED * first, token * result_step + first
                _add_tile(inputs, panel, count // 4, result + 4 * target, 4 * result_step, start)
