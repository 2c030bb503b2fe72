"""A file that is read past the page cache, many pieces at a time."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np

from ...solver.spill import SECTOR
from . import linux_aio
from .errors import BundleChanged, HotcoldError
from .tensor_files import OpenFile

if sys.platform == "win32":
    from . import windows

PAGE = 4096  # the coarsest alignment that direct reads need
REMEDY = "Load the bundle again to rebuild it."
_LONGEST_READ = 2**20
_THREADS = 16


def page_aligned(size: int) -> np.ndarray:
    memory = np.zeros(size + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size]


def merged(starts: np.ndarray, size: int, gap: float, block: int) -> np.ndarray:
    """Reads [offset, length] of whole blocks that cover `size` bytes from each rising start."""
    if not len(starts):
        return np.zeros((0, 2), np.int64)
    begins, ends = starts // block * block, -(-(starts + size) // block) * block
    # Long reads are cut, so that several are under way at once.
    apart = (begins[1:] - ends[:-1] > gap) | (np.diff(starts // _LONGEST_READ) > 0)
    begins, ends = begins[np.append(True, apart)], ends[np.append(apart, True)]
    return np.stack([begins, ends - begins], 1).astype(np.int64)


class Reader:
    """Issues reads together, since a disk is several times faster with a deep queue."""

    def __init__(self) -> None:
        self.queue = linux_aio.open_queue()
        self.threads = ThreadPoolExecutor(_THREADS, "hotcold-read")

    def read(self, file: "DirectFile", reads: np.ndarray, buffer: np.ndarray, base: int) -> None:
        """The file's byte `base` belongs at the start of `buffer`."""
        try:
            if self.queue and file.direct:
                done = self.queue.read(file.descriptor, reads, buffer.ctypes.data - base)
                reads = reads[done != reads[:, 1]]  # a second try finds out why

            def read_share(share: np.ndarray) -> None:
                for offset, length in share.tolist():
                    file.read_into(buffer[offset - base :][:length], offset)

            shares = (reads[first::_THREADS] for first in range(min(_THREADS, len(reads))))
            for task in wait([self.threads.submit(read_share, share) for share in shares]).done:
                task.result()
        except OSError as error:
            raise file.unreadable(error.strerror) from None


class DirectFile(OpenFile):
    """Its size must be a whole number of pages."""

    def __init__(self, path: Path, alignment: int = PAGE) -> None:
        """Reads will start and end on multiples of `alignment`."""
        descriptor, self.block, self.direct = _open(path, alignment)
        super().__init__(path, descriptor)

    def read_into(self, target: np.ndarray, offset: int) -> None:
        start, length = offset, len(target)
        while len(target):
            if not (count := _read_at(self.descriptor, target, offset)) or count % self.block:
                raise self.cut_short()
            target, offset = target[count:], offset + count
        if not self.direct and sys.platform == "linux":  # or the page cache would keep it
            os.posix_fadvise(self.descriptor, start, length, os.POSIX_FADV_DONTNEED)

    def cut_short(self) -> HotcoldError:
        return BundleChanged(f"{self.path} was cut short while in use. {REMEDY}")

    def unreadable(self, reason: str | None) -> HotcoldError:
        return HotcoldError(
            f"Cannot read {self.path} ({reason}). Check the disk, or set HOTCOLD_DISK to a folder "
            "on another."
        )


def _read_at(descriptor: int, target: np.ndarray, offset: int) -> int:
    if sys.platform == "win32":
        return windows.read_at(descriptor, target, offset)
    return os.preadv(descriptor, [target.data], offset)


def _open_as(path: Path, direct: bool) -> int:
    if sys.platform == "win32":
        return windows.open_to_read(path, windows.OVERLAPPED | windows.NO_BUFFERING * direct)
    return os.open(path, os.O_RDONLY | (os.O_DIRECT if direct else 0))


def _open(path: Path, alignment: int) -> tuple[int, int, bool]:
    """A descriptor, the block that its reads must be aligned to, and whether they are direct."""
    blocks = [block for block in (SECTOR, PAGE) if not alignment % block]
    for block in blocks if sys.platform == "win32" or hasattr(os, "O_DIRECT") else ():
        descriptor = None
        try:
            descriptor = _open_as(path, direct=True)
            _read_at(descriptor, page_aligned(2 * block)[block:], block)
            return descriptor, block, True
        except OSError as error:
            if descriptor is not None:
                os.close(descriptor)
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    descriptor = _open_as(path, direct=False)
    with suppress(OSError):
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
            return descriptor, SECTOR, True
        if sys.platform == "linux":
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    return descriptor, SECTOR, False
