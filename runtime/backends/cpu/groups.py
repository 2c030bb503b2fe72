"""Vector code for one group of up to 256 weights, in each weight format.

A quantised group is eight *planes*: plane k holds weights 4k to 4k + 3 of every block, a block to
each 32-bit lane. `pack_input` lays an input out the same way, so the two multiply lane by lane.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from ...jit.simd import (
    F32,
    I8,
    I16,
    I32,
    Code,
    Value,
    Variable,
    concatenate,
    from_halves,
    horizontal_sums,
    vector,
)
from ...jit.target import LANES, VNNI
from ...model.formats import (
    BLOCK,
    BLOCK_BYTES,
    GROUP,
    GROUP_BLOCKS,
    LOW_BITS,
    SMALLEST_SCALES,
    TABLES,
    UNEVEN_LEVELS,
    Format,
    scale_bias,
    scale_bytes,
)
from .products import (
    FLOATS,
    ROUNDING,
    VECTOR_BYTES,
    WORDS,
    ByteSums,
    add_short_products,
    high_products,
    in_order,
    look_up,
)

PLANES_PER_VECTOR = LANES // GROUP_BLOCKS

# An input is its floats, padded to whole groups, and then for each group these fields.
_SCALES, _Q4_OFFSETS, _Q8_OFFSETS = 256, 288, 320
PACKED_BYTES = 384
INPUT_BYTES_PER_GROUP = 4 * GROUP + PACKED_BYTES
_UNEVEN = {format: -levels[0] for format, levels in UNEVEN_LEVELS.items()}
LEVEL_OFFSETS: dict[Format, int] = {"q8_0": 0, "q4_0": 8, "mxfp4": 12, **_UNEVEN}  # once unpacked
FULL_LEVELS: dict[Format, int] = {"q8_0": 128, "q4_0": 8, "mxfp4": 16, **_UNEVEN}  # none is larger
# The fields of 16 bits are taken where they lie, which leaves them too large by these.
_FACTORS: dict[Format, tuple[int, ...]] = {
    "q8_0": (1, 1),
    "q4_0": (1, 16, 1, 16),
    **dict.fromkeys(TABLES, (1, 1, 256, 256)),
}


def unpacked(format: Format) -> Format:
    """The format whose levels it has in the kernels."""
    return "q4_0" if format == "q3" else format


def groups_in(blocks: Value) -> Value:
    return (blocks + (GROUP_BLOCKS - 1)) // GROUP_BLOCKS


def pack_input(code: Code, floats: Value, blocks: Value) -> None:
    """Append the 8-bit form of an input whose padding is zero."""
    groups = groups_in(blocks)
    with code.loop(0, groups) as group:
        packed = floats + groups * (4 * GROUP) + group * PACKED_BYTES
        first = floats + group * (4 * GROUP)
        rounded = [
            _round_block(code.load(first + 4 * BLOCK * block, vector(F32, BLOCK)))
            for block in range(GROUP_BLOCKS)
        ]
        for block, (_, scale) in enumerate(rounded):
            code.store(packed + _SCALES + 4 * block, scale)
        words = concatenate([levels.convert("trunc", I8).view(I32) for levels, _ in rounded])
        code.store(packed, words.shuffle(lane % 8 * 8 + lane // 8 for lane in range(64)))
        # Weights are multiplied as unsigned numbers; these take their offset out again.
        sums = horizontal_sums([levels for levels, _ in rounded])
        code.store(packed + _Q4_OFFSETS, sums * -8)
        code.store(packed + _Q8_OFFSETS, sums * -128)


def _round_block(values: Value) -> tuple[Value, Value]:
    code = values.code
    # As integers, so that a NaN comes out as the largest and is not lost.
    largest = code.call("llvm.vector.reduce.smax", I32, values.view(I32) & 0x7FFFFFFF)
    scale = largest.at_least(1 << 27).convert("bitcast", F32) / 127.0
    shifted = values / scale.repeat(BLOCK) + ROUNDING
    return shifted.view(I32) - 0x4B400000, scale


class QuantizedGroup:
    """The group at `address`. `blocks` is given for the short group that ends a row."""

    def __init__(self, format: Format, address: Value, blocks: Value | None) -> None:
        self.code, self.address, self.blocks = address.code, address, blocks
        self.stored, self.format = format, unpacked(format)

    @cached_property
    def _mask(self) -> Value | None:
        if self.blocks is None:
            return None
        lanes = self.code.constant(vector(I32, GROUP_BLOCKS), list(range(GROUP_BLOCKS)))
        return lanes < self.blocks.convert("trunc", I32).repeat(GROUP_BLOCKS)

    @cached_property
    def scales(self) -> Value:
        # Eight scales fit inside even the shortest group, so this load needs no mask.
        if self.stored == "mxfp4":
            exponents = self.code.load(self.address, vector(I8, GROUP_BLOCKS)).convert("zext", I32)
            if self._mask is not None:
                exponents = exponents.where(self._mask, 0)
            return (exponents << 23).view(F32).repeat(LANES) * 0.5
        if self.stored in SMALLEST_SCALES:
            small = self.code.load(self.address, vector(I8, GROUP_BLOCKS)).convert("sext", I32)
            bias = scale_bias(self.stored) - ((self.stored == "q3") << 23)  # its levels are doubled
            scales = (small << 20 & ~0x78000000) + bias
            if self._mask is not None:
                scales = scales.where(self._mask, 0)
            return scales.view(F32).repeat(LANES)
        halves = self.code.load(self.address, vector(I16, GROUP_BLOCKS))
        if self._mask is not None:
            halves = halves.where(self._mask, 0)
        return from_halves(halves.repeat(LANES))

    @property
    def words(self) -> list[Value]:
        return [self.word(index) for index in range(self.word_count)]

    @property
    def word_count(self) -> int:
        return (8 if self.format == "q8_0" else 4) // PLANES_PER_VECTOR

    def word(self, index: int) -> Value:
        """Of the payload. Nibbles hold plane k in a word's low ones and k + 4 in its high ones."""
        if self.blocks is None and BLOCK_BYTES[self.stored] > 16:
            payload = self.address + scale_bytes(self.stored) * GROUP_BLOCKS
            return self.code.load(payload + index * VECTOR_BYTES, WORDS)
        first = index * PLANES_PER_VECTOR
        word = concatenate([self._plane(first + plane) for plane in range(PLANES_PER_VECTOR)])
        return word & ~LOW_BITS if self.stored == "q3" else word

    def _plane(self, plane: int) -> Value:
        count = BLOCK_BYTES[self.stored] // 4
        if count == 2 and plane >= count:  # the last two words are in the nibbles' upper halves
            return self._plane(plane - count) >> 2
        if plane == count:  # the fourth word is in the lowest bits of the others' nibbles
            bits = [self._plane(bit - 1) << bit & LOW_BITS << bit for bit in (1, 2, 3)]
            return bits[0] | bits[1] | bits[2]
        blocks = self.address.like(GROUP_BLOCKS) if self.blocks is None else self.blocks
        address = self.address + blocks * (scale_bytes(self.stored) + 4 * plane)
        return self.code.load(address, vector(I32, GROUP_BLOCKS), self._mask)

    def planes(self, index: int) -> Value:
        """The vector of weights that meets an input's of that index."""
        if self.format == "q8_0":
            word = self.word(index)
            return (word.view(I8) ^ -128).view(I32) if VNNI else word
        high, place = divmod(index, self.word_count)
        nibbles = self.word(place) >> 4 * high & 0x0F0F0F0F
        return _look_up(self.format, nibbles) if self.format in TABLES else nibbles

    def add_dot(self, sums: Value, packed: Value, total: Value) -> Value:
        """`total` plus the `sums` of its planes' products with an input, offset and scaled."""
        code, eight = self.code, vector(I32, GROUP_BLOCKS)
        if self.stored != "q8_0" or VNNI:
            place = packed + (_Q8_OFFSETS if self.stored == "q8_0" else _Q4_OFFSETS)
            offsets = code.load(place, eight).shuffle(range(LANES), code.constant(eight, 0))
            if self.stored == "mxfp4":  # whose offset is q4_0's and a half
                offsets += offsets.shift_right_signed(1)
            elif self.stored in _UNEVEN:
                offsets *= _UNEVEN[self.stored] // 8
            sums += offsets
        scales = code.load(packed + _SCALES, vector(F32, GROUP_BLOCKS)).repeat(LANES)
        return sums.to_float().times_plus(scales * self.scales, total)

    def levels(self) -> Iterator[tuple[Value, float]]:
        """The unscaled weights in lane order, each vector with the factor that it is too large by.

        Leaving a nibble where it is saves a shift. Nibbles also keep their offset.
        """
        for word in self.words:
            if self.format == "q8_0":
                for byte in range(4):
                    yield (word << 24 - 8 * byte).shift_right_signed(24).to_float(), 1.0
            elif self.format in TABLES:
                both = _both_levels(self.format, word)
                for shift, factor in (0, 1), (0, 256), (16, 1), (16, 256):
                    for levels in both:
                        yield (levels >> shift & 0xFF * factor).to_float(), float(factor)
            else:
                for byte in range(4):
                    yield (word >> 8 * byte & 0x0F).to_float(), 1.0
                    yield (word >> 8 * byte & 0xF0).to_float(), 16.0


def add_dots(
    groups: list[QuantizedGroup], inputs: list[Value], totals: list[list[Variable]]
) -> None:
    """Add to totals[input][group] their product, still spread over the lanes.

    Each vector of weights is unpacked once for all the inputs.
    """
    if len(inputs) == 1 and groups[1:]:  # nothing is shared but loads, so save the registers
        for group, total in zip(groups, totals[0], strict=True):
            add_dots([group], inputs, [[total]])
        return
    # Planes * 2 * the largest weight * 127 must fit in 16 bits.
    together = max(1, 64 // FULL_LEVELS[groups[0].format])
    sums = [[ByteSums(together) for _ in groups] for _ in inputs]
    inputs, words = list(map(in_order, inputs)), groups[0].word_count
    for index in sorted(range(GROUP // VECTOR_BYTES), key=lambda index: index % words):
        planes = [group.planes(index) for group in groups]
        for packed, own in zip(inputs, sums, strict=True):
            values = packed.code.load(packed + index * VECTOR_BYTES, WORDS)
            for weights, found in zip(planes, own, strict=True):
                found.add(weights, values)
    for packed, own, own_totals in zip(inputs, sums, totals, strict=True):
        for group, found, running in zip(groups, own, own_totals, strict=True):
            running.value = group.add_dot(found.total(), packed, running.value)


def _nibbles(word: Value) -> list[Value]:
    return [word >> shift & 0x0F0F0F0F for shift in (0, 4)]


def _both_levels(format: Format, word: Value) -> list[Value]:
    """Of the low nibbles and then the high ones, as unsigned bytes."""
    return [_look_up(format, nibbles) for nibbles in _nibbles(word)]


def _look_up(format: Format, nibbles: Value) -> Value:
    return look_up([level + LEVEL_OFFSETS[format] for level in TABLES[format]], nibbles)


def paired_multipliers(scales: list[Value], factors: list[Value]) -> tuple[Value, list[Value]]:
    """A step, and each row's scale times its factor in 16 bits of that, two rows a word."""
    code = factors[0].code
    scales = [scale * factor for scale, factor in zip(scales, factors, strict=True)]
    largest = code.constant(WORDS, 1 << 27)
    for scale in scales:  # as integers, so that a NaN comes out as the largest and is not lost
        largest = largest.at_least(scale.view(I32) & 0x7FFFFFFF)
    step = largest.view(F32) * (1 / 32767)
    inverse = step.like(1.0) / step
    rounded = [scale.times_plus(inverse, step.like(ROUNDING)).view(I32) for scale in scales]
    return step, [_low_halves(*rounded[row : row + 2]) for row in range(0, len(scales), 2)]


def add_groups(groups: list[QuantizedGroup], factors: list[Value], output: Value) -> None:
    """Add multiples of the groups to the floats at `output`, in the order of `levels`.

    Rows pair up in integer products, which takes far fewer instructions than floats would.
    """
    code, (step, pairs) = (
        output.code,
        paired_multipliers([group.scales for group in groups], factors),
    )
    offset, format = code.constant(WORDS, 0), groups[0].format
    for pair in pairs if LEVEL_OFFSETS[format] else ():
        lowered = pair.view(I16).like(-LEVEL_OFFSETS[format]).view(I32)
        offset = add_short_products(offset, pair, lowered)
    factors_within = (1, 1, 257, 257) if format in TABLES else _FACTORS[format]
    for word in range(groups[0].word_count):
        sums = [offset * factor for factor in factors_within] * 2
        for pair, first, second in zip(pairs, groups[::2], groups[1::2], strict=True):
            a, b = first.word(word), second.word(word)
            halves = _low_halves(a, b), _high_halves(a, b)
            fields = (field for half in halves for field in _fields(half, format))
            sums = [add_short_products(s, pair, f) for s, f in zip(sums, fields, strict=True)]
        if format in TABLES:  # take the low bytes out of the sums of whole shorts
            sums = [total - sums[i - 2] if i & 2 else total for i, total in enumerate(sums)]
        for place, total in enumerate(sums, len(sums) * word):
            address = output + place * VECTOR_BYTES
            code.store(address, total.to_float().times_plus(step, code.load(address, FLOATS)))


def centred_pairs(first: QuantizedGroup, second: QuantizedGroup) -> Iterator[Value]:
    """Two rows' levels side by side, in the order of `levels` and with its factors."""
    format = first.format
    for word in range(first.word_count):
        a, b = first.word(word), second.word(word)
        for half in _low_halves(a, b), _high_halves(a, b):
            for field, factor in zip(_fields(half, format), _FACTORS[format], strict=True):
                alone = field & -0x00FF0100 if factor == 256 else field
                yield (alone.view(I16) - LEVEL_OFFSETS[format] * factor).view(I32)


def scaled_pairs(first: QuantizedGroup, second: QuantizedGroup, factor: Value) -> Iterator[Value]:
    """Two rows' weights side by side in 16 bits each, in the order of `levels` but with no factors.

    A weight is its scale times `factor` times its level over `FULL_LEVELS`.
    """
    scales = (g.scales.times_plus(factor, factor.like(ROUNDING)).view(I32) for g in (first, second))
    multipliers, format = _low_halves(*scales), first.format
    for word in range(first.word_count):
        a, b = first.word(word), second.word(word)
        for half in _low_halves(a, b), _high_halves(a, b):
            if format in TABLES:
                table = [level * (128 // FULL_LEVELS[format]) for level in TABLES[format]]
                both = [look_up(table, nibbles).view(I16) for nibbles in _nibbles(half)]
                tops = [each << 8 for each in both] + [each & -0x100 for each in both]
            elif format == "q4_0":
                signed = half.view(I16) ^ -0x7778  # each nibble's highest bit
                tops = [signed << 12, *(signed << shift & -0x1000 for shift in (8, 4, 0))]
            else:
                tops = [half.view(I16) << 8, half.view(I16) & -0x100]
            yield from (high_products(top, multipliers) for top in tops)


def _fields(shorts: Value, format: Format) -> list[Value]:
    """The weights in each 16 bits, lowest first. From a table, the last two lie over the first."""
    if format in TABLES:
        levels = _both_levels(format, shorts)
        return [each & 0x00FF00FF for each in levels] + levels
    if format == "q4_0":
        return [byte & mask for byte in (shorts, shorts >> 8) for mask in (0x000F000F, 0x00F000F0)]
    both = shorts.view(I16)
    return [byte.shift_right_signed(8).view(I32) for byte in (both << 8, both)]


def _low_halves(a: Value, b: Value) -> Value:
    return _alternate(a, b << 16)


def _high_halves(a: Value, b: Value) -> Value:
    return _alternate(a >> 16, b)


def _alternate(even: Value, odd: Value) -> Value:
    shorts = (short + short % 2 * 2 * LANES for short in range(2 * LANES))
    return even.view(I16).shuffle(shorts, odd.view(I16)).view(I32)


def lane_order(format: Format) -> tuple[list[int], list[float]]:
    """For each weight of a group: where `levels` puts it, and the factor that it comes with."""
    places, factors, format = [], [], unpacked(format)
    for weight in range(GROUP):
        block, within = divmod(weight, BLOCK)
        if format == "q8_0":
            (plane, field), fields = divmod(within, 4), 4
        else:
            plane, field, fields = within % 16 // 4, within % 4 * 2 + within // 16, 8
        word, half = divmod(plane, PLANES_PER_VECTOR)
        places.append((word * fields + field) * LANES + half * GROUP_BLOCKS + block)
        factors.append(float(_FACTORS[format][field % len(_FACTORS[format])]))
    return places, factors


def half_block(address: Value) -> list[Value]:
    """One block of an f16 row, as floats."""
    starts = range(0, 2 * BLOCK, 2 * LANES)
    return [from_halves(address.code.load(address + start, vector(I16, LANES))) for start in starts]
