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

from ...jit.atomics import fetch_add, load, pause, store, word_at
from ...jit.native import WORDS, call, helper, native
from ...jit.simd import I64
from ...jit.target import X86
from .records import Structure

_ARGUMENTS = WORDS - 2  # a task first takes its number and its thread's
_IDLE_SPINS = 300_000 if X86 else 5_000_000  # some milliseconds; only x86 pauses in each

# Word offsets in the shared state. The two counters have a cache line each.
_UNCLAIMED, _FINISHED, _DRY, _FUNCTION, _COUNT, _FIRST_ARGUMENT = 0, 16, 32, 35, 36, 37
_CHORE, _CHORE_ARGUMENT = 33, 34
_STATE_WORDS = _FIRST_ARGUMENT + _ARGUMENTS


@intrinsic
def _arguments(_: Any, pool: Any) -> Any:
    kind = types.UniTuple(types.int64, _ARGUMENTS)

    def build(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        first = word_at(builder, values[0], I64(_FIRST_ARGUMENT))
        words = [builder.load(builder.gep(first, [I64(index)])) for index in range(_ARGUMENTS)]
        return context.make_tuple(builder, kind, words)

    return kind(types.int64), build


@helper
def _try_task(pool: int, thread: int) -> bool:
    if load(pool, _UNCLAIMED) <= 0:
        return False
    ticket = fetch_add(pool, _UNCLAIMED, -1)
    if ticket <= 0:
        return False
    # The job cannot change while this task is unfinished, so it is safe to read now.
    task = load(pool, _COUNT) - ticket
    call(load(pool, _FUNCTION), (task, thread) + _arguments(pool))
    fetch_add(pool, _FINISHED, 1)
    return True


@helper
def run_tasks(pool: int, function: int, count: int, arguments: tuple) -> None:
    """Call function(task, thread, *arguments) for every task below `count`, and wait."""
    if count == 1:  # which is not worth disturbing the helpers for
        call(function, (0, 0) + arguments)
        return
    if load(pool, _DRY):
        return
    store(pool, _FUNCTION, (function, count))
    store(pool, _FIRST_ARGUMENT, arguments)
    store(pool, _FINISHED, (0,))
    store(pool, _UNCLAIMED, (count,))
    if load(pool, _CHORE):
        call(load(pool, _CHORE), (load(pool, _CHORE_ARGUMENT),))
    while _try_task(pool, 0):
        pass
    while load(pool, _FINISHED) < count:
        pause()


@native(int, int)
def _help_until_idle(pool: int, thread: int) -> None:
    idle = 0
    while idle < _IDLE_SPINS:
        if _try_task(pool, thread) or load(pool, _FINISHED) < load(pool, _COUNT):
            idle = 0  # another job usually follows, however long this one's last task takes
        idle += 1
        pause()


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
        self.threads = threads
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

    def set_chore(self, function: int, record: Structure) -> None:
        """The caller runs this at each parallel step, while the helpers start on the tasks."""
        self._chore = record
        self._state[[_CHORE, _CHORE_ARGUMENT]] = function, record.address

    def wake(self) -> None:
        for thread in self._helpers:
            if not thread.wanted.is_set():
                thread.wanted.set()
