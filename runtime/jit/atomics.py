"""Words that threads share, each given by an address and an offset in words."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .native import words_of
from .simd import I64, Code
from .target import X86


def word_at(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(builder.inttoptr(address, I64.as_pointer()), [offset])


@intrinsic
def load(_: Any, address: Any, offset: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load_atomic(word_at(builder, *values), "acquire", 8)

    return types.int64(types.int64, types.int64), build


@intrinsic
def store(_: Any, address: Any, offset: Any, words: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        first = word_at(builder, *values[:2])
        for index, word in enumerate(words_of(builder, values[2])):
            builder.store_atomic(word, builder.gep(first, [I64(index)]), "release", 8)

    return types.void(types.int64, types.int64, words), build


@intrinsic
def fetch_add(_: Any, address: Any, offset: Any, amount: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw("add", word_at(builder, *values[:2]), values[2], "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), build


@intrinsic
def pause(_: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        if X86:
            Code(builder).call("llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), build
