"""Measures the disk that cold neurons are read from."""

import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np

from ...solver.hardware import MIB, Disk
from .direct_files import PAGE, DirectFile, Reader, merged, page_aligned
from .disk_folder import cannot_write, disk_folder
from .errors import HotcoldError
from .files import Record, read_json, write_json
from .progress import notify

_FILE_BYTES, _BUFFER_BYTES = 128 * MIB, 32 * MIB
_SMALL_READ, _SMALL_SHARE = 7000, 0.08  # a neuron of a 7B model, and how many are read


class _Measured(Record, frozen=True, kw_only=True):
    version: int = 1
    disk: Disk


def disk_speed(afresh: bool = False) -> Disk:
    """Measured once, and then kept."""
    path = disk_folder() / "hotcold-speed.json"
    if not afresh:
        with suppress(HotcoldError, OSError):
            return read_json(path, _Measured, 1, "").disk
    notify("Measuring the disk.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as scratch:
            disk = _measure(Path(scratch) / "sample")
        write_json(path, _Measured(disk=disk))
    except OSError as error:
        raise cannot_write(error.strerror) from None
    return disk


def _measure(path: Path) -> Disk:
    random = np.random.default_rng(0)
    with path.open("wb") as sample:
        for _ in range(_FILE_BYTES // MIB):
            sample.write(random.bytes(MIB))  # which no disk can compress
        sample.flush()
        os.fsync(sample.fileno())
    file, reader, buffer = DirectFile(path), Reader(), page_aligned(_BUFFER_BYTES)

    def timed(reads: np.ndarray, base: int) -> tuple[float, int, int]:
        start = time.perf_counter()
        reader.read(file, reads + np.array([base, 0]), buffer, base)
        return time.perf_counter() - start, len(reads), int(reads[:, 1].sum())

    def scattered() -> np.ndarray:
        chosen = random.random(_BUFFER_BYTES // _SMALL_READ) < _SMALL_SHARE
        return merged(_SMALL_READ * np.flatnonzero(chosen), _SMALL_READ, 0, file.block)

    bases = [*range(0, _FILE_BYTES, _BUFFER_BYTES)] * 3
    whole = merged(np.arange(0, _BUFFER_BYTES, PAGE), PAGE, 0, file.block)
    rate = median(size / seconds for seconds, _, size in (timed(whole, base) for base in bases))
    small = [timed(scattered(), base) for base in bases]
    file.close()  # or Windows could not delete it
    extra = median((seconds - size / rate) / count for seconds, count, size in small)
    return Disk(max(1e6, rate), min(1, max(0, extra)))
