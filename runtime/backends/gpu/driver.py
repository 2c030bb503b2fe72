"""Finding CuPy and the GPUs, NVIDIA's or AMD's, or the reason why they cannot be used."""

import ctypes
import gc
import os
import sys
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...system.errors import HotcoldError, first_line
from .source import signatures, source

_REMEDIES = {
    "CUDA": "Install hotcold's cuda13 extra, or cuda12 for a CUDA 12 driver, a GTX 10-series or a "
    "Volta.",
    "ROCm": "Install hotcold's rocm extra as the only CuPy, and put ROCm 7's hipcc on the PATH.",
}
_HIP_LIBRARY = "libamdhip64.so.7"
_HIP_OPTIONS = ("-std=c++17",)  # which not every CuPy gives hipRTC unasked
# Each holds a driver's full version. CUDA and HIP tell only which API it serves.
_DRIVER_FILES = {"CUDA": "/sys/module/nvidia/version", "ROCm": "/sys/module/amdgpu/version"}


class CudaUnavailable(HotcoldError):
    pass


@dataclass(frozen=True)
class Card:
    name: str
    free_bytes: int
    total_bytes: int
    architecture: str = ""  # such as sm_89 or gfx1100
    peak_bytes_per_second: float = 0  # zero if it does not tell
    failure: str = ""  # why it could not be opened


def load() -> Any:
    """The `cupy` and `cupyx` modules, as attributes."""
    if not (platform := _installed_platform()):
        raise CudaUnavailable(
            "No NVIDIA driver was found, nor AMD's ROCm 7. Install one to use a GPU."
        )
    try:
        import cupy
        import cupyx
    except ImportError as error:
        raise CudaUnavailable(
            f"CuPy cannot be imported ({first_line(error)}). {_REMEDIES[platform]}"
        ) from None
    if not _has_driver(built_for := platform_of(cupy)):
        raise CudaUnavailable(
            f"CuPy is built for {built_for}, and this machine has {platform}. {_REMEDIES[platform]}"
        )
    return SimpleNamespace(cupy=cupy, cupyx=cupyx)


def _installed_platform() -> str | None:
    """Far quicker than importing CuPy only to find that there is none."""
    return next(filter(_has_driver, _REMEDIES), None)


def _has_driver(platform: str) -> bool:
    if platform == "CUDA":
        libraries = ["nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"]
    else:
        libraries = [_HIP_LIBRARY, f"{os.environ.get('ROCM_HOME', '/opt/rocm')}/lib/{_HIP_LIBRARY}"]
    for library in libraries:
        with suppress(OSError):
            ctypes.CDLL(library)
            return True
    return False


def platform_of(cupy: Any) -> str:
    return "ROCm" if cupy.cuda.runtime.is_hip else "CUDA"


def versions() -> dict[str, str]:
    """Of all that lies between the kernels' source and a card."""
    cupy = load().cupy
    platform, runtime = platform_of(cupy), cupy.cuda.runtime
    questions = {
        "driver": lambda: Path(_DRIVER_FILES[platform]).read_text().strip(),
        "driver_api": runtime.driverGetVersion,
        "runtime": runtime.runtimeGetVersion,
        "compiler": lambda: ".".join(map(str, cupy.cuda.nvrtc.getVersion())),
    }
    found = {"platform": platform, "cupy": cupy.__version__}
    for name, ask in questions.items():
        try:
            found[name] = str(ask())
        except Exception:  # a broken install is when these are wanted most
            found[name] = "unknown"
    return found


def compile_kernels(cupy: Any) -> dict[str, Any]:
    """For the current device. CuPy caches the result on disk."""
    module = cupy.RawModule(code=source(), options=_HIP_OPTIONS if cupy.cuda.runtime.is_hip else ())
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
        try:
            cards.append(
                _open(cupy, index) if wanted is None or index in wanted else Card("", 0, 0)
            )
        except Exception as error:  # one old or busy card must not rule out the others
            failure = first_line(error)
            cards.append(Card("", 0, 0, failure=failure))
    if not any(card.total_bytes for card in cards):
        platform, full = platform_of(cupy), "memory" in failure.lower()
        remedy = "Close other programs that use the GPU." if full else _REMEDIES[platform]
        raise CudaUnavailable(f"{platform} does not work ({failure}). {remedy}")
    return cards


def release_memory(gpu: int) -> None:
    """Gives the driver back what CuPy keeps of arrays that are gone."""
    cupy = load().cupy
    gc.collect()
    cupy.cuda.Device(gpu).use()
    cupy.get_default_memory_pool().free_all_blocks()


def _open(cupy: Any, index: int) -> Card:
    cupy.cuda.Device(index).use()
    compile_kernels(cupy)
    cupy.get_default_memory_pool().free_all_blocks()
    stated = cupy.cuda.runtime.getDeviceProperties(index)
    name, (free, total) = stated["name"].decode(), cupy.cuda.runtime.memGetInfo()
    if cupy.cuda.runtime.is_hip:
        # Its memory clock is the controller's, which the data outruns by a factor that it omits.
        return Card(name, free, total, stated["gcnArchName"].decode().partition(":")[0])
    peak = 2 * 1000 * stated["memoryClockRate"] * stated["memoryBusWidth"] / 8  # from kHz and bits
    return Card(name, free, total, f"sm_{stated['major']}{stated['minor']}", peak)
