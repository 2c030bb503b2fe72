"""What the processor offers: its vector instructions and its cores."""

import math
import os
from pathlib import Path

import psutil
from llvmlite import binding
from numba.core import codegen, config

from ..errors import HotcoldError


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
CONVERTS_HALVES = "f16c" in FEATURES or not X86  # without it LLVM calls a missing function

KERNELS = "avx512-vnni" if AVX512 else "avx2" if AVX2 else "portable"
LANES = 16 if AVX512 else 8  # of 32 bits


def usable_processors(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """How many threads can run at once, given the affinity mask and any container quota."""
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return max(1, int(min(allowed or 1, _quota(cgroup))))


def choose_threads(requested: int | None) -> int:
    """One for each physical core by default, and never more than can run at once."""
    if requested is not None and requested < 1:
        raise HotcoldError(f"{requested} is not a number of threads. Give 1 or more.")
    usable = usable_processors()
    return min(usable, requested or psutil.cpu_count(logical=False) or usable)


def _quota(cgroup: Path) -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / n).read_text() for n in names).split())
        except (OSError, ValueError):  # no such file, or "max"
            continue
        if quota > 0:
            return quota / period
    return math.inf
