"""Sharing tasks among as many threads as torch has."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch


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


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256)
