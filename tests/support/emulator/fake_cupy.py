"""A double of the few CuPy calls that the backend makes, running the real kernels on the host.

Device memory cannot be read as an array, starts as NaNs, has guards round it and is counted.
Work on a stream happens only when something waits for it, so a missing wait gives wrong numbers.
"""

import ctypes
import re
import subprocess
import tempfile
import time
from collections import Counter, deque
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

GUARD, GUARD_BYTE = 4096, 0x7F


class KernelFault(Exception):
    pass


class OutOfMemoryError(MemoryError):
    pass


@cache
def build(code):
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"^KERNEL void (\w+)", code, re.M))
    header = Path(__file__).parent / "cuda_on_host.h"
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17 -O1 -shared -fPIC -fno-strict-aliasing -fcf-protection=none -x c++ -"
        command = ["g++", "-include", header, *flags.split(), "-o", f"{folder}/kernels.so"]
        subprocess.run(command, input=f"{code}\n{exports}", text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.stream, self.timed = None, not disable_timing

    def synchronize(self):
        if self.stream:
            self.stream._run_until(self.place)


def get_elapsed_time(start_event, end_event):
    assert start_event.timed and end_event.timed
    return 1000 * (end_event.time - start_event.time)


class MemoryPointer:
    def __init__(self, values):
        self._bytes, self.ptr = values.reshape(-1).view(np.uint8), values.ctypes.data

    def copy_from_device_async(self, src, size, stream=None):
        assert size <= min(self._bytes.size, src._bytes.size)
        stream._queue.append(lambda: np.copyto(self._bytes[:size], src._bytes[:size]))


def matmul(x1, x2, out=None):
    """At once, as the default stream waits for no other."""
    np.matmul(x1._values, x2._values, out=out._values)
    return out


class ndarray:
    def __init__(self, values, machine, device):
        self._values, self._machine, self.device = values, machine, device
        self.dtype, self.nbytes, self.flags = values.dtype, values.nbytes, values.flags

    def __getitem__(self, index):
        assert isinstance(index, slice), "that would synchronise"
        return ndarray(self._values[index], self._machine, self.device)

    def __array__(self, *_, **__):
        raise TypeError("device memory is not host memory")

    def view(self, dtype=None):
        return ndarray(self._values.view(dtype), self._machine, self.device)

    def reshape(self, *shape):
        return ndarray(self._values.reshape(*shape), self._machine, self.device)

    @property
    def data(self):
        return MemoryPointer(self._values)

    def set(self, arr, stream=None):
        self._check_copy(arr, stream)
        self._machine.counts.update(uploads=1, bytes=self.nbytes)
        stream._queue.append(lambda: np.copyto(self._values, arr))

    def get(self, stream=None, order="C", out=None, blocking=True):
        out = np.zeros_like(self._values) if out is None else out
        self._check_copy(out, stream)
        # CuPy copies to any memory, but only to pinned memory while the host goes on.
        assert blocking or any(np.shares_memory(out, pinned) for pinned in self._machine.pinned)
        self._machine.counts.update(downloads=1, bytes=self.nbytes)
        stream._queue.append(lambda: np.copyto(out, self._values))
        if blocking:
            stream.synchronize()
        return out

    def _check_copy(self, host, stream):
        assert (host.dtype, host.shape) == (self.dtype, self._values.shape)
        assert host.flags.c_contiguous and self.flags.c_contiguous
        assert stream._device == self.device.id == self._machine.current


class Stream:
    machine = None

    def __init__(self, null=False, non_blocking=False):
        assert non_blocking
        self._device, self._queue, self._done = self.machine.current, deque(), 0
        self.machine.streams.append(self)

    @property
    def done(self):
        return not self._queue

    def record(self, event=None):
        assert self._device == self.machine.current
        self._queue.append(lambda: setattr(event, "time", time.perf_counter()))
        event.stream, event.place = self, self._done + len(self._queue)
        return event

    def synchronize(self):
        self._run_until(self._done + len(self._queue))

    def _run_until(self, place):
        while self._done < place:
            self._done += 1
            self._queue.popleft()()
        self.machine.check_guards()


class RawKernel:
    def __init__(self, machine, library, name):
        self.machine, self.name, self.launch = machine, name, getattr(library, f"launch_{name}")
        self.launch.restype = ctypes.c_char_p

    def __call__(self, grid, block, args, **kwargs):
        stream, shared = kwargs.pop("stream"), kwargs.pop("shared_mem")
        assert not kwargs and block == (256,) and shared <= 48 * 1024
        assert stream._device == self.machine.current
        values = [np.array(self._as_passed(argument)) for argument in args]
        self.machine.counts["launches"] += 1

        def run():
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            sizes = (ctypes.c_int * len(values))(*(value.nbytes for value in values))
            if fault := self.launch(*(*grid, 1)[:2], shared, pointers, sizes, len(values)):
                raise KernelFault(f"{self.name}: {fault.decode()}")

        stream._queue.append(run)

    def _as_passed(self, argument):
        """As CuPy would: unchecked, and a Python number as 64 bits."""
        if isinstance(argument, ndarray):
            return np.uint64(argument._values.ctypes.data)
        return np.uint64(0) if argument is None else argument


class Machine:
    """Has `cupy` and `cupyx`, as `driver.load` returns them."""

    def __init__(self, *free_bytes):
        self.free, self.current = list(free_bytes), 0
        self.allocated, self.counts = Counter(), Counter()
        self.blocks, self.pinned, self.streams = [], [], []
        self.properties = {
            "name": b"Emulated RTX 4090",
            "major": 8,
            "minor": 9,
            "memoryClockRate": 10_501_000,
            "memoryBusWidth": 384,
        }
        machine = self

        class Device:
            def __init__(self, device=None):
                self.id = device

            def use(self):
                machine.current = self.id

            def synchronize(self):
                for stream in machine.streams:
                    if stream._device == self.id:
                        stream.synchronize()

        class RawModule:
            def __init__(self, code=None, *, path=None, options=()):
                self.library, machine.options = build(code), options

            def get_function(self, name):
                return RawKernel(machine, self.library, name)

        runtime = SimpleNamespace(
            getDeviceCount=lambda: len(self.free),
            getDeviceProperties=lambda device: self.properties,
            is_hip=False,
            driverGetVersion=lambda: 13000,
            runtimeGetVersion=lambda: 13000,
            memGetInfo=lambda: (self.free[self.current], self.free[self.current]),
        )
        cuda = SimpleNamespace(
            Device=Device,
            Event=Event,
            Stream=type("Stream", (Stream,), {"machine": self}),
            get_elapsed_time=get_elapsed_time,
            runtime=runtime,
            nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
            memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        )
        self.cupy = SimpleNamespace(
            __version__="emulated",
            cuda=cuda,
            matmul=matmul,
            ndarray=ndarray,
            RawModule=RawModule,
            empty=self.empty,
            get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
        )
        self.cupyx = SimpleNamespace(empty_pinned=self.empty_pinned)

    def empty(self, shape, dtype=float):
        size = shape * np.dtype(dtype).itemsize
        if self.allocated[self.current] + size > self.free[self.current]:
            raise OutOfMemoryError
        self.allocated[self.current] += size
        self.counts["allocations"] += 1
        self.blocks.append(np.full(size + 2 * GUARD, GUARD_BYTE, np.uint8))
        self.blocks[-1][GUARD:-GUARD] = 0xFF
        values = self.blocks[-1][GUARD:-GUARD].view(dtype)
        return ndarray(values, self, self.cupy.cuda.Device(self.current))

    def empty_pinned(self, shape, dtype=float):
        self.counts["allocations"] += 1
        self.pinned.append(np.full(shape, np.nan, dtype))
        return self.pinned[-1]

    def check_guards(self):
        for block in self.blocks:
            if (block[:GUARD] != GUARD_BYTE).any() or (block[-GUARD:] != GUARD_BYTE).any():
                raise KernelFault("memory outside a buffer was written")
