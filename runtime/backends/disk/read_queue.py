"""The reads that all layers have planned, and the two ways of carrying them out."""

import ctypes
import errno
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np

from ...jit.native import call, native, words
from ...system import linux_aio
from ...system.direct_files import DirectFile
from ..cpu.records import Structure, address_of
from . import reading
from .reading import ARRIVED, ENDED, FAILED, LOT, PLANNED, RESULT, SUBMITTED, URGENT, WAITED

if sys.platform == "win32":
    from ...system import windows

    _TICKS_PER_SECOND = windows.ticks_per_second()
else:
    _TICKS_PER_SECOND = 10**9
_THREADS = 16


class Readable(Protocol):
    file: DirectFile

    def read(self, first: int, count: int, slot: int) -> None: ...


class ReadQueue:
    def __init__(self, capacity: int, direct: bool, memories: list[np.ndarray]) -> None:
        """For at most `capacity` reads at a time, all into `memories`."""
        self.shared = np.zeros(reading.SHARED_WORDS, np.int64)
        self.reads = np.zeros((capacity, reading.READ_WORDS), np.int64)
        self.tables = weakref.WeakValueDictionary[int, Readable]()  # by address
        self._lock, self._threads = threading.Lock(), ThreadPoolExecutor(_THREADS, "hotcold-read")
        requests = np.zeros((LOT, reading.REQUEST_WORDS), np.int64)
        arrays = {
            "shared": self.shared,
            "reads": self.reads,
            "requests": requests,
            "pointers": address_of(requests) + requests.strides[0] * np.arange(LOT),
            "events": np.zeros((reading.DEPTH, reading.EVENT_WORDS), np.int64),
        }
        fields = {name: address_of(array) for name, array in arrays.items()} | _timing()
        self._aio = linux_aio.open_queue(targets=memories) if direct else None
        if self._aio:
            fields |= self._aio.for_native_code() | {"pump": reading.pump.address}
        self.record = Structure(reading.QUEUE, (arrays, self._aio), capacity=capacity, **fields)

    @property
    def planned(self) -> int:
        """How many reads there have been."""
        return int(self.shared[PLANNED])

    @property
    def waited_seconds(self) -> float:
        """Summed over the threads that compute."""
        return int(self.shared[WAITED]) / _TICKS_PER_SECOND

    def hurry(self) -> int:
        """Let all so far go before any that are planned later. Returns how many they are."""
        self.shared[URGENT] = count = self.planned
        return count

    def start(self) -> None:
        """On those just planned. With AIO, the next parallel step does that."""
        if self._aio:
            return
        numbers = range(self.shared[SUBMITTED], self.planned)
        for share in range(min(_THREADS, len(numbers))):
            self._threads.submit(self._read, numbers[share::_THREADS])
        self.shared[SUBMITTED] = numbers.stop

    def wait(self, count: int) -> None:
        """For the first so many to end, well or badly."""
        self.start()
        while self.shared[ARRIVED] < count:
            if self._aio:
                reading.pump.run(self.record.address, count)
            else:
                time.sleep(1e-5)

    def check(self) -> None:
        """Raises if any that has ended went wrong."""
        if table := int(self.shared[FAILED]):
            file, result = self.tables[table].file, int(self.shared[RESULT])
            raise file.cut_short() if result >= 0 else file.unreadable(os.strerror(-result))

    def clear(self) -> None:
        self.wait(self.planned)
        self.shared[FAILED] = 0

    def _read(self, numbers: range) -> None:
        for number in numbers:
            read = self.reads[number % len(self.reads)]
            table, first, count, slot, _ = read.tolist()
            try:
                self.tables[table].read(first, count, slot)
            except Exception as error:  # a kernel is waiting, so the read must end in any case
                code = (error.errno or errno.EIO) if isinstance(error, OSError) else 0
                self.shared[[RESULT, FAILED]] = -code, table
            with self._lock:
                read[ENDED], arrived = 1, int(self.shared[ARRIVED])
                while arrived < self.planned and self.reads[arrived % len(self.reads), ENDED]:
                    arrived += 1
                self.shared[ARRIVED] = arrived


@native(int, int)
def _windows_clock(counter: int, timespec: int) -> None:
    """As `clock_gettime`, but with no seconds, and all the counter's ticks as the nanoseconds."""
    words(timespec, 2)[0] = 0
    call(counter, (timespec + 8,))


def _timing() -> dict[str, int]:
    if sys.platform == "win32":  # without a nap, waiting would keep the reading threads off a core
        counter, nap = map(windows.address_of, ("QueryPerformanceCounter", "SwitchToThread"))
        return {"clock": _windows_clock.address, "clock_kind": counter, "nap": nap}
    library, names = ctypes.CDLL(None), {"clock": "clock_gettime", "nap": "usleep"}
    found = {key: ctypes.cast(library[name], ctypes.c_void_p).value for key, name in names.items()}
    return {key: value or 0 for key, value in found.items()} | {"clock_kind": time.CLOCK_MONOTONIC}
