"""A card's own limits, measured with its maker's routines and none of our kernels."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from . import driver

_MOST_COPIED = 2**30  # far more than any card's cache
_ROUNDS, _QUEUED = 3, 8


def copy_bandwidth(gpu: int, size: int) -> float:
    """Bytes read and written each second, between two buffers of at most that size."""
    cupy, size = driver.load().cupy, min(size, _MOST_COPIED)
    cupy.cuda.Device(gpu).use()
    stream, source, target = cupy.cuda.Stream(non_blocking=True), *_buffers(cupy, 2, size)
    seconds = _best(
        cupy, gpu, lambda: target.data.copy_from_device_async(source.data, size, stream)
    )
    return 2 * size / seconds


def half_product_rate(gpu: int, side: int) -> float:
    """Multiply-adds each second, for square float16 matrices. Zeros would flatter it."""
    cupy = driver.load().cupy
    cupy.cuda.Device(gpu).use()
    stream = cupy.cuda.Stream(non_blocking=True)
    matrices = [own.view(np.float16).reshape(side, side) for own in _buffers(cupy, 3, 2 * side**2)]
    values = np.random.default_rng(0).standard_normal((side, side), np.float32).astype(np.float16)
    for matrix in matrices:
        matrix.set(values, stream=stream)
    stream.synchronize()
    return side**3 / _best(cupy, gpu, lambda: cupy.matmul(*matrices[:2], out=matrices[2]))


def _buffers(cupy: Any, count: int, size: int) -> list[Any]:
    return [cupy.empty(size, np.uint8) for _ in range(count)]


def _best(cupy: Any, gpu: int, queue: Callable[[], object]) -> float:
    """The seconds for one, in the best round. The first also wakes the card's clocks."""
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        for _ in range(_QUEUED):
            queue()
        cupy.cuda.Device(gpu).synchronize()
        times.append((time.perf_counter() - start) / _QUEUED)
    return min(times)
