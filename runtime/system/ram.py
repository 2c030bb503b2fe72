"""How much RAM a model may take on this machine."""

import psutil

from ...solver.hardware import MIB
from .ram_limits import container_rooms

PROCESS_BYTES = 400 * MIB  # Python, the libraries and the kernels, beside any budget
_STEP = 256 * MIB  # so that small changes do not defeat the cache of placements


def ram_at_hand() -> int:
    available = max(0, min([psutil.virtual_memory().available, *container_rooms()]))
    return max(available // 2, (available - PROCESS_BYTES) // _STEP * _STEP)
