"""What `hotcold doctor` finds: the machine, the libraries, and each GPU's check."""

import os
import platform
import re
import subprocess
from importlib import metadata
from typing import Any

import psutil

from ..backends.gpu import driver
from ..jit.target import KERNELS, choose_threads, processor_name
from ..system.ram import ram_at_hand
from . import checking
from .gpus import profile_of

_LIBRARIES = re.compile(
    r"hotcold|numpy|numba|llvmlite|tokenizers|llguidance|torch|transformers|(amd.)?cupy.*"
    r"|nvidia.cuda.(nvrtc|runtime).*",
    re.IGNORECASE,
)
# By name, since others may hold keys.
_VARIABLES = (
    checking.PATHS_VARIABLE,
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "HSA_OVERRIDE_GFX_VERSION",
    "NUMBA_CPU_NAME",
    "NUMBA_CPU_FEATURES",
)


def diagnose() -> dict[str, Any]:
    installed = ((each.name or "", each) for each in metadata.distributions())
    libraries = {name: each.version for name, each in installed if _LIBRARIES.fullmatch(name)}
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "libraries": dict(sorted(libraries.items())),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "cpu": {
            "name": processor_name(),
            "kernels": KERNELS,
            "threads": choose_threads(None),
            "ram_bytes": psutil.virtual_memory().total,
            "ram_at_hand_bytes": ram_at_hand(),
        },
        "gpu_code": checking.code_digest(),
    } | _gpus()


def _gpus() -> dict[str, Any]:
    found: dict[str, Any] = {"driver": None, "devices": [], "why_no_gpu": None}
    try:
        found["driver"] = driver.versions()
        cards = driver.find_cards()
    except driver.CudaUnavailable as reason:
        return found | {"why_no_gpu": str(reason), "nvidia_smi": _listed_by_nvidia()}
    return found | {"devices": list(map(_device, range(len(cards)), cards)), "nvidia_smi": []}


def _device(gpu: int, card: driver.Card) -> dict[str, Any]:
    facts = {
        "index": gpu,
        "name": card.name,
        "architecture": card.architecture,
        "total_bytes": card.total_bytes,
        "free_bytes": card.free_bytes,
    }
    unusable = {"usable": False, "planned_bytes_per_second": None}
    if card.failure:
        return facts | unusable | {"checks": [], "warning": card.failure}
    verdict = checking.check(gpu, card, afresh=True)
    facts |= unusable | {"checks": verdict.trials, "warning": verdict.warning(card)}
    if not verdict.usable:
        return facts
    rate = profile_of(card, verdict).gpu_bytes_per_second
    return facts | {"usable": True, "planned_bytes_per_second": rate}


def _listed_by_nvidia() -> list[str]:
    """Its cards, for when CuPy cannot tell."""
    fields = "--query-gpu=name,driver_version,compute_cap,memory.total"
    try:
        listed = subprocess.run(
            ["nvidia-smi", fields, "--format=csv,noheader"],
            capture_output=True,
            timeout=20,
            text=True,
            errors="replace",
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return listed.stdout.strip().splitlines()
