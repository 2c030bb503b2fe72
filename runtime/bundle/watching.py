"""Noticing, token by token, that a file of weights has been written over in place.

A file's times move before its bytes do. So if they are as they were after a token has been
computed, it came from the right weights. If not, the contents decide, since `touch` and `chmod`
move them too. On Windows there is nothing to watch, since a file that we read cannot be written to.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..jit.native import call, native, words
from ..system.errors import BundleChanged
from ..system.tensor_files import OpenFile
from . import bus_errors

_SETTLE_SECONDS = 1  # for the write that moved the times to have landed

# A row of words for each file. The last field has room for any system's `struct stat`.
_DESCRIPTOR, _FAULTED, _STATUS, _ROW = 0, 1, 2, 32
_FSTAT = None if sys.platform == "win32" else getattr(ctypes.CDLL(None), "fstat", None)


@native(int, int, int)
def _stat_all(fstat: int, rows: int, count: int) -> None:
    """With `os.fstat`, this would take a few percent of a small model's token."""
    for row in range(rows, rows + 8 * _ROW * count, 8 * _ROW):
        call(fstat, (words(row, _ROW)[_DESCRIPTOR], row + 8 * _STATUS))


@dataclass
class Watched:
    file: OpenFile
    is_intact: Callable[[], bool]  # reads all of it
    memory: np.ndarray | None = None  # where it is mapped

    def __post_init__(self) -> None:
        self._status, self._moved_at = self.file.status, -np.inf

    @property
    def is_settled(self) -> bool:
        return self._moved_at == -np.inf

    def trouble(self) -> str | None:
        before, now, clock = self._status, os.fstat(self.file.descriptor), time.monotonic()
        if now.st_size < self.file.status.st_size:
            return "cut short"
        # `cp -p` puts the first time back, but not the second, which deleting also moves.
        if now.st_mtime_ns != before.st_mtime_ns or (
            now.st_ctime_ns != before.st_ctime_ns and now.st_nlink
        ):
            self._status, self._moved_at = now, clock
        elif self.is_settled:
            return None
        elif clock > self._moved_at + _SETTLE_SECONDS:
            self._moved_at = -np.inf
        return None if self.is_intact() else "written over"


class Watch:
    """While it lives, reading what has been cut from these files' mappings gives zeros."""

    def __init__(self, watched: Sequence[Watched], remedy: str) -> None:
        watched = () if sys.platform == "win32" else watched
        self._watched, self._remedy = watched, remedy
        self._rows = np.zeros((len(watched), _ROW), np.int64)
        self._rows[:, _DESCRIPTOR] = [each.file.descriptor for each in watched]
        for each, row in zip(watched, self._rows, strict=True):
            if each.memory is not None:
                bus_errors.survive(self, each.memory, flag=row[_FAULTED:])
        fstat = _FSTAT and ctypes.cast(_FSTAT, ctypes.c_void_p).value
        self._arguments = (fstat, self._rows.ctypes.data, len(watched)) if fstat else None
        self._trusted: bytes | None = None  # the rows, as they were when all was last well
        self._refusal = ""

    def check(self) -> None:
        """Once this has raised, it always does: what was computed meanwhile may be cached."""
        rows = None
        if self._arguments:
            _stat_all.run(*self._arguments)
            if (rows := self._rows.tobytes()) == self._trusted:
                return
        self._trusted, self._refusal = None, self._refusal or self._look_closely()
        if self._refusal:
            raise BundleChanged(self._refusal)
        if all(each.is_settled for each in self._watched):
            self._trusted = rows

    def _look_closely(self) -> str:
        for each, row in zip(self._watched, self._rows, strict=True):
            try:
                trouble = None if row[_FAULTED] else each.trouble()
            except OSError as error:
                trouble = f"lost ({error.strerror})"
            if row[_FAULTED]:
                trouble = "cut short or lost"
            if trouble:
                return f"{each.file.path} was {trouble} while in use. {self._remedy}"
        return ""
