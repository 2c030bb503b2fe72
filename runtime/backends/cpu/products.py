"""Sums of integer products within 32-bit lanes, by the best instructions that the processor has."""

from __future__ import annotations

from itertools import pairwise

from llvmlite import ir

from ...jit.simd import F32, I8, I16, I32, Code, Value, concatenate, vector
from ...jit.target import AVX2, AVX512, FEATURES, LANES, SDOT, VNNI

FLOATS, WORDS = vector(F32, LANES), vector(I32, LANES)
VECTOR_BYTES = 4 * LANES
ROUNDING = 1.5 * 2**23  # adding this rounds a float into its low bits


class ByteSums:
    """Each lane's sum of four byte products at a time, of weights and signed inputs.

    With VNNI the weights are unsigned. Without a dot instruction, so many products are first
    added `together` in 16 bits, and if that is more than one the weights are unsigned too.
    """

    shorts: Value

    def __init__(self, together: int) -> None:
        self.words: Value | None = None
        self.together, self.count = together, 0

    def add(self, weights: Value, inputs: Value) -> None:
        if VNNI or SDOT:
            self.words = _dot(self.words or weights.like(0), weights, inputs)
            return
        product = _pair_products(weights, inputs, signed=self.together == 1)
        self.shorts = in_order(self.shorts + product) if self.count else product
        self.count = (self.count + 1) % self.together
        if not self.count:
            widened = _add_halves(self.shorts)
            self.words = in_order(self.words + widened) if self.words else widened

    def total(self) -> Value:
        assert self.words and not self.count
        return self.words


def in_order(value: Value) -> Value:
    """Pins it to a register here. Else LLVM regroups a tile's sums, and runs out of registers."""
    if not AVX2:
        return value
    kind, builder = ir.FunctionType(value.type, [value.type]), value.code.builder
    return Value(
        value.code,
        builder.asm(kind, "", "=v,0" if value.lanes else "=r,0", [value.raw], side_effect=True),
    )


def add_short_products(sums: Value, a: Value, b: Value) -> Value:
    """Add to each lane the products of its two signed 16-bit halves."""
    if VNNI:
        return sums.code.call(f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", WORDS, sums, a, b)
    if AVX2:
        return sums + sums.code.call("llvm.x86.avx2.pmadd.wd", WORDS, a.view(I16), b.view(I16))
    low = (a << 16).shift_right_signed(16) * (b << 16).shift_right_signed(16)
    return sums + low + a.shift_right_signed(16) * b.shift_right_signed(16)


def high_products(a: Value, b: Value) -> Value:
    """Each pair of 16-bit numbers' product over 2**15, rounded. Only on x86."""
    name = "llvm.x86.avx512.pmul.hr.sw.512" if AVX512 else "llvm.x86.avx2.pmul.hr.sw"
    return a.code.call(name, vector(I16, 2 * LANES), a.view(I16), b.view(I16)).view(I32)


def look_up(table: list[int], nibbles: Value) -> Value:
    """Each byte, from 0 to 15, picks one of sixteen."""
    code, indices = nibbles.code, nibbles.view(I8)
    if AVX2:
        shuffle = "llvm.x86.avx512.pshuf.b.512" if AVX512 else "llvm.x86.avx2.pshuf.b"
        levels = code.constant(indices.type, table * (VECTOR_BYTES // 16))
        return code.call(shuffle, indices.type, levels, indices).view(I32)
    if (neon := SDOT or "neon" in FEATURES) or "ssse3" in FEATURES:
        shuffle = "llvm.aarch64.neon.tbl1" if neon else "llvm.x86.ssse3.pshuf.b.128"
        levels = code.constant(vector(I8, 16), table)
        halves = [code.call(shuffle, levels.type, levels, half) for half in _halves(indices)]
        return concatenate(halves).view(I32)
    return Value(code, code.builder.call(_plain_look_up(code, table), [indices.raw])).view(I32)


def _plain_look_up(code: Code, table: list[int]) -> ir.Function:
    """A function of its own, since it is long and a kernel has hundreds of look-ups."""
    name, kind = f"look_up_{bytes(table).hex()}", vector(I8, VECTOR_BYTES)
    if name not in (module := code.builder.module).globals:
        function = ir.Function(module, ir.FunctionType(kind, [kind]), name)
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner = Code(ir.IRBuilder(function.append_basic_block()))
        indices = Value(inner, function.args[0])
        levels = indices.like(table[0])
        for index, (level, following) in enumerate(pairwise(table)):
            levels += indices.like(following - level).where(indices > index, 0)
        inner.builder.ret(levels.raw)
    return module.globals[name]


def _halves(whole: Value) -> list[Value]:
    half = whole.lanes // 2
    return [whole.shuffle(range(first, first + half)) for first in (0, half)]


def _dot(sums: Value, weights: Value, inputs: Value) -> Value:
    code = sums.code
    if VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return in_order(code.call(name, WORDS, sums, weights, inputs))
    each = zip(_halves(sums), _halves(weights.view(I8)), _halves(inputs.view(I8)), strict=True)
    return concatenate([code.call("llvm.aarch64.neon.sdot", own[0].type, *own) for own in each])


def _add_halves(shorts: Value) -> Value:
    if AVX2:
        return shorts.code.call("llvm.x86.avx2.pmadd.wd", WORDS, shorts, shorts.like(1))
    both = shorts.view(I32)
    return (both << 16).shift_right_signed(16) + both.shift_right_signed(16)


def _pair_products(weights: Value, inputs: Value, signed: bool) -> Value:
    """16-bit sums of two neighbouring byte products."""
    code = weights.code
    if AVX2:
        weights, inputs = weights.view(I8), inputs.view(I8)
        if signed:  # the instruction wants one side unsigned, so move the signs to the other
            inputs = code.call("llvm.x86.avx2.psign.b", inputs.type, inputs, weights)
            weights = code.call("llvm.x86.avx2.psign.b", inputs.type, weights, weights)
        return code.call("llvm.x86.avx2.pmadd.ub.sw", vector(I16, 16), weights, inputs)
    weights, inputs = weights.view(I16), inputs.view(I16)
    even = (weights << 8).shift_right_signed(8) * (inputs << 8).shift_right_signed(8)
    return even + weights.shift_right_signed(8) * inputs.shift_right_signed(8)
