"""Finding CuPy and the GPUs, or the reason why they cannot be used."""

import ctypes
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ..errors import HotcoldError, first_line
from .source import signatures, source


class CudaUnavailable(HotcoldError):
    pass


@dataclass(frozen=True)
class Card:
    name: str
    free_bytes: int
    total_bytes: int


def load() -> Any:
    """The `cupy` and `cupyx` modules, as attributes."""
    try:  # far quicker than importing CuPy only to find that out
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise CudaUnavailable("No NVIDIA driver was found. Install one to use a GPU.") from None
    try:
        import cupy
        import cupyx
    except ImportError as error:
        raise CudaUnavailable(
            f"CuPy cannot be imported ({first_line(error)}). Install hotcold's cuda12 or cuda13 "
            "extra, to match the CUDA version that nvidia-smi shows."
        ) from None
    return SimpleNamespace(cupy=cupy, cupyx=cupyx)


def compile_kernels(cupy: Any) -> dict[str, Any]:
    """For the current device. CuPy caches the result on disk."""
    module = cupy.RawModule(code=source())
    return {name: module.get_function(name) for name in signatures()}


def find_cards() -> list[Card]:
    cupy, cards = load().cupy, []
    try:
        for index in range(cupy.cuda.runtime.getDeviceCount()):
            cupy.cuda.Device(index).use()
            compile_kernels(cupy)
            cupy.get_default_memory_pool().free_all_blocks()  # an earlier engine's, perhaps
            name = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
            cards.append(Card(name, *cupy.cuda.runtime.memGetInfo()))
    except Exception as error:  # CuPy's driver, runtime and compiler errors share no base class
        raise CudaUnavailable(
            f"CUDA does not work ({first_line(error)}). It needs a GTX 10-series card or newer, "
            "and the cuda12 or cuda13 extra that matches the CUDA version in nvidia-smi."
        ) from None
    if not cards:
        raise CudaUnavailable("The driver lists no GPU. Check CUDA_VISIBLE_DEVICES.")
    return cards
