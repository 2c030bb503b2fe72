"""The matrix kernels: loops over rows, emitted once for each weight format.

A matrix is a base address, a stride in bytes and a count of blocks in each row. `rows` points to
`count` int32 row numbers, and no other row is read. Nothing here checks bounds.
"""

from collections.abc import Callable
from functools import partial

from ...jit.simd import (
    F32,
    I32,
    I64,
    Code,
    Value,
    Variable,
    horizontal_sums,
    vector,
)
from ...jit.target import AVX512, LANES, VNNI
from ...model.formats import BLOCK, BLOCK_BYTES, GROUP, GROUP_BLOCKS, Format
from .combining import SLAB_ROWS, Slab, in_integers
from .groups import (
    PACKED_BYTES,
    QuantizedGroup,
    add_dots,
    add_groups,
    groups_in,
    half_block,
    lane_order,
)
from .products import FLOATS, VECTOR_BYTES, WORDS
from .sharing import add_groups_to_each

PREFETCH_BYTES = 4096  # how far ahead of the rows in use
ROWS_AT_ONCE, ADDED_AT_ONCE = 4, 8
_TURNS_AT_ONCE = 4  # of those, while a group of each token's outputs stays in the nearest cache
# Rows and tokens held in registers. Each tile takes the tokens that the one before has left.
_STREAMS = 0  # in place of rows: ROWS_AT_ONCE that lie far apart
_HALF_TILES = [(4, 3) if AVX512 else (2, 4), (4, 1)]
_TILES = [(4, 4)] if AVX512 else [(2, 4)] if VNNI else [(1, 8), (1, 4), (1, 3)]
_TILES += [(_STREAMS, 2), (_STREAMS, 1)]


class RowKernels:
    def __init__(self, code: Code, format: Format, base: Value, stride: Value, blocks: Value):
        self.code, self.format = code, format
        self.base, self.stride, self.blocks = base, stride, blocks
        self.group_bytes = BLOCK_BYTES[format] * GROUP_BLOCKS

    def dot(
        self,
        rows: Value,
        count: Value,
        inputs: Value,
        input_stride: Value,
        tokens: Value,
        outputs: Value,
        output_stride: Value,
    ) -> None:
        """outputs[t, i] = row rows[i] times inputs[t]. Writes up to three floats past `count`."""

        def neighbours(first_token: Value, tokens_at_once: int, rows_at_once: int) -> None:
            with self.code.loop(0, count, rows_at_once) as first:
                tile = [first_token + token for token in range(tokens_at_once)]
                current, upcoming = self._addresses(rows, count, first, rows_at_once)
                sums = self._dot_tile(current, upcoming, [inputs + input_stride * t for t in tile])
                for token, values in zip(tile, sums, strict=True):
                    self.code.store(outputs + output_stride * token + first * 4, values)

        def streams(first_token: Value, tokens_at_once: int) -> None:
            # With few tokens memory sets the pace, and it serves several runs at once faster.
            apart = (count + (ROWS_AT_ONCE - 1)) // ROWS_AT_ONCE
            tile = [first_token + token for token in range(tokens_at_once)]
            with self.code.loop(0, apart) as first:
                current, upcoming = self._addresses(rows, count, first, ROWS_AT_ONCE, apart)
                own = [inputs + input_stride * token for token in tile]
                for token, sums in zip(tile, self._dot_tile(current, upcoming, own), strict=True):
                    for row in range(ROWS_AT_ONCE):
                        index = (first + apart * row).at_most(count - 1)
                        self.code.store(outputs + output_stride * token + index * 4, sums.lane(row))

        done = tokens.like(0)
        for tile_rows, tile_tokens in _HALF_TILES if self.format == "f16" else _TILES:
            first, done = done, tokens - (tokens - done) % tile_tokens
            with self.code.loop(first, done, tile_tokens) as token:
                if tile_rows:
                    neighbours(token, tile_tokens, tile_rows)
                else:
                    streams(token, tile_tokens)

    def add(self, rows: Value, count: Value, factors: Value, output: Value) -> None:
        """output = the sum of factors[i] times row rows[i]. Quantised rows write whole groups."""
        code = self.code
        width = self.blocks * BLOCK if self.format == "f16" else groups_in(self.blocks) * GROUP
        self._zero(output, width)
        size = ROWS_AT_ONCE if self.format == "f16" else ADDED_AT_ONCE
        apart = (count + (size - 1)) // size
        with code.loop(0, apart) as turn:
            # Several runs at once or neighbours, for the same reasons as in `dot`
            first, gap = (turn * size, None) if self.format == "f16" else (turn, apart)
            current, upcoming = self._addresses(rows, count, first, size, gap)
            indices = [first + (row if gap is None else gap * row) for row in range(size)]
            weights = self._factors(factors, indices, count)
            add = self._add_halves if self.format == "f16" else self._add_groups
            add(current, upcoming, weights, output)
        if self.format != "f16":
            with code.loop(0, groups_in(self.blocks)) as group:
                self._restore_order(output + group * (4 * GROUP))

    def add_together(
        self,
        rows: Value,
        count: Value,
        factors: Value,
        factor_stride: Value,
        tokens: Value,
        outputs: Value,
        output_stride: Value,
    ) -> None:
        """What `add` gives each of several decoded tokens, bit for bit. Of quantised rows."""
        code, apart = self.code, (count + (ADDED_AT_ONCE - 1)) // ADDED_AT_ONCE

        groups = groups_in(self.blocks)

        def add_turns(first: Value, group: Value, blocks: Value | None) -> None:
            with code.loop(first, (first + _TURNS_AT_ONCE).at_most(apart)) as turn:
                starts = [apart * row for row in range(ADDED_AT_ONCE)]
                # The next turns' rows are fetched in the order in which they lie.
                piece = group * _TURNS_AT_ONCE + (turn - first)
                ahead, within = first + _TURNS_AT_ONCE + piece // groups, piece % groups
                for start in starts:
                    upcoming = self._address(rows, count, start + ahead) + within * self.group_bytes
                    code.prefetch(upcoming, self.group_bytes)
                indices, offset = [start + turn for start in starts], group * self.group_bytes
                addresses = (self._address(rows, count, index) + offset for index in indices)
                add_groups_to_each(
                    [QuantizedGroup(self.format, address, blocks) for address in addresses],
                    lambda token: self._factors(factors + factor_stride * token, indices, count),
                    lambda token: outputs + output_stride * token + group * (4 * GROUP),
                    tokens,
                )

        with code.loop(0, tokens) as token:
            self._zero(outputs + output_stride * token, groups * GROUP)
        whole, tail = self.blocks // GROUP_BLOCKS, self.blocks & GROUP_BLOCKS - 1
        with code.loop(0, apart, _TURNS_AT_ONCE) as first:
            with code.loop(0, whole) as group:
                add_turns(first, group, None)
            with code.when(tail > 0):
                add_turns(first, whole, tail)
        with code.loop(0, tokens) as token, code.loop(0, groups) as group:
            self._restore_order(outputs + output_stride * token + group * (4 * GROUP))

    def combine(
        self,
        rows: Value,
        count: Value,
        group: Value,
        factors: Value,
        factor_stride: Value,
        tokens: Value,
        outputs: Value,
        output_stride: Value,
        scratch: Value,
    ) -> None:
        """One group's columns of outputs[t] = the sum of factors[t, i] times row rows[i].

        `scratch` holds `scratch_floats(tokens)`.
        """
        code, blocks = self.code, (self.blocks - group * GROUP_BLOCKS).at_most(GROUP_BLOCKS)

        def outputs_of(token: Value) -> Value:
            return outputs + group * (4 * GROUP) + output_stride * token

        def add_slab(first: Value) -> None:
            def row(place: Value) -> Value:
                return self._address(rows, count, first + place) + group * self.group_bytes

            slab = Slab(self.format, row, (count - first).at_most(SLAB_ROWS), blocks, scratch)
            slab.add_to(
                lambda token: factors + factor_stride * token + first * 4, outputs_of, tokens
            )

        with code.loop(0, tokens) as token:
            self._zero(outputs_of(token), blocks.like(GROUP))
        with code.loop(0, count, SLAB_ROWS) as first:
            add_slab(first)
        if self.format != "f16":
            with code.loop(0, tokens) as token:
                self._restore_order(outputs_of(token), with_factors=not in_integers(self.format))

    def _factors(self, factors: Value, indices: list[Value], count: Value) -> list[Value]:
        """Zero past the last."""
        found = (self.code.load(factors + index.at_most(count - 1) * 4, F32) for index in indices)
        pairs = zip(found, indices, strict=True)
        return [factor.where(index < count, 0.0).repeat(LANES) for factor, index in pairs]

    def _address(self, rows: Value, count: Value, index: Value) -> Value:
        row = self.code.load(rows + index.at_most(count - 1) * 4, I32).convert("sext", I64)
        return self.base + row * self.stride

    def _addresses(
        self, rows: Value, count: Value, first: Value, size: int, apart: Value | None = None
    ) -> tuple[list[Value], list[Value]]:
        """The rows to use now and those to prefetch. A short last tile repeats the last row."""
        address = partial(self._address, rows, count)
        ahead = (count.like(PREFETCH_BYTES) // self.stride).at_least(size)
        indices = [first + row for row in range(size)]
        if apart is not None:
            ahead, indices = ahead // size, [first + apart * row for row in range(size)]
        return [address(index) for index in indices], [address(i + ahead) for i in indices]

    def _each_group(
        self,
        current: list[Value],
        upcoming: list[Value],
        use: Callable[[Value, list[QuantizedGroup]], None],
    ) -> None:
        def visit(index: Value, blocks: Value | None) -> None:
            offset = index * self.group_bytes
            use(index, [QuantizedGroup(self.format, row + offset, blocks) for row in current])

        whole, tail = self.blocks // GROUP_BLOCKS, self.blocks & GROUP_BLOCKS - 1
        with self.code.loop(0, whole) as index:
            for row in upcoming:
                self.code.prefetch(row + index * self.group_bytes, self.group_bytes)
            visit(index, None)
        # Up to the row's last byte and no further, as the next row may not be wanted.
        last = self.blocks * BLOCK_BYTES[self.format] - 1
        with self.code.loop(whole * self.group_bytes, last + 64, 64) as offset:
            for row in upcoming:
                self.code.prefetch(row + offset.at_most(last), 1)
        with self.code.when(tail > 0):
            visit(whole, tail)

    def _each_half_vector(
        self, current: list[Value], upcoming: list[Value], use: Callable[[Value, list[Value]], None]
    ) -> None:
        """`use` gets a byte offset into a row of floats, and each row's weights there."""
        with self.code.loop(0, self.blocks) as block:
            for row in upcoming:
                self.code.prefetch(row + block * 64, 64)
            blocks = [half_block(row + block * 64) for row in current]
            for index, weights in enumerate(zip(*blocks, strict=True)):
                use(block * (4 * BLOCK) + index * VECTOR_BYTES, list(weights))

    def _dot_tile(
        self, current: list[Value], upcoming: list[Value], inputs: list[Value]
    ) -> list[Value]:
        totals = [[Variable(self.code.constant(FLOATS, 0.0)) for _ in current] for _ in inputs]

        def use_halves(offset: Value, weights: list[Value]) -> None:
            for floats, token_totals in zip(inputs, totals, strict=True):
                values = self.code.load(floats + offset, FLOATS)
                for row, total in zip(weights, token_totals, strict=True):
                    total.value = row.times_plus(values, total.value)

        def use_groups(index: Value, groups: list[QuantizedGroup]) -> None:
            offset = groups_in(self.blocks) * (4 * GROUP) + index * PACKED_BYTES
            # VNNI's sums take longer, so more must be under way at once.
            step = len(groups) if VNNI else 1
            for first in range(0, len(groups), step):
                own = [token_totals[first : first + step] for token_totals in totals]
                add_dots(groups[first : first + step], [floats + offset for floats in inputs], own)

        if self.format == "f16":
            self._each_half_vector(current, upcoming, use_halves)
        else:
            self._each_group(current, upcoming, use_groups)
        flat = [total.value for token in totals for total in token]
        summed = horizontal_sums(flat + flat[:1] * (2 ** (len(flat) - 1).bit_length() - len(flat)))
        size = len(current)
        return [summed.shuffle(range(first, first + size)) for first in range(0, len(flat), size)]

    def _add_halves(
        self, current: list[Value], upcoming: list[Value], factors: list[Value], output: Value
    ) -> None:
        def use(offset: Value, weights: list[Value]) -> None:
            total = self.code.load(output + offset, FLOATS)
            for row, factor in zip(weights, factors, strict=True):
                total = row.times_plus(factor, total)
            self.code.store(output + offset, total)

        self._each_half_vector(current, upcoming, use)

    def _add_groups(
        self, current: list[Value], upcoming: list[Value], factors: list[Value], output: Value
    ) -> None:
        def use(index: Value, groups: list[QuantizedGroup]) -> None:
            add_groups(groups, factors, output + index * (4 * GROUP))

        self._each_group(current, upcoming, use)

    def _restore_order(self, floats: Value, with_factors: bool = True) -> None:
        places, factors = lane_order(self.format)
        kind = vector(F32, GROUP)
        ordered = self.code.load(floats, kind).shuffle(places)
        undoing = self.code.constant(kind, [1 / factor for factor in factors])
        self.code.store(floats, ordered * undoing if with_factors else ordered)

    def _zero(self, floats: Value, count: Value) -> None:
        with self.code.loop(0, count, LANES) as index:
            self.code.store(floats + index * 4, self.code.constant(FLOATS, 0.0))


def stream(code: Code, address: Value, size: Value, sink: Value) -> None:
    """Only reads, along several streams at once as the matrix kernels do."""
    total, length = Variable(code.constant(WORDS, 0)), size // ROWS_AT_ONCE
    with code.loop(0, length, 64) as offset:
        for row in range(ROWS_AT_ONCE):
            line = address + length * row + offset
            code.prefetch(line + PREFETCH_BYTES // 2, 64)
            total.value ^= code.load(line, WORDS)
    code.store(sink, total.value)
