"""Vector code for a prompt's attention, with a query in each lane.

Nothing is summed across lanes, so a query's result does not depend on which others share its tile.
Every matrix here has rows of QUERY_TILE floats, of which the first `queries` are in use.
"""

from ...jit.simd import F32, I32, Code, Value, Variable
from ...jit.target import LANES
from .products import FLOATS, ROUNDING, VECTOR_BYTES, WORDS

QUERY_TILE = 48
ROW_BYTES = 4 * QUERY_TILE
# The rows of a running softmax. The first two are integers: the positions that a query sees.
OLDEST, STOP, LARGEST, TOTAL, CORRECTION, SOFTMAX_ROWS = range(6)
NO_SCORE = -3e38
_ROWS_AT_ONCE, _VECTORS = 4, 3


def multiply_tile(
    code: Code,
    left: Value,
    row_stride: Value,
    depth_stride: Value,
    rows: Value,
    depth: Value,
    right: Value,
    queries: Value,
    results: Value,
    correction: Value,
) -> None:
    """results = results * correction + left @ right, or with no correction just the product.

    Reads and writes up to three rows more than `rows`.
    """

    def tile(offset: Value, vectors: int) -> None:
        places = [offset + at for at in range(0, vectors * VECTOR_BYTES, VECTOR_BYTES)]
        with code.loop(0, rows, _ROWS_AT_ONCE) as first:
            own = [first + row for row in range(_ROWS_AT_ONCE)]
            targets = [[results + row * ROW_BYTES + at for at in places] for row in own]
            sums = [[Variable(code.constant(FLOATS, 0)) for _ in places] for _ in own]
            each = [
                z
                for pair in zip(targets, sums, strict=True)
                for z in zip(places, *pair, strict=True)
            ]
            with code.when(correction > 0):
                for at, target, total in each:
                    total.value = code.load(target, FLOATS) * code.load(correction + at, FLOATS)
            with code.loop(0, depth) as step:
                columns = [code.load(right + step * ROW_BYTES + at, FLOATS) for at in places]
                for row, row_sums in zip(own, sums, strict=True):
                    factor = code.load(left + row * row_stride + step * depth_stride, F32)
                    for column, total in zip(columns, row_sums, strict=True):
                        total.value = column.times_plus(factor.repeat(LANES), total.value)
            for _, target, total in each:
                code.store(target, total.value)

    size, wide = (queries + (LANES - 1)) // LANES * VECTOR_BYTES, _VECTORS * VECTOR_BYTES
    with code.loop(0, size - size % wide, wide) as offset:
        tile(offset, _VECTORS)
    with code.loop(size - size % wide, size, VECTOR_BYTES) as offset:
        tile(offset, 1)


def advance_softmax(
    code: Code, scores: Value, keys: Value, first_position: Value, queries: Value, softmax: Value
) -> None:
    """Turns some keys' scores into shares of the largest so far, and those unseen into zeros."""
    with code.loop(0, queries * 4, VECTOR_BYTES) as offset:
        row = [softmax + offset + index * ROW_BYTES for index in range(SOFTMAX_ROWS)]
        oldest, stop = code.load(row[OLDEST], WORDS), code.load(row[STOP], WORDS)
        before = code.load(row[LARGEST], FLOATS)
        largest = Variable(before)
        with code.loop(0, keys) as key:
            address = scores + key * ROW_BYTES + offset
            position = (first_position + key).convert("trunc", I32).repeat(LANES)
            score = code.load(address, FLOATS).where(position < stop, NO_SCORE)
            code.store(address, score := score.like(NO_SCORE).where(position < oldest, score))
            largest.value = largest.value.at_least(score)
        correction = _exp(before - largest.value)
        total = Variable(code.load(row[TOTAL], FLOATS) * correction)
        # Until a query has seen a key, its unseen ones must not count as the largest.
        reference = largest.value.at_least(NO_SCORE / 2)
        with code.loop(0, keys) as key:
            address = scores + key * ROW_BYTES + offset
            code.store(address, share := _exp(code.load(address, FLOATS) - reference))
            total.value += share
        for index, value in (
            (LARGEST, largest.value),
            (TOTAL, total.value),
            (CORRECTION, correction),
        ):
            code.store(row[index], value)


def _exp(x: Value) -> Value:
    """Of numbers up to zero, within 4e-6. Under -40 it is zero, which keeps off the subnormals."""
    shifted = x.times_plus(1.4426950409, x.like(ROUNDING))
    rest = (shifted - ROUNDING).times_plus(-0.6931471806, x)
    series = x.like(1 / 120)
    for coefficient in (1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series.times_plus(rest, x.like(coefficient))
    power = (shifted.view(I32) + 127 << 23).view(F32)
    return x.like(0.0).where(x < -40.0, series * power)
