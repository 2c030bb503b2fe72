"""A double of the few CuPy calls that the backend makes, running the real kernels on the host.

Device memory cannot be read as an array, starts as NaNs, has guards round it and is counted.
Work on a stream happens only when something waits for it, so a missing wait gives wrong numbers.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import time
from collections import Counter, deque
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from hotcold.runtime.system.files import cache_root

GUARD, GUARD_BYTE = 4096, 0x7F
BUILT = cache_root() / "emulator"
KINDS = {
    "ampere": "-DWAVE=32 -DTENSOR_CORES=800",
    "turing": "-DWAVE=32 -DTENSOR_CORES=750",
    "pascal": "-DWAVE=32",
    "wave64": "-DWAVE=64 -D__HIP__ -D__gfx90a__",
}
# A card faults on a wide load that is not aligned, where a CPU mostly does not.
CHECKS = "-fsanitize=alignment -fno-sanitize-recover" if os.environ.get("HOTCOLD_TEST_ALL") else ""


class KernelFault(Exception):
    pass


class OutOfMemoryError(MemoryError):
    pass


@cache
def build(code, kind, only=None):
    """`only` names the kernels that will be launched, which is quicker."""
    names = only or re.findall(r"^KERNEL void (\w+)", code, re.M)
    exports = "".join(f"EXPORT({name})\n" for name in names)
    here = Path(__file__).parent
    flags = f"{KINDS[kind]} {CHECKS} -std=c++17 -O1 -shared -fPIC -fvisibility-inlines-hidden"
    flags += " -fno-strict-aliasing -fcf-protection=none -x c++ -"
    everything = code + exports + flags + "".join(map(Path.read_text, sorted(here.glob("*.h"))))
    library = BUILT / f"{hashlib.sha256(everything.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        partial_file = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-include", here / "cuda_on_host.h", *flags.split(), "-o", partial_file]
        subprocess.run(command, input=f"{code}\n{exports}", text=True, check=True)
        partial_file.replace(library)
    return ctypes.CDLL(library)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.stream, self.timed = None, not disable_timing

    def synchronize(self):
        if self.stream:
            self.stream._call()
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
        stream._call()


class Graph:
    def __init__(self, work):
        self._work = work

    def launch(self, stream=None):
        assert stream._device == stream.machine.current
        stream._call()
        stream.machine.counts["graphs"] += 1
        stream._queue.extend(self._work)


class Stream:
    machine = None

    def __init__(self, null=False, non_blocking=False):
        assert non_blocking
        self._device, self._queue, self._done = self.machine.current, deque(), 0
        self._captured = None
        self.machine.streams.append(self)

    def _call(self):
        assert self._captured is None, "only kernels can be captured"
        self.machine.counts["calls"] += 1

    @property
    def done(self):
        self._call()
        return not self._queue

    def record(self, event=None):
        assert self._device == self.machine.current
        self._call()
        self._queue.append(lambda: setattr(event, "time", time.perf_counter()))
        event.stream, event.place = self, self._done + len(self._queue)
        return event

    def wait_event(self, event):
        self._call()
        if event.stream:  # for its latest record so far
            self._queue.append(partial(event.stream._run_until, event.place))

    def begin_capture(self, mode=None):
        self._call()
        self._captured = []

    def end_capture(self):
        work, self._captured = self._captured, None
        return Graph(work)

    def synchronize(self):
        self._call()
        self._run_until(self._done + len(self._queue))

    def _run_until(self, place):
        while self._done < place:
            self._done += 1
            self._queue.popleft()()
        self.machine.check_guards()


class RawKernel:
    def __init__(self, machine, library, name):
        self.machine, self.library, self.name = machine, library, name

    def __call__(self, grid, block, args, **kwargs):
        stream, shared = kwargs.pop("stream"), kwargs.pop("shared_mem")
        assert not kwargs and block == (256,) and shared <= 48 * 1024
        assert stream._device == self.machine.current
        values = [np.array(self._as_passed(argument)) for argument in args]
        launch = getattr(self.library, f"launch_{self.name}")
        launch.restype = ctypes.c_char_p
        assert (*grid, 1)[1] < 2**16
        self.machine.counts.update(["launches", self.name])

        def run():
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            sizes = (ctypes.c_int * len(values))(*(value.nbytes for value in values))
            if fault := launch(*(*grid, 1)[:2], shared, pointers, sizes, len(values)):
                raise KernelFault(f"{self.name}: {fault.decode()}")

        if stream._captured is None:
            stream._call()
        (stream._queue if stream._captured is None else stream._captured).append(run)

    def _as_passed(self, argument):
        """As CuPy would: unchecked, and a Python number as 64 bits."""
        if isinstance(argument, ndarray):
            return np.uint64(argument._values.ctypes.data)
        if isinstance(argument, np.uint64):
            assert any(0 <= int(argument) - p.ctypes.data < p.nbytes for p in self.machine.pinned)
        return np.uint64(0) if argument is None else argument


class Machine:
    """Has `cupy` and `cupyx`, as `driver.load` returns them."""

    def __init__(self, *free_bytes, kind="ampere", only=None):
        self.free, self.current = list(free_bytes), 0
        self.allocated, self.counts = Counter(), Counter()
        self.blocks, self.pinned, self.streams = [], [], []
        self.properties = {
            "name": b"Emulated RTX 4090",
            "major": 8,
            "minor": 9,
            "multiProcessorCount": 2,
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
                self.library, machine.options = build(code, kind, only), options

            def get_function(self, name):
                return RawKernel(machine, self.library, name)

        runtime = SimpleNamespace(
            getDeviceCount=lambda: len(self.free),
            getDeviceProperties=lambda device: self.properties,
            is_hip=kind == "wave64",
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
        self.pinned.append(np.full(shape * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype))
        return self.pinned[-1]

    def check_guards(self):
        for block in self.blocks:
            if (block[:GUARD] != GUARD_BYTE).any() or (block[-GUARD:] != GUARD_BYTE).any():
                raise KernelFault("memory outside a buffer was written")
