"""Turns the emitted vector code into native functions."""

from functools import cache
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...jit.native import WORDS, Native, words_of
from ...jit.simd import Code, Value
from ...model.formats import Format
from ...model.kv import Kv
from .groups import pack_input
from .heads import HeadKernels
from .query_tiles import advance_softmax, multiply_tile
from .rows import RowKernels, stream

_PLAIN: dict[str, Any] = {
    f.__name__: f for f in (pack_input, stream, multiply_tile, advance_softmax)
}


def emit(label: str, code: Code, words: list[Value]) -> None:
    """The body of a kernel. A label is its name, its format, and for a head's the width."""
    name, format, *width = cast(Any, label.split())
    if name in _PLAIN:
        _PLAIN[name](code, *words[: _PLAIN[name].__code__.co_argcount - 1])
    elif width:
        method = getattr(HeadKernels(code, format, int(width[0])), name)
        method(*words[: method.__code__.co_argcount - 1])
    else:
        method = getattr(RowKernels(code, format, *words[:3]), name)
        method(*words[3 : 2 + method.__code__.co_argcount])


@intrinsic(prefer_literal=True)
def _emit(_: Any, label: Any, arguments: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        code = Code(builder)
        emit(label.literal_value, code, [Value(code, w) for w in words_of(builder, values[1])])

    return types.void(label, arguments), build


def kernel(name: str, format: Format = "f16") -> Native:
    """One of the plain kernels, or a method of RowKernels after its base, stride and blocks."""
    return _compile(f"{name} {format}")


def head_kernel(name: str, format: Kv, width: int) -> Native:
    """A method of HeadKernels."""
    return _compile(f"{name} {format} {width}")


@cache
def _compile(label: str) -> Native:
    def entry(
        a: int,
        b: int,
        c: int,
        d: int,
        e: int,
        f: int,
        g: int,
        h: int,
        i: int,
        j: int,
        k: int,
        m: int,
    ) -> None:
        _emit(label, (a, b, c, d, e, f, g, h, i, j, k, m))

    entry.__qualname__ = label.replace(
        " ", "_"
    )  # Numba names the symbol and the cache file after it
    return Native(entry, (int,) * WORDS, as_written=True)
