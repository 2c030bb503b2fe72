"""Surviving the SIGBUS that comes of reading a mapped file which has been cut short.

The handler raises a flag, and puts zeros in place of the mapping. The kernel that was reading then
runs to its end, and its caller throws the result away. Any other SIGBUS goes where it went before.
Windows needs none of this, since it does not let a mapped file be cut.
"""

import ctypes
import mmap
import signal
import sys
import threading
import weakref
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from ..jit.native import call, integers, native, words
from ..jit.simd import I64

_IS_KNOWN = sys.platform in ("linux", "darwin") and sys.maxsize > 2**32
# Word offsets of sa_flags and si_addr, and SA_SIGINFO where it lies in its word.
_FLAGS, _ADDRESS, _SA_SIGINFO = (1, 3, 0x40 << 32) if sys.platform == "darwin" else (17, 2, 4)
_ZEROS = 0x10 | mmap.MAP_PRIVATE | mmap.MAP_ANON if _IS_KNOWN else 0  # the first is MAP_FIXED
_PROT_READ, _SI_CODE, _ACTION_WORDS = 1, 2, 32

# What the handler reads: three C functions, the action that it replaced, and a row for each
# mapping with its start, its length (zero in a free row) and the address of its flag.
_MMAP, _SIGACTION, _RAISE, _PREVIOUS = range(4)
_ROWS, _MOST_MAPPINGS = _PREVIOUS + _ACTION_WORDS, 8192
_WORDS = _ROWS + 3 * _MOST_MAPPINGS
_SYMBOL = "hotcold_bus_errors"
_table, _lock = np.zeros(_WORDS, np.int64), threading.Lock()


@intrinsic
def _table_address(_: Any) -> Any:
    """By name, because the compiled handler is cached and the address differs in each run."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.ptrtoint(ir.GlobalVariable(builder.module, I64, _SYMBOL), I64)

    return types.int64(), build


@native(int, int, int)
def _handle(number: int, details: int, context: int) -> None:
    origin = _table_address()
    table, address = words(origin, _WORDS), words(details, _ADDRESS + 1)[_ADDRESS]
    for row in range(_ROWS, _WORDS, 3):
        start, length = table[row], table[row + 1]
        if start <= address < start + length:
            words(table[row + 2], 1)[0] = 1
            call(table[_MMAP], (start, length, _PROT_READ, _ZEROS, -1, 0))
            return
    call(table[_SIGACTION], (number, origin + 8 * _PREVIOUS, 0))
    if integers(details, _SI_CODE + 1)[_SI_CODE] <= 0:  # it was sent, so it will not come again
        call(table[_RAISE], (number,))


def _install() -> None:
    libc, action = ctypes.CDLL(None), np.zeros(_ACTION_WORDS, np.int64)
    binding.add_symbol(_SYMBOL, _table.ctypes.data)
    action[0], action[_FLAGS] = _handle.address, _SA_SIGINFO
    for offset, name in ((_MMAP, "mmap"), (_SIGACTION, "sigaction"), (_RAISE, "raise")):
        _table[offset] = ctypes.cast(libc[name], ctypes.c_void_p).value or 0
    libc.sigaction(signal.SIGBUS, action.ctypes, _table[_PREVIOUS:].ctypes)


def survive(owner: object, memory: np.ndarray, flag: np.ndarray) -> None:
    """While `owner` lives, a fault in `memory`, which is a whole mapping, sets `flag[0]`."""
    if not _IS_KNOWN:
        return
    with _lock:
        if not _table[_MMAP]:
            _install()
        rows = _table[_ROWS:].reshape(-1, 3)
        for free in np.flatnonzero(rows[:, 1] == 0)[:1]:
            rows[free, ::2] = memory.ctypes.data, flag.ctypes.data
            rows[free, 1] = memory.nbytes
            weakref.finalize(owner, _forget, rows[free], memory, flag).atexit = False


def _forget(row: np.ndarray, *kept_until_now: np.ndarray) -> None:
    row[1] = 0
