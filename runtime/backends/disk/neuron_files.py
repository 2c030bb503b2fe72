"""Copies of a bundle's FFNs with each neuron's rows side by side, so that it costs one read."""

import os
import shutil
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from ....solver.spill import Section
from ...bundle.manifest import part_file
from ...bundle.reader import Bundle
from ...bundle.watching import Watch, Watched
from ...model.blocks import SEGMENT
from ...placement.budget import show_size
from ...system.direct_files import PAGE, REMEDY, DirectFile, page_aligned
from ...system.disk_folder import cannot_write, disk_folder
from ...system.files import atomic
from ...system.progress import notify, track

VERSION = 2
_NEURONS_AT_ONCE = 1024

PartSection = tuple[str, Section]


def stored_matrices(gated: bool, section: Section) -> list[str]:
    return ["gate"] * section.gates + (["up"] * gated + ["down"]) * section.others


class _Copy:
    """A time of modification that comes from its name marks it as not written to since."""

    def __init__(self, bundle: Bundle, part: str, section: Section) -> None:
        matrices = stored_matrices(bundle.spec.ffn(part).gated, section)
        self.name, self.source = part_file(part), bundle.mapped[part]
        self.matrices = [self.source.tensors[f"{SEGMENT}.{each}.weight"] for each in matrices]
        digest = bundle.manifest.files[self.name].sha256[:32]
        self.padding = section.stride - section.record_bytes
        size = len(section.units(range(len(self.matrices[0])))) * section.unit_bytes
        self.size = -(-size // PAGE) * PAGE
        layout = f"{'-'.join(matrices)}.{section.group}x{section.stride}"
        self.path = disk_folder() / f"{digest}.{layout}.v{VERSION}"
        self.mark = 10**9 + 2 * (zlib.crc32(self.path.name.encode()) % 10**8)  # even, for FAT

    def is_whole(self) -> bool:
        if not self.path.is_file() or (status := self.path.stat()).st_size != self.size:
            return False
        if status.st_mtime == self.mark:
            return True
        if whole := self.matches(DirectFile(self.path)):
            self._set_mark(self.path)
        return whole

    def matches(self, file: DirectFile) -> bool:
        offset = 0
        for piece in self._pieces():
            skipped = offset % PAGE
            pages = page_aligned(-(-(skipped + len(piece)) // PAGE) * PAGE)
            file.read_into(pages, offset - skipped)
            if not np.array_equal(pages[skipped:][: len(piece)], piece):
                return False
            offset += len(piece)
        return True

    def write(self, bundle: Bundle) -> None:
        bundle.verify([self.name])  # or damage would outlive a fresh copy
        with atomic(self.path) as unfinished:
            with unfinished.open("wb") as file:
                file.writelines(piece.data for piece in self._pieces())
                file.write(bytes(self.size - file.tell()))
            bundle.check_unchanged()
            self._set_mark(unfinished)

    def _pieces(self) -> Iterator[np.ndarray]:
        for first in range(0, len(self.matrices[0]), _NEURONS_AT_ONCE):
            rows = slice(first, first + _NEURONS_AT_ONCE)
            records = np.concatenate([matrix[rows] for matrix in self.matrices], 1)
            yield np.pad(records, ((0, 0), (0, self.padding))).ravel()
        self.source.release()

    def _set_mark(self, path: Path) -> None:
        with suppress(OSError):  # without it, each load compares the file
            os.utime(path, (time.time(), self.mark))


def provide(bundle: Bundle, wanted: list[PartSection]) -> dict[PartSection, DirectFile]:
    """A file for each. Writes those that are not yet whole."""
    copies = {key: _Copy(bundle, *key) for key in wanted}
    try:
        if missing := [copy for copy in copies.values() if not copy.is_whole()]:
            disk_folder().mkdir(parents=True, exist_ok=True)
            with FileLock(disk_folder() / ".hotcold-lock"):
                missing = [copy for copy in missing if not copy.is_whole()]  # after another's turn
                _check_room(sum(copy.size for copy in missing))
                for copy in track(missing, "Copying neurons for the disk tier"):
                    copy.write(bundle)
    except OSError as error:
        raise cannot_write(error.strerror) from None
    files = {key: DirectFile(copy.path, key[1].unit_bytes) for key, copy in copies.items()}
    watched = [Watched(file, partial(copies[key].matches, file)) for key, file in files.items()]
    bundle.watches.append(Watch(watched, REMEDY))
    return files


def _check_room(size: int) -> None:
    if size > (free := shutil.disk_usage(disk_folder()).free):
        raise cannot_write(f"it needs {show_size(size)}, and {show_size(free)} is free")
    notify(f"Keeping {show_size(size)} of neurons in {disk_folder()}, for next time too.")
