"""Vector code for one head's cached keys or values, in either format. See `model/kv.py`.

They are read as the matrix kernels read rows: from a base and a stride, by a list.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ...jit.simd import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Code,
    Value,
    Variable,
    concatenate,
    horizontal_sums,
    to_halves,
    vector,
)
from ...jit.target import LANES
from ...model.formats import BLOCK
from ...model.kv import Kv, kv_row_bytes, rotated_run
from .groups import half_block
from .products import FLOATS, ROUNDING, WORDS, add_short_products

_PREFETCH_BYTES = 2048
_SCORED_AT_ONCE = 8
_SUMS, _SUMMED_ROWS = 8, 128  # vectors held in registers, while so many rows pass
_LARGEST_QUERY = 16383  # times 127, for 1,024 values, fits in 32 bits
_BLOCK = vector(F32, BLOCK)


class HeadKernels:
    """Emitted for each size of head, so that its loops unroll."""

    def __init__(self, code: Code, format: Kv, width: int) -> None:
        self.code, self.format, self.width = code, format, width
        self.stride = kv_row_bytes(width, format)

    def rotate(self, floats: Value) -> None:
        """Its own inverse."""
        self._store_blocks(floats, self._rotated(floats))

    def store(self, floats: Value, row: Value) -> None:
        if self.format == "f16":
            for index, block in enumerate(self._blocks(floats)):
                self.code.store(row + 2 * BLOCK * index, to_halves(block))
            return
        levels, scale = self._rounded(self._rotated(floats), 127)
        self._store_blocks(row, [each.convert("trunc", I8) for each in levels])
        self.code.store(row + self.width, scale)

    def expand(self, base: Value, rows: Value, count: Value, floats: Value) -> None:
        """One row after another."""
        with self.code.loop(0, count) as index:
            row = self._row(base, rows, index)
            self.code.prefetch(row + 64 * self.stride, self.stride)  # what the next call expands
            if self.format == "f16":
                values = [v for at in range(0, 2 * self.width, 64) for v in half_block(row + at)]
            else:
                scale = self._scale(row).repeat(LANES)
                values = [self._levels(row + at) * scale for at in range(0, self.width, LANES)]
            self._store_blocks(floats + index * (4 * self.width), values)

    def score(self, base: Value, rows: Value, count: Value, query: Value, scores: Value) -> None:
        """Of eight-bit keys with a rotated query. Writes up to seven floats past `count`."""
        code, shorts = self.code, 2 * LANES
        levels, step = self._rounded(self._blocks(query), _LARGEST_QUERY)
        self._store_blocks(query, [each.convert("trunc", I16) for each in levels])
        with code.loop(0, count, _SCORED_AT_ONCE) as first:
            places = ((first + row).at_most(count - 1) for row in range(_SCORED_AT_ONCE))
            keys = [self._row(base, rows, place) for place in places]
            code.prefetch(keys[0] + _PREFETCH_BYTES, _SCORED_AT_ONCE * self.stride)
            sums = [code.constant(WORDS, 0)] * len(keys)
            for at in range(0, self.width, shorts):
                own = code.load(query + 2 * at, WORDS)
                wide = (
                    code.load(key + at, vector(I8, shorts)).convert("sext", I16) for key in keys
                )
                sums = [
                    add_short_products(s, k.view(I32), own) for s, k in zip(sums, wide, strict=True)
                ]
            scales = concatenate([self._scale(key).repeat(1) for key in keys])
            found = horizontal_sums(sums).to_float() * scales * step.repeat(len(keys))
            code.store(scores + first * 4, found)

    def mix(self, base: Value, rows: Value, count: Value, shares: Value, floats: Value) -> None:
        """The sum of eight-bit values times their shares, still rotated."""
        code = self.code
        self._store_blocks(floats, [code.constant(_BLOCK, 0)] * (self.width // BLOCK))
        with code.loop(0, count, _SUMMED_ROWS) as first:
            for start in range(0, self.width, _SUMS * LANES):
                columns = range(start, min(start + _SUMS * LANES, self.width), LANES)
                with (
                    self._in_registers([floats + 4 * at for at in columns]) as sums,
                    code.loop(first, (first + _SUMMED_ROWS).at_most(count)) as index,
                ):
                    row = self._row(base, rows, index)
                    code.prefetch(row + _PREFETCH_BYTES, 0 if start else self.stride)
                    share = (code.load(shares + index * 4, F32) * self._scale(row)).repeat(LANES)
                    for at, total in zip(columns, sums, strict=True):
                        total.value = self._levels(row + at).times_plus(share, total.value)

    @contextmanager
    def _in_registers(self, addresses: list[Value]) -> Iterator[list[Variable]]:
        variables = [Variable(self.code.load(address, FLOATS)) for address in addresses]
        yield variables
        for address, variable in zip(addresses, variables, strict=True):
            self.code.store(address, variable.value)

    def _row(self, base: Value, rows: Value, index: Value) -> Value:
        return base + self.code.load(rows + index * 4, I32).convert("sext", I64) * self.stride

    def _scale(self, row: Value) -> Value:
        return self.code.load(row + self.width, F32)

    def _levels(self, address: Value) -> Value:
        return self.code.load(address, vector(I8, LANES)).convert("sext", I32).to_float()

    def _blocks(self, floats: Value) -> list[Value]:
        return [self.code.load(floats + 4 * at, _BLOCK) for at in range(0, self.width, BLOCK)]

    def _store_blocks(self, address: Value, blocks: list[Value]) -> None:
        size = blocks[0].view(I8).lanes
        for index, block in enumerate(blocks):
            self.code.store(address + index * size, block)

    def _rotated(self, floats: Value) -> list[Value]:
        """The fast Walsh-Hadamard transform: within each block, and then between them."""
        run, lanes = rotated_run(self.width), range(BLOCK)
        blocks = [block * run**-0.5 for block in self._blocks(floats)]
        for apart in (1, 2, 4, 8, 16):
            signs = self.code.constant(_BLOCK, [-1.0 if lane & apart else 1.0 for lane in lanes])
            blocks = [b.times_plus(signs, b.shuffle(i ^ apart for i in lanes)) for b in blocks]
        for apart in (1 << bit for bit in range((run // BLOCK).bit_length() - 1)):
            blocks = [
                blocks[i ^ apart] - own if i & apart else own + blocks[i ^ apart]
                for i, own in enumerate(blocks)
            ]
        return blocks

    def _rounded(self, blocks: list[Value], highest: int) -> tuple[list[Value], Value]:
        """Integers up to `highest`, and their step."""
        largest = blocks[0].view(I32).like(1 << 27)
        for block in blocks:  # as integers, so that a NaN comes out as the largest and is not lost
            largest = largest.at_least(block.view(I32) & 0x7FFFFFFF)
        top = self.code.call("llvm.vector.reduce.smax", I32, largest).convert("bitcast", F32)
        inverse = (top.like(float(highest)) / top).repeat(BLOCK)
        shifted = (block.times_plus(inverse, block.like(ROUNDING)) for block in blocks)
        return [each.view(I32) - 0x4B400000 for each in shifted], top / float(highest)
