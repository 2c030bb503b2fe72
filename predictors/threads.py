"""Sharing tasks among as many threads as torch has."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


def share(work: Callable[[Iterator[int]], None], tasks: range) -> None:
    """Each thread takes the next task when it is free, so little waits for a busy core."""
    remaining, helpers = iter(tasks), min(torch.get_num_threads(), len(tasks)) - 1
    others = [_pool().submit(work, remaining) for _ in range(helpers)]
    try:
        work(remaining)
    finally:  # even on Ctrl-C, since they write to the caller's memory
        list(remaining)
        wait(others)
    for other in others:
        other.result()


def side_by_side(
    function: Callable[[T], R], items: Sequence[T], most: int
) -> Generator[R, None, None]:
    """In order, with so many at once, which divide torch's threads. Small operations gain little
    from several threads, and stall whenever one of those loses its core."""
    threads, gradients = torch.get_num_threads(), torch.is_grad_enabled()
    if (lanes := min(most, threads, len(items))) <= 1:
        yield from map(function, items)
        return

    def begin() -> None:
        torch.get_num_threads()  # a thread's first call would undo the next line
        torch.set_num_threads(threads // lanes)
        torch.set_grad_enabled(gradients)

    pool = ThreadPoolExecutor(lanes, initializer=begin)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256)
