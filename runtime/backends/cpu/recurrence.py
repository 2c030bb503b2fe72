"""Vector code for one tile of a recurrent head's state: a row for each number in a key."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...jit.simd import F32, Code, Value, Variable, vector
from ...model.mixers import TILE

_ROW, _ROW_BYTES = vector(F32, TILE), 4 * TILE


def _broadcast(address: Value, index: Value) -> Value:
    return address.code.load(address + index * 4, F32).repeat(TILE)


@intrinsic
def read_tile(_: Any, tile: Any, size: Any, key: Any, result: Any) -> Any:
    """result = key @ tile"""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        code = Code(builder)
        tile, size, key, result = (Value(code, value) for value in values)
        even, odd = (Variable(code.constant(_ROW, 0)) for _ in range(2))

        def add_row(total: Variable, index: Value) -> None:
            row = code.load(tile + index * _ROW_BYTES, _ROW)
            total.value = row.times_plus(_broadcast(key, index), total.value)

        with code.loop(0, size - 1, 2) as index:  # two sums, so that neither waits for itself
            add_row(even, index)
            add_row(odd, index + 1)
        with code.when((size & 1) > 0):
            add_row(even, size - 1)
        code.store(result, even.value + odd.value)

    return types.void(*[types.int64] * 4), build


@intrinsic
def update_tile(_: Any, tile: Any, size: Any, key: Any, query: Any, row: Any, decay: Any) -> Any:
    """tile = decay * tile + outer(key, row), and then row = query @ tile, in one pass."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        code = Code(builder)
        tile, size, key, query, row, decay = (Value(code, value) for value in values)
        written, decays = code.load(row, _ROW), decay.repeat(TILE)
        total = Variable(code.constant(_ROW, 0))
        with code.loop(0, size) as index:
            address = tile + index * _ROW_BYTES
            new = code.load(address, _ROW).times_plus(decays, written * _broadcast(key, index))
            code.store(address, new)
            total.value = new.times_plus(_broadcast(query, index), total.value)
        code.store(row, total.value)

    return types.void(*[types.int64] * 5, types.float32), build
