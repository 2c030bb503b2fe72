"""Finding CuPy and the GPUs, or the reason why they cannot be used."""

import ctypes
import gc
import sys
from collections.abc import Container
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ...system.errors import HotcoldError, first_line
from .source import signatures, source

_WHICH_EXTRA = (
    "Install hotcold's cuda13 extra, or cuda12 for a CUDA 12 driver, a GTX 10-series or a Volta."
)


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
            f"CuPy cannot be imported ({first_line(error)}). {_WHICH_EXTRA}"
        ) from None
    return SimpleNamespace(cupy=cupy, cupyx=cupyx)


def compile_kernels(cupy: Any) -> dict[str, Any]:
    """For the current device. CuPy caches the result on disk."""
    module = cupy.RawModule(code=source())
    return {name: module.get_function(name) for name in signatures()}


def find_cards(wanted: Container[int] | None = None) -> list[Card]:
    """Opening a card takes memory on it, so one that is not `wanted` is listed as empty."""
    cupy, cards, failure = load().cupy, [], "the driver lists no GPU"
    gc.collect()  # an earlier engine may still hold its memory
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except Exception as error:  # CuPy's driver, runtime and compiler errors share no base class
        count, failure = 0, first_line(error)
    for index in range(count):
        cards.append(Card("", 0, 0))
        try:
            if wanted is None or index in wanted:
                cards[index] = _open(cupy, index)
        except Exception as error:  # one old or busy card must not rule out the others
            failure = first_line(error)
    if not any(card.total_bytes for card in cards):
        full = "memory" in failure.lower()
        remedy = "Close other programs that use the GPU." if full else _WHICH_EXTRA
        raise CudaUnavailable(f"CUDA does not work ({failure}). {remedy}")
    return cards


def _open(cupy: Any, index: int) -> Card:
    cupy.cuda.Device(index).use()
    compile_kernels(cupy)
    cupy.get_default_memory_pool().free_all_blocks()
    name = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
    return Card(name, *cupy.cuda.runtime.memGetInfo())
