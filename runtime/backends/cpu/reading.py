"""Reads memory as fast as the kernels could, to measure the limit on decoding."""

from collections.abc import Callable

import numpy as np

from ...jit.native import call, native
from .kernels import kernel
from .pool import Pool, run_tasks

_TASK_BYTES = 2**22


@native(int, int, int, int, int)
def _read_task(task: int, thread: int, stream: int, memory: int, sinks: int) -> None:
    call(stream, (memory + task * _TASK_BYTES, _TASK_BYTES, sinks + 128 * thread))


@native(int, int, int, int, int, int)
def _read_all(pool: int, task: int, count: int, stream: int, memory: int, sinks: int) -> None:
    run_tasks(pool, task, count, (stream, memory, sinks))


def read_memory(threads: int) -> Callable[[np.ndarray], int]:
    """A function that reads most of an array of bytes, and returns how many."""
    pool, sinks = Pool(threads), np.zeros((threads, 128), np.uint8)
    run, task, stream = _read_all.run, _read_task.address, kernel("stream").address

    def read(memory: np.ndarray) -> int:
        count = memory.nbytes // _TASK_BYTES
        pool.wake()
        run(pool.address, task, count, stream, memory.ctypes.data, sinks.ctypes.data)
        return count * _TASK_BYTES

    return read
