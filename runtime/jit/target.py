"""What the processor offers: its vector instructions and its cores."""

import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil
from llvmlite import binding
from numba.core import codegen, config

from ..system.cores import core_speeds, worthwhile_cores
from ..system.errors import HotcoldError


def _features() -> set[str]:
    # Ask Numba, so that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES are honoured.
    listed = config.CPU_FEATURES
    if listed is None:
        listed = codegen.get_host_cpu_features()
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


FEATURES = _features()
X86 = binding.get_process_triple().startswith("x86_64")
AVX2 = {"avx2", "fma", "f16c"} <= FEATURES
AVX512 = AVX2 and {"avx512f", "avx512bw", "avx512vl", "avx512vnni"} <= FEATURES
VNNI = AVX512 or (AVX2 and "avxvnni" in FEATURES)  # Intel's desktops have it at 256 bits
SDOT = not X86 and "dotprod" in FEATURES
SHORTS_BEAT_FLOATS = AVX2 and "amx-bf16" not in FEATURES  # in large products; AMX beats both
CONVERTS_HALVES = "f16c" in FEATURES or not X86  # without it LLVM calls a missing function

_USABLE = {"avx512-vnni": AVX512, "avx-vnni": VNNI, "avx2": AVX2, "arm-sdot": SDOT}
KERNELS = next((name for name, usable in _USABLE.items() if usable), "portable")
LANES = 16 if AVX512 else 8  # of 32 bits


def processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def _allowed_processors() -> list[int]:
    process = psutil.Process()
    every = range(os.cpu_count() or 1)
    return list(process.cpu_affinity() if hasattr(process, "cpu_affinity") else every)


def usable_processors(root: Path = Path("/")) -> int:
    """How many threads can run at once, given the affinity mask and any container quota."""
    cgroups, groups = root / "sys/fs/cgroup", [Path()]
    with suppress(OSError):  # a quota may be on the process's own group or on any above it
        for own in re.findall(r"^0::/(.+)", (root / "proc/self/cgroup").read_text(), re.MULTILINE):
            groups += [Path(own), *Path(own).parents]
    return max(1, int(min(len(_allowed_processors()), *(_quota(cgroups / g) for g in groups))))


def useful_cores(root: Path = Path("/")) -> int:
    """Physical ones within the affinity mask, less any that are too slow to help."""
    if speeds := core_speeds(_allowed_processors(), root):
        return worthwhile_cores(speeds)
    return psutil.cpu_count(logical=False) or len(_allowed_processors())


def choose_threads(requested: int | None) -> int:
    """One for each useful core by default, and never more than can run at once."""
    if requested is not None and requested < 1:
        raise HotcoldError(f"{requested} is not a number of threads. Give 1 or more.")
    return min(usable_processors(), requested or useful_cores())


def _quota(cgroup: Path) -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
        except (OSError, ValueError):  # no such file, or "max"
            continue
        if quota > 0:
            return quota / period
    return math.inf
