"""Keeping other hotcolds out of a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import HotcoldError

LOCK = ".hotcold.lock"


@contextmanager
def exclusive(folder: Path, doing: str) -> Iterator[None]:
    """`doing` is what another that holds the lock is said to be doing."""
    lock = FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise HotcoldError(f"Another hotcold is {doing}. Wait for it to finish.") from None
    try:
        yield
    finally:
        lock.release()
