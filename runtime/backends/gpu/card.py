"""One GPU: its stream, its single allocation, and checked kernel launches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...model.formats import Format, blocks_in, scale_bytes
from ...model.weights import Matrix
from ...placement.gpu_memory import ALIGNMENT
from . import driver
from .source import FORMATS, THREADS, signatures

DeviceArray = Any
Launch = Callable[[], None]

_POINTERS = {"float*": np.float32, "int*": np.int32, "u16*": np.uint16, "u8*": np.uint8}


@dataclass(frozen=True)
class DeviceMatrix:
    payload: DeviceArray
    scales: DeviceArray | None
    format: Format
    width: int

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.payload, self.scales, FORMATS.index(self.format)


class Gpu:
    """All its memory is one allocation of the planned size, so the budget cannot be passed."""

    def __init__(self, index: int, planned_bytes: int) -> None:
        modules = driver.load()
        self.index, self.cupy, self.cupyx = index, modules.cupy, modules.cupyx
        self.use = self.cupy.cuda.Device(index).use  # CUDA's current device is per thread
        self.use()
        self.stream = self.cupy.cuda.Stream(non_blocking=True)
        self._kernels = driver.compile_kernels(self.cupy)
        self._memory = self.cupy.empty(planned_bytes, np.uint8)
        self.used_bytes = 0
        self._uploaded: dict[tuple[int, int], tuple[Any, np.ndarray]] = {}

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
        self.stream.synchronize()

    def _once(self, host: np.ndarray, upload: Callable[[], Any]) -> Any:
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

        return self._once(values, upload)

    def matrix(self, matrix: Matrix, rows: int, staging: DeviceArray) -> DeviceMatrix:
        """The first `rows` rows, passed through `staging` in runs."""

        def upload() -> DeviceMatrix:
            of_scales = blocks_in(matrix.width) * scale_bytes(matrix.format)
            size = matrix.row_bytes - of_scales
            payload: Any = self.allocate(rows * size, np.uint8)
            scales = self.allocate(rows * of_scales, np.uint8)
            step = staging.nbytes // matrix.row_bytes
            for first in range(0, rows, step):
                run = slice(first, min(first + step, rows))
                rest = None if scales is None else scales[first * of_scales :]
                self.repack(matrix, run, staging, payload[first * size :], rest)
            return DeviceMatrix(payload, scales, matrix.format, matrix.width)

        return self._once(matrix.data[:rows], upload)

    def repack(
        self,
        matrix: Matrix,
        rows: slice,
        staging: DeviceArray,
        payload: DeviceArray,
        scales: DeviceArray | None,
    ) -> None:
        # The source is the bundle's own read-only mapping, so nothing need wait for this copy.
        stored, blocks = matrix.data[rows], blocks_in(matrix.width)
        staged = staging.view(np.uint8)
        staged[: stored.nbytes].set(stored.ravel(), stream=self.stream)
        grid, format = -(-len(stored) * blocks // THREADS), FORMATS.index(matrix.format)
        self.bind("repack", (grid,), staged, format, len(stored), blocks, payload, scales)()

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
        return partial(kernel, grid, (THREADS,), checked, shared_mem=shared, stream=self.stream)

    def _checked(self, label: str, kind: str, argument: Any) -> Any:
        if kind == "int" and isinstance(argument, int):
            return np.int32(argument)
        if kind == "float" and isinstance(argument, float):
            return np.float32(argument)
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
