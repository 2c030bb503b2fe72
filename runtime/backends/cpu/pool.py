"""Threads that share out numbered tasks.

A token takes a few hundred parallel steps, so helpers spin between them. Tasks are claimed, not
assigned: a helper that is asleep or descheduled holds nobody up. Numba's own threads would wait
for it, cost microseconds a step, and need an OpenMP that not every system has.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ...jit.native import WORDS, call, helper, native, words_of
from ...jit.simd import I64, Code
from ...jit.target import X86

_ARGUMENTS = WORDS - 2  # a task first takes its number and its thread's
_IDLE_SPINS = 300_000 if X86 else 5_000_000  # some milliseconds; only x86 pauses in each

# Word offsets in the shared state. The two counters have a cache line each.
_UNCLAIMED, _FINISHED, _DRY, _FUNCTION, _COUNT, _FIRST_ARGUMENT = 0, 16, 32, 33, 34, 35
_STATE_WORDS = _FIRST_ARGUMENT + _ARGUMENTS


def _word(builder: ir.IRBuilder, pool: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(builder.inttoptr(pool, I64.as_pointer()), [offset])


@intrinsic
def _load(_: Any, pool: Any, offset: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load_atomic(_word(builder, *values), "acquire", 8)

    return types.int64(types.int64, types.int64), build


@intrinsic
def _store(_: Any, pool: Any, offset: Any, words: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        first = _word(builder, *values[:2])
        for index, word in enumerate(words_of(builder, values[2])):
            builder.store_atomic(word, builder.gep(first, [I64(index)]), "release", 8)

    return types.void(types.int64, types.int64, words), build


@intrinsic
def _fetch_add(_: Any, pool: Any, offset: Any, amount: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw("add", _word(builder, *values[:2]), values[2], "acq_rel")

    return types.int64(types.int64, types.int64, types.int64), build


@intrinsic
def _arguments(_: Any, pool: Any) -> Any:
    kind = types.UniTuple(types.int64, _ARGUMENTS)

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        first = _word(builder, values[0], I64(_FIRST_ARGUMENT))
        words = [builder.load(builder.gep(first, [I64(index)])) for index in range(_ARGUMENTS)]
        return context.make_tuple(builder, kind, words)

    return kind(types.int64), build


@intrinsic
def _pause(_: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        if X86:
            Code(builder).call("llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), build


@helper
def _try_task(pool: int, thread: int) -> bool:
    if _load(pool, _UNCLAIMED) <= 0:
        return False
    ticket = _fetch_add(pool, _UNCLAIMED, -1)
    if ticket <= 0:
        return False
    # The job cannot change while this task is unfinished, so it is safe to read now.
    task = _load(pool, _COUNT) - ticket
    call(_load(pool, _FUNCTION), (task, thread) + _arguments(pool))
    _fetch_add(pool, _FINISHED, 1)
    return True


@helper
def run_tasks(pool: int, function: int, count: int, arguments: tuple) -> None:
    """Call function(task, thread, *arguments) for every task below `count`, and wait."""
    if count == 1:  # which is not worth disturbing the helpers for
        call(function, (0, 0) + arguments)
        return
    if _load(pool, _DRY):
        return
    _store(pool, _FUNCTION, (function, count))
    _store(pool, _FIRST_ARGUMENT, arguments)
    _store(pool, _FINISHED, (0,))
    _store(pool, _UNCLAIMED, (count,))
    while _try_task(pool, 0):
        pass
    while _load(pool, _FINISHED) < count:
        _pause()


@native(int, int)
def _help_until_idle(pool: int, thread: int) -> None:
    idle = 0
    while idle < _IDLE_SPINS:
        if _try_task(pool, thread) or _load(pool, _FINISHED) < _load(pool, _COUNT):
            idle = 0  # another job usually follows, however long this one's last task takes
        idle += 1
        _pause()


class _Helper(threading.Thread):
    def __init__(self, state: np.ndarray, number: int) -> None:
        super().__init__(name=f"hotcold-{number}", daemon=True)
        self.state, self.number, self.help = state, number, _help_until_idle.run
        self.wanted = threading.Event()
        self.stopping = False
        self.start()

    def run(self) -> None:
        while not self.stopping:
            self.wanted.wait()
            if not self.stopping:
                self.help(self.state.ctypes.data, self.number)
                self.wanted.clear()


def _stop(helpers: list[_Helper]) -> None:
    for thread in helpers:
        thread.stopping = True
        thread.wanted.set()
    for thread in helpers:
        if thread is not threading.current_thread():
            thread.join()


class Pool:
    """The calling thread and `threads - 1` helpers. One caller at a time."""

    def __init__(self, threads: int) -> None:
        self._state = np.zeros(_STATE_WORDS, np.int64)
        self.address: int = self._state.ctypes.data
        self._helpers = [_Helper(self._state, number) for number in range(1, threads)]
        weakref.finalize(self, _stop, self._helpers)

    @contextmanager
    def dry(self) -> Iterator[None]:
        """Leaves out all parallel work, so that the rest can be timed."""
        self._state[_DRY] = 1
        try:
            yield
        finally:
            self._state[_DRY] = 0

    def wake(self) -> None:
        for thread in self._helpers:
            if not thread.wanted.is_set():
                thread.wanted.set()
