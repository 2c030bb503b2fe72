"""A prompt's product with a transposed matrix, such as down, a slab of rows at a time.

A slab is one group's columns of up to SLAB_ROWS rows. It is unpacked once, into strips that a tile
of tokens then reads straight through.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...jit.simd import F32, I16, I32, Value, Variable, horizontal_sums, vector
from ...jit.target import AVX2, AVX512, LANES
from ...model.formats import BLOCK, BLOCK_BYTES, GROUP, GROUP_BLOCKS, Format
from .groups import FULL_LEVELS, LEVEL_OFFSETS, QuantizedGroup, half_block, scaled_pairs, unpacked
from .products import FLOATS, ROUNDING, VECTOR_BYTES, WORDS, add_short_products, in_order

SLAB_ROWS = 128
_VECTORS, _TOKENS = (4, 6) if AVX512 else (2, 6)  # of columns, and tokens, held in registers
_STRIP_ROW = _VECTORS * VECTOR_BYTES
_LARGEST_WEIGHT, _LARGEST_FACTOR = 16383, 32767
_LARGEST_SUM = 2**31 / _LARGEST_WEIGHT - SLAB_ROWS  # of a token's factors, so that none overflows
_FACTOR_BYTES = 2 * SLAB_ROWS + 4  # a token's, in 16 bits, and their step
_TINY = 1 << 27  # the bits of a step that can still be divided by


def scratch_floats(tokens: int) -> int:
    return max(SLAB_ROWS * GROUP, (2 * SLAB_ROWS * GROUP + tokens * _FACTOR_BYTES) // 4)


def in_integers(format: Format) -> bool:
    """Pairs of 16-bit products take half the instructions of floats, on x86."""
    return AVX2 and format != "f16"


@dataclass
class Slab:
    format: Format
    row: Callable[[Value], Value]  # the address of its group, by the row's place in the slab
    depth: Value
    blocks: Value
    scratch: Value

    def add_to(
        self, factors: Callable[[Value], Value], outputs: Callable[[Value], Value], tokens: Value
    ) -> None:
        """Add to each token's outputs the rows times its factors, in the order of their lanes."""
        code = tokens.code
        if in_integers(self.format):
            step = self._unpack_pairs()
            with code.loop(0, tokens) as token:
                self._round_factors(factors(token), self._shorts(token))
            multiply = partial(self._multiply_pairs, step)
        else:
            self._unpack_floats()
            multiply = partial(self._multiply_floats, factors)
        columns = self.blocks * BLOCK if self.format == "f16" else self.blocks.like(GROUP)
        done = tokens.like(0)
        for size in (_TOKENS, 2, 1):
            stop = tokens - (tokens - done) % size
            with (
                code.loop(done, stop, size) as first,
                code.loop(0, columns, _VECTORS * LANES) as at,
            ):
                multiply(first, at, [outputs(first + token) + at * 4 for token in range(size)])
            done = stop

    def _fetch_ahead(self, row: Value) -> None:
        row.code.prefetch(self.row(row + 16), BLOCK_BYTES[self.format] * GROUP_BLOCKS + 63)

    def _store(self, row: Value, rows: int, place: Value, weights: Value) -> None:
        within = (place // _VECTORS * rows + row) * _VECTORS + (place & _VECTORS - 1)
        row.code.store(self.scratch + within * VECTOR_BYTES, weights)

    def _strip_row(self, column: Value, rows: int, row: Value) -> list[Value]:
        first = self.scratch + column * (4 * rows) + row * _STRIP_ROW
        return [first + offset for offset in range(0, _STRIP_ROW, VECTOR_BYTES)]

    def _unpack_floats(self) -> None:
        code = self.depth.code
        with code.loop(0, self.depth) as row:
            self._fetch_ahead(row)
            if self.format == "f16":
                with code.loop(0, self.blocks) as block:
                    for index, weights in enumerate(half_block(self.row(row) + block * 64)):
                        self._store(row, SLAB_ROWS, block * (BLOCK // LANES) + index, weights)
                return
            group = QuantizedGroup(self.format, self.row(row), self.blocks)
            for place, (level, factor) in enumerate(group.levels()):
                centred = level - LEVEL_OFFSETS[group.format] * factor
                self._store(row, SLAB_ROWS, row.like(place), centred * group.scales)

    def _multiply_floats(
        self, factors: Callable[[Value], Value], first: Value, column: Value, outputs: list[Value]
    ) -> None:
        code, offsets = first.code, range(0, _STRIP_ROW, VECTOR_BYTES)
        totals = [[Variable(code.load(out + at, FLOATS)) for at in offsets] for out in outputs]
        with code.loop(0, self.depth) as row:
            weights = [code.load(at, FLOATS) for at in self._strip_row(column, SLAB_ROWS, row)]
            for token, token_totals in enumerate(totals):
                factor = code.load(factors(first + token) + row * 4, F32).repeat(LANES)
                for weight, total in zip(weights, token_totals, strict=True):
                    total.value = weight.times_plus(factor, total.value)
        for out, token_totals in zip(outputs, totals, strict=True):
            for at, total in zip(offsets, token_totals, strict=True):
                code.store(out + at, total.value)

    def _unpack_pairs(self) -> Value:
        """To 15 bits, of the largest scale in each column of blocks. Returns their step."""
        code, last = self.depth.code, self.depth - 1
        largest = Variable(code.constant(WORDS, _TINY))
        with code.loop(0, self.depth) as row:
            self._fetch_ahead(row)
            scales = QuantizedGroup(self.format, self.row(row), self.blocks).scales
            largest.value = largest.value.at_least(_sizes(scales))
        step = largest.value.view(F32) * (1 / _LARGEST_WEIGHT)
        inverse = step.like(1.0) / step

        def unpack(blocks: Value | None) -> None:
            with code.loop(0, self.depth, 2) as row:  # an odd last row's partner has no factor
                rows = self.row(row), self.row((row + 1).at_most(last))
                first, second = (QuantizedGroup(self.format, own, blocks) for own in rows)
                for place, weights in enumerate(scaled_pairs(first, second, inverse)):
                    self._store(row // 2, SLAB_ROWS // 2, row.like(place), weights)

        with code.when(self.blocks > GROUP_BLOCKS - 1):
            unpack(None)
        with code.when(self.blocks < GROUP_BLOCKS):
            unpack(self.blocks)
        return step * float(FULL_LEVELS[unpacked(self.format)])

    def _shorts(self, token: Value) -> Value:
        return self.scratch + 2 * SLAB_ROWS * GROUP + token * _FACTOR_BYTES

    def _round_factors(self, source: Value, target: Value) -> None:
        code, kind = source.code, vector(F32, 16)
        places = code.constant(vector(I32, 16), list(range(16)))

        def load(first: Value) -> Value:
            within = places < (self.depth - first).convert("trunc", I32).repeat(16)
            return code.load(source + first * 4, kind, within)

        largest, total = Variable(places.like(_TINY)), Variable(code.constant(kind, 0))
        with code.loop(0, self.depth, 16) as first:
            sizes = _sizes(load(first))
            largest.value, total.value = (
                largest.value.at_least(sizes),
                total.value + sizes.view(F32),
            )
        most = code.call("llvm.vector.reduce.smax", I32, largest.value).convert("bitcast", F32)
        step = most * (1 / _LARGEST_FACTOR) + horizontal_sums([total.value]).lane(0) * (
            1 / _LARGEST_SUM
        )
        inverse = (step.like(1.0) / step).repeat(16)
        with code.loop(0, self.depth, 16) as first:
            rounded = load(first).times_plus(inverse, inverse.like(ROUNDING))
            code.store(target + first * 2, rounded.view(I32).convert("trunc", I16))
        code.store(target + 2 * SLAB_ROWS, step)

    def _multiply_pairs(
        self, step: Value, first: Value, column: Value, outputs: list[Value]
    ) -> None:
        code, shorts = first.code, self._shorts(first)
        sums = [[Variable(code.constant(WORDS, 0)) for _ in range(_VECTORS)] for _ in outputs]
        with code.loop(0, (self.depth + 1) // 2) as pair:
            weights = [code.load(at, WORDS) for at in self._strip_row(column, SLAB_ROWS // 2, pair)]
            factors = in_order(shorts + pair * 4)
            for token, token_sums in enumerate(sums):
                factor = code.load(factors + token * _FACTOR_BYTES, I32).repeat(LANES)
                for weight, total in zip(weights, token_sums, strict=True):
                    total.value = in_order(add_short_products(total.value, weight, factor))
        for token, (output, token_sums) in enumerate(zip(outputs, sums, strict=True)):
            own = code.load(shorts + (token * _FACTOR_BYTES + 2 * SLAB_ROWS), F32)
            scale = step * own.repeat(LANES)
            for place, total in enumerate(token_sums):
                at = output + place * VECTOR_BYTES
                code.store(at, total.value.to_float().times_plus(scale, code.load(at, FLOATS)))


def _sizes(floats: Value) -> Value:
    """As integers, so that a NaN comes out as the largest and is not lost."""
    return floats.view(I32) & 0x7FFFFFFF
