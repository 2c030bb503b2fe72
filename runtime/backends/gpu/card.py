"""One GPU: its stream, its single allocation, and checked kernel launches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...placement.gpu_memory import ALIGNMENT
from . import driver
from .graphs import Graphs
from .paths import ALL_FAST
from .source import THREADS, signatures

DeviceArray = Any
Launch = Callable[[], None]  # for `Gpu.run` or `Gpu.repeat`, which keep them in order

_POINTERS = {"float*": np.float32, "int*": np.int32, "u8*": np.uint8}


class _Pinned(NamedTuple):
    """Floats in the host's pinned memory, which has the same address on every GPU."""

    values: np.ndarray


class Gpu:
    """All its memory is one allocation of the planned size, so the budget cannot be passed."""

    def __init__(self, index: int, planned_bytes: int, fast: frozenset[str] = ALL_FAST) -> None:
        modules = driver.load()
        self.index, self.cupy, self.cupyx, self.fast = index, modules.cupy, modules.cupyx, fast
        self.use = self.cupy.cuda.Device(index).use  # CUDA's current device is per thread
        self.use()
        self.processors = self.cupy.cuda.runtime.getDeviceProperties(index)["multiProcessorCount"]
        self._stream = self.cupy.cuda.Stream(non_blocking=True)
        self._graphs = Graphs(self._stream)
        self._kernels = driver.compile_kernels(self.cupy)
        self._memory = self.cupy.empty(planned_bytes, np.uint8)
        self.used_bytes = 0
        self._uploaded: dict[tuple[int, int], tuple[Any, np.ndarray]] = {}

    @property
    def stream(self) -> Any:
        """With all that has been launched on it. Do not keep it."""
        self._graphs.flush()
        return self._stream

    def synchronize(self) -> None:
        self.stream.synchronize()

    def hurry(self) -> None:
        """Windows holds launches back until something asks about them."""
        _ = self.stream.done

    def event(self) -> Any:
        return self.cupy.cuda.Event(disable_timing=True)

    def run(self, launches: Sequence[Launch]) -> None:
        self._graphs.flush()
        for launch in launches:
            launch()

    def repeat(self, launches: Sequence[Launch]) -> None:
        """As `run`, for launches that will come again."""
        if "graphs" in self.fast:
            self._graphs.gather(launches)
        else:
            self.run(launches)

    def allocate(self, count: int, dtype: type) -> DeviceArray | None:
        if count == 0:
            return None
        start = -(-self.used_bytes // ALIGNMENT) * ALIGNMENT
        end = start + count * np.dtype(dtype).itemsize
        if end > self._memory.nbytes:
            raise RuntimeError(f"GPU {self.index} needs more than its planned memory")
        self.used_bytes = end
        return self._memory[start:end].view(dtype)

    def copy_in(self, target: DeviceArray, values: np.ndarray) -> None:
        """Waits for the copy, since CuPy does not keep `values` alive."""
        self.use()
        target.set(values, stream=self.stream)
        self.synchronize()

    def once(self, host: np.ndarray, upload: Callable[[], Any]) -> Any:
        """Layers share some arrays. Keeping `host` also keeps its address from being reused."""
        key = host.ctypes.data, host.nbytes
        if key not in self._uploaded:
            self.use()
            self._uploaded[key] = upload(), host
        return self._uploaded[key][0]

    def vector(self, values: np.ndarray | None) -> DeviceArray | None:
        if values is None:
            return None

        def upload() -> DeviceArray:
            array: Any = self.allocate(values.size, values.dtype.type)
            array.set(values.ravel(), stream=self.stream)
            return array

        return self.once(values, upload)

    def mapped(self, floats: DeviceArray | np.ndarray) -> Any:
        """As a kernel's argument. If they are on the host, they must be pinned."""
        return _Pinned(floats) if isinstance(floats, np.ndarray) else floats

    def bind(self, name: str, grid: tuple[int, ...], *arguments: Any, shared: int = 0) -> Launch:
        """A launch, ready to repeat. CuPy checks no argument, so that is done here, once."""
        parameters = signatures()[name]
        if len(arguments) != len(parameters) or min(grid) < 1:
            raise TypeError(
                f"{name} takes {len(parameters)} arguments and a grid that is not empty"
            )
        checked = tuple(
            self._checked(f"{name}'s {parameter}", kind, argument)
            for (kind, parameter), argument in zip(parameters, arguments, strict=True)
        )
        kernel = self._kernels[name]
        return partial(kernel, grid, (THREADS,), checked, shared_mem=shared, stream=self._stream)

    def _checked(self, label: str, kind: str, argument: Any) -> Any:
        if kind == "int" and isinstance(argument, int):
            return np.int32(argument)
        if kind == "float" and isinstance(argument, float):
            return np.float32(argument)
        if kind == "float*" and isinstance(argument, _Pinned):
            return np.uint64(argument.values.ctypes.data)
        if kind in _POINTERS and (
            argument is None
            or (
                isinstance(argument, self.cupy.ndarray)
                and argument.dtype == _POINTERS[kind]
                and argument.flags.c_contiguous
                and argument.device.id == self.index
            )
        ):
            return argument
        raise TypeError(f"{label} must be a {kind} of GPU {self.index}, not {type(argument)}")
