"""A thin layer over LLVM's IR builder, so that vector code reads like arithmetic.

Functions that take a `Code` run at compile time. A Python `for` over a list unrolls, and
`code.loop` emits a loop. Addresses are plain integers, counted in bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir
from numba.core import cgutils

from .target import CONVERTS_HALVES

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
_BITS = {"i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32}


def vector(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes)


class Value:
    """A scalar or a vector. Python numbers mix in as constants of the same type."""

    def __init__(self, code: Code, raw: ir.Value) -> None:
        self.code, self.raw, self.type = code, raw, raw.type
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type

    def _binary(self, instruction: str, other: Operand) -> Value:
        name = f"f{instruction}" if self.element == F32 else instruction
        return Value(self.code, getattr(self.code.builder, name)(self.raw, self.like(other).raw))

    def __add__(self, other: Operand) -> Value:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("div", other)

    def __floordiv__(self, other: Operand) -> Value:
        return self._binary("udiv", other)

    def __mod__(self, other: Operand) -> Value:
        return self._binary("urem", other)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and_", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or_", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __lshift__(self, bits: int) -> Value:
        return self._binary("shl", bits)

    def __rshift__(self, bits: int) -> Value:
        return self._binary("lshr", bits)

    def shift_right_signed(self, bits: int) -> Value:
        return self._binary("ashr", bits)

    def __lt__(self, other: Operand) -> Value:
        builder = self.code.builder
        compare = builder.fcmp_ordered if self.element == F32 else builder.icmp_signed
        return Value(self.code, compare("<", self.raw, self.like(other).raw))

    def __gt__(self, other: Operand) -> Value:
        return self.like(other) < self

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.code.constant(self.type, other)

    def where(self, condition: Value, otherwise: Operand) -> Value:
        chosen = self.code.builder.select(condition.raw, self.raw, self.like(otherwise).raw)
        return Value(self.code, chosen)

    def at_most(self, limit: Operand) -> Value:
        return self.where(self < limit, limit)

    def at_least(self, limit: Operand) -> Value:
        return self.where(self > limit, limit)

    def times_plus(self, factor: Operand, addend: Value) -> Value:
        return self.code.call("llvm.fmuladd", self.type, self, self.like(factor), addend)

    def view(self, element: ir.Type) -> Value:
        """The same bits as a vector of another element."""
        lanes = self.lanes * _BITS[str(self.element)] // _BITS[str(element)]
        return Value(self.code, self.code.builder.bitcast(self.raw, vector(element, lanes)))

    def convert(self, instruction: str, element: ir.Type) -> Value:
        kind = vector(element, self.lanes) if self.lanes else element
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, kind))

    def to_float(self) -> Value:
        return self.convert("sitofp", F32)

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes from this vector followed by `other`."""
        lanes = list(lanes)
        order = ir.Constant(vector(I32, len(lanes)), lanes)
        second = self if other is None else other
        return Value(self.code, self.code.builder.shuffle_vector(self.raw, second.raw, order))

    def lane(self, index: int) -> Value:
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(index)))

    def repeat(self, lanes: int) -> Value:
        """A scalar, or a shorter vector, over and over."""
        if self.lanes:
            return self.shuffle(lane % self.lanes for lane in range(lanes))
        blank = ir.Constant(vector(self.type, 1), ir.Undefined)
        single = self.code.builder.insert_element(blank, self.raw, I32(0))
        return Value(self.code, single).repeat(lanes)


Operand = Value | int | float


class Variable:
    def __init__(self, initial: Value) -> None:
        self.code = initial.code
        self.slot = cgutils.alloca_once(self.code.builder, initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.code, self.code.builder.load(self.slot))

    @value.setter
    def value(self, value: Value) -> None:
        self.code.builder.store(value.raw, self.slot)


class Code:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, kind: ir.Type, value: float | Sequence[float]) -> Value:
        if isinstance(kind, ir.VectorType) and not isinstance(value, Sequence):
            value = [value] * kind.count
        return Value(self, ir.Constant(kind, value))

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """An LLVM intrinsic. The generic ones need a distinct name for each type."""
        kinds = [argument.type for argument in arguments]
        if not name.startswith("llvm.x86"):
            name += "".join(f".{str(kind).strip('<>*').replace(' ', '')}" for kind in kinds)
        signature = ir.FunctionType(result, kinds)
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self, self.builder.call(function, [argument.raw for argument in arguments]))

    def pointer(self, address: Value, kind: ir.Type) -> Value:
        return Value(self, self.builder.inttoptr(address.raw, kind.as_pointer()))

    def allocate(self, kind: ir.Type, count: int) -> Value:
        """The address of so many on the stack."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(kind, count))
        return Value(self, self.builder.ptrtoint(memory, I64))

    def load(self, address: Value, kind: ir.Type, mask: Value | None = None) -> Value:
        """Lanes outside `mask` are zero, and their memory is not touched."""
        pointer = self.pointer(address, kind)
        if mask is None:
            return Value(self, self.builder.load(pointer.raw, align=1, typ=kind))
        alignment, zero = self.constant(I32, 1), self.constant(kind, 0)
        return self.call("llvm.masked.load", kind, pointer, alignment, mask, zero)

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self.pointer(address, value.type).raw, align=1)

    def prefetch(self, address: Value, size: int) -> None:
        read, into_l1, data = (self.constant(I32, flag) for flag in (0, 3, 1))
        for line in range(0, size, 64):
            pointer = self.pointer(address + line, I8)
            self.call("llvm.prefetch", ir.VoidType(), pointer, read, into_l1, data)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        bounds = [bound.raw if isinstance(bound, Value) else I64(bound) for bound in (start, stop)]
        with cgutils.for_range_slice(self.builder, *bounds, I64(step)) as (index, _):
            yield Value(self, index)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.raw):
            yield


def concatenate(vectors: Sequence[Value]) -> Value:
    """Of a power of two of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    first, second = concatenate(vectors[:half]), concatenate(vectors[half:])
    return first.shuffle(range(2 * first.lanes), second)


def horizontal_sums(vectors: Sequence[Value]) -> Value:
    """Lane i is the sum of vector i, added in an order that does not depend on the others."""
    folding, run = list(vectors), vectors[0].lanes
    while run > 1:
        run //= 2
        # Two vectors share each addition while there are two; then the last one halves.
        pairs = len(folding) > 1
        lanes = folding[0].lanes * (2 if pairs else 1)
        low = [lane for lane in range(lanes) if lane // run % 2 == 0]
        high = [lane + run for lane in low]
        seconds = folding[1::2] if pairs else folding
        folding = [
            first.shuffle(low, second) + first.shuffle(high, second)
            for first, second in zip(folding[::2], seconds, strict=True)
        ]
    return folding[0]


def from_halves(bits: Value) -> Value:
    """Finite float16 bit patterns to floats."""
    if CONVERTS_HALVES:
        return bits.view(F16).convert("fpext", F32)
    wide = bits.convert("zext", I32)
    magnitude = wide & 0x7FFF
    normal = ((magnitude << 13) + (112 << 23)).view(F32)
    unsigned = (magnitude.to_float() * 2.0**-24).where(magnitude < 0x400, normal)
    return (unsigned.view(I32) | (wide & 0x8000) << 16).view(F32)


def to_halves(floats: Value) -> Value:
    """Floats to float16 bit patterns, rounded to nearest even and clamped to the finite range."""
    floats = floats.at_most(65504.0).at_least(-65504.0)
    if CONVERTS_HALVES:
        return floats.convert("fptrunc", F16).view(I16)
    magnitude = floats.view(I32) & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    subnormal = (magnitude.view(F32) + 0.5).view(I32) - (126 << 23)
    unsigned = subnormal.where(magnitude < (113 << 23), normal)
    return (unsigned | floats.view(I32) >> 16 & 0x8000).convert("trunc", I16)
