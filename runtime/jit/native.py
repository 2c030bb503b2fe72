"""Compiling functions with Numba, caching them, and calling them by address.

A native function takes up to twelve words: integers, addresses or records (passed by address).
Calling by address keeps each one a separate small compilation, made only if a model needs it.
"""

import ctypes
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from ..system.files import cache_root
from ..system.progress import notify
from .simd import I64
from .target import FEATURES

WORDS = 12
_OPTIONS = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},  # not nnan: a NaN must reach the logits
    "error_model": "numpy",
}

# Inlined, since a call would reach one copy in the process that compiles and another in those that
# load the cache, and LLVM groups each copy's sums differently.
helper: Callable[[Any], Any] = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS
)
_SOURCES = (
    "jit/*.py",
    "backends/cpu/*.py",
    "backends/disk/reading.py",
    "model/formats.py",
    "model/batch.py",
    "model/blocks.py",
    "model/kv.py",
    "model/mixers.py",
)


@cache
def cache_folder() -> Path | None:
    """Named by the kernels' sources, since Numba checks only a function's own file for changes."""
    runtime = Path(__file__).parent.parent
    sources = sorted(source for pattern in _SOURCES for source in runtime.glob(pattern))
    versions = f"{numba.__version__} {sorted(FEATURES)}".encode()
    digest = hashlib.sha256(versions.join(source.read_bytes() for source in sources)).hexdigest()
    folder = cache_root() / "kernels" / digest[:16]
    if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir can raise PermissionError
        notify("Compiling kernels for this processor. They are cached for next time.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        notify(f"Cannot write to {folder}. Set HOTCOLD_CACHE to a folder that can keep them.")
        return None
    return folder


class Native:
    """A function that is compiled, or loaded from the cache, when it is first needed."""

    def __init__(
        self, function: Callable[..., None], parameters: tuple[Any, ...], as_written: bool = False
    ) -> None:
        """With `as_written`, LLVM may not regroup its sums, as it would by a loop's length."""
        self.function, self.parameters = function, parameters
        self.options = _OPTIONS | {"fastmath": False} if as_written else _OPTIONS

    @cached_property
    @global_compiler_lock  # the cache's folder is set for the whole process
    def _compiled(self) -> Any:
        kinds = [types.int64 if kind is int else numba.from_dtype(kind) for kind in self.parameters]
        folder, users_folder = cache_folder(), numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder or users_folder)
        build = numba.cfunc(types.void(*kinds), cache=bool(folder), **self.options)
        try:
            return build(self.function)
        except (EOFError, pickle.UnpicklingError):  # a cache file was cut short
            for file in folder.rglob("*.nb[ci]") if folder else ():
                file.unlink(missing_ok=True)
            return build(self.function)
        finally:
            numba.config.CACHE_DIR = users_folder

    @cached_property
    def address(self) -> int:
        return self._compiled.address

    @cached_property
    def run(self) -> Callable[..., None]:
        """Call from Python, without the GIL. Records are given by address."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.parameters))(self.address)


def native(*parameters: type[int] | np.dtype) -> Callable[[Callable[..., None]], Native]:
    return lambda function: Native(function, parameters)


def words_of(builder: ir.IRBuilder, values: ir.Value) -> list[ir.Value]:
    found = []
    for value in cgutils.unpack_tuple(builder, values):
        if isinstance(value.type, ir.PointerType):
            found.append(builder.ptrtoint(value, I64))
        else:
            found.append(builder.zext(value, I64) if value.type.width < 64 else value)
    return found


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the native function at an address with a tuple of arguments."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        passed = words_of(builder, values[1])
        passed += [I64(0)] * (WORDS - len(passed))  # the callee ignores those it does not take
        kind = ir.FunctionType(ir.VoidType(), [I64] * WORDS)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), passed)

    return types.void(types.int64, arguments), build


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), build


@helper
def floats(address: int, count: int) -> np.ndarray:
    return numba.carray(_pointer(address), count, np.float32)


@helper
def words(address: int, count: int) -> np.ndarray:
    return numba.carray(_pointer(address), count, np.int64)


@helper
def integers(address: int, count: int) -> np.ndarray:
    return numba.carray(_pointer(address), count, np.int32)


@helper
def octets(address: int, count: int) -> np.ndarray:
    return numba.carray(_pointer(address), count, np.uint8)
