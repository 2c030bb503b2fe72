"""How much RAM a model may take on this machine."""

from contextlib import suppress
from pathlib import Path

import psutil

from ...solver.hardware import MIB

PROCESS_BYTES = 400 * MIB  # Python, the libraries and the kernels, beside any budget
_STEP = 256 * MIB  # so that small changes do not defeat the cache of placements
_CGROUP = Path("/sys/fs/cgroup")


def ram_at_hand() -> int:
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # a container's limit, if there is one
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]))
    return max(available // 2, (available - PROCESS_BYTES) // _STEP * _STEP)
