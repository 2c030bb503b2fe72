"""Where the prompt cache keeps its entries. A tier is bounded, and drops the least lately used."""

import os
import re
import shutil
import stat
import struct
import tempfile
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import safetensors.numpy

from ...solver.hardware import GIB
from ..model.cache import Arrays
from ..system.errors import HotcoldError
from ..system.progress import notify

VERSION = 1
_MAGIC = b"hotcold prompts\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}sII")  # then the version, and a checksum
# Any version's entries, whole or still being written. No other file is counted or deleted.
_OURS = re.compile(r"(\d+)-([0-9a-f]{32})\.v(\d+)(\.\w+\.partial)?")
_ABANDONED_SECONDS = 600


class Key(NamedTuple):
    length: int  # of the prefix with which the entry ends
    digest: str


class Tier(Protocol):
    limit: int  # in bytes

    def contents(self) -> Collection[Key]: ...

    def get(self, key: Key) -> Arrays | None: ...

    def put(self, key: Key, arrays: Arrays, needed: Collection[Key]) -> bool:
        """Whether it could, without dropping any that are `needed`."""

    def touch(self, keys: list[Key]) -> None:
        """Count them as just used. The last go first, as they are no use without the others."""


class RamTier:
    def __init__(self, limit: int) -> None:
        self.limit, self.bytes = limit, 0
        self._entries, self._lock = OrderedDict[Key, Arrays](), threading.Lock()

    def resize(self, limit: int) -> None:
        """From any thread."""
        with self._lock:
            self.limit = limit
            self._make_room(0, ())

    def contents(self) -> Collection[Key]:
        with self._lock:
            return set(self._entries)

    def get(self, key: Key) -> Arrays | None:
        return self._entries.get(key)

    def put(self, key: Key, arrays: Arrays, needed: Collection[Key]) -> bool:
        with self._lock:
            if key not in self._entries and self._make_room(size := _bytes_of(arrays), needed):
                self._entries[key] = arrays
                self.bytes += size
            return key in self._entries

    def touch(self, keys: list[Key]) -> None:
        with self._lock:
            for key in reversed(keys):
                if key in self._entries:
                    self._entries.move_to_end(key)

    def _make_room(self, size: int, needed: Collection[Key]) -> bool:
        while self.bytes + size > self.limit:
            if (oldest := next((key for key in self._entries if key not in needed), None)) is None:
                return False
            self.bytes -= _bytes_of(self._entries.pop(oldest))
        return True


class DiskTier:
    """A file for each entry. Processes share them with no lock: a file never changes, it appears
    by being renamed, and one that has gone or that fails its checksum is a miss."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = private_folder(folder), limit
        self._has_complained = False

    def contents(self) -> Collection[Key]:
        try:
            found = [_OURS.fullmatch(path.name) for path in self.folder.iterdir()]
        except OSError:
            return ()
        return {Key(int(m[1]), m[2]) for m in found if m and int(m[3]) == VERSION and not m[4]}

    def get(self, key: Key) -> Arrays | None:
        try:
            with self._path(key).open("rb", buffering=0) as file:
                header, body = file.read(_HEADER.size), file.readall()
            if header == _header(key, body):
                return safetensors.numpy.load(body)
            self._path(key).unlink()
        except OSError:
            pass
        return None

    def put(self, key: Key, arrays: Arrays, needed: Collection[Key]) -> bool:
        body, path = safetensors.numpy.save(arrays), self._path(key)
        try:
            private_folder(self.folder.parent)  # it may have been deleted since
            if not self._make_room(_HEADER.size + len(body), set(map(self._path, needed))):
                return self._complain("there is no room")
            # Not `atomic`: this name is this process's alone, and the checksum makes up for fsync.
            descriptor, partial = tempfile.mkstemp(".partial", f"{path.name}.", self.folder)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.writelines([_header(key, body), body])
                Path(partial).replace(path)
            finally:
                Path(partial).unlink(missing_ok=True)
        except OSError as error:
            return self._complain(error.strerror)
        except HotcoldError:
            return self._complain("the folder cannot be used any more")
        return True

    def touch(self, keys: list[Key]) -> None:
        now = time.time_ns()
        for index, key in enumerate(keys):
            with suppress(OSError):
                os.utime(self._path(key), ns=(now, now - 1000 * index))

    def _path(self, key: Key) -> Path:
        return self.folder / f"{key.length}-{key.digest}.v{VERSION}"

    def _make_room(self, size: int, needed: Collection[Path]) -> bool:
        """Within the limit, and without filling the disk."""
        sizes, disk = self._sizes(), shutil.disk_usage(self.folder)
        free = disk.free - min(GIB, disk.total // 20)
        excess = size - min(self.limit - sum(sizes.values()), free)
        dispensable = [path for path in sizes if path not in needed]
        if excess > sum(sizes[path] for path in dispensable):
            return False
        for path in dispensable:
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= sizes[path]
        return True

    def _sizes(self) -> dict[Path, int]:
        """Of our files, the least lately used first. Deletes what a killed process left."""
        found, abandoned = [], time.time() - _ABANDONED_SECONDS
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):  # another process has just dropped it
                if _OURS.fullmatch(path.name) and stat.S_ISREG((status := path.lstat()).st_mode):
                    if path.suffix == ".partial" and status.st_mtime < abandoned:
                        path.unlink()
                    else:
                        found.append((status.st_mtime_ns, path, status.st_size))
        return {path: size for _, path, size in sorted(found)}

    def _complain(self, reason: str | None) -> bool:
        if not self._has_complained:
            notify(f"A prompt could not be kept in {self.folder} ({reason}). Going on without.")
        self._has_complained = True
        return False


def private_folder(parent: Path) -> Path:
    """The user's own within `parent`, which may hold anything else, and be shared with others."""
    user = os.getuid() if hasattr(os, "getuid") else None  # Windows inherits the parent's rights
    folder = parent / f"hotcold-prompts-{user or 0}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or user not in (None, status.st_uid):
            raise PermissionError(0, f"{folder.name} is a link, or another user's")
        if user is not None and status.st_mode & 0o077:
            folder.chmod(0o700)
    except OSError as error:
        raise HotcoldError(
            f"Cannot keep prompts in {parent} ({error.strerror}). "
            "Give --prompt-cache a folder that you can write to."
        ) from None
    return folder


def _header(key: Key, body: bytes) -> bytes:
    """The checksum covers the key, so that a file under another's name is a miss too."""
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(body, zlib.crc32(key.digest.encode())))


def _bytes_of(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())
