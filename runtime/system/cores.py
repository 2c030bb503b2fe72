"""How many threads are worth running, on cores that may not all be alike."""

import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

if sys.platform == "win32":
    from . import windows

_CPU = "sys/devices/system/cpu/cpu{}"
_EFFICIENCY_CORE = 0.6  # of an Intel performance core, roughly
_FAST, _USEFUL = 0.75, 0.5  # of the fastest core
_ENOUGH = 4  # cores that fill an ordinary PC's memory bandwidth
_CORE_RECORD = struct.Struct("<4xIxB22xQ")  # of Windows: its size, efficiency class and processors


def worthwhile_cores(speeds: list[float]) -> int:
    """A step waits for its last task, so slower cores join only where the fast ones are few."""
    fast = sum(speed >= _FAST * max(speeds) for speed in speeds)
    return fast if fast >= _ENOUGH else sum(speed >= _USEFUL * max(speeds) for speed in speeds)


def core_speeds(processors: list[int], root: Path = Path("/")) -> list[float] | None:
    """One for each physical core among these processors, if the system says."""
    if sys.platform == "darwin":
        return _apple_speeds()
    if sys.platform == "win32":
        return windows_speeds(windows.core_records(), processors)
    siblings, slow = f"{_CPU}/topology/thread_siblings_list", _efficiency_cores(root)
    try:
        cores = {(root / siblings.format(cpu)).read_text(): cpu for cpu in processors}
    except OSError:
        return None
    if slow:
        return [_EFFICIENCY_CORE if cpu in slow else 1 for cpu in cores.values()]
    with suppress(OSError):  # ARM's
        return [
            int((root / _CPU.format(cpu) / "cpu_capacity").read_text()) for cpu in cores.values()
        ]
    return [1] * len(cores)


def _efficiency_cores(root: Path) -> set[int]:
    """Intel's, from a list such as 16-19,22."""
    try:
        spans = (root / "sys/devices/cpu_atom/cpus").read_text().replace(",", " ").split()
    except OSError:
        return set()
    ends = (list(map(int, span.split("-"))) for span in spans)
    return {cpu for own in ends for cpu in range(own[0], own[-1] + 1)}


def windows_speeds(records: bytes, processors: list[int]) -> list[float]:
    """The fastest cores are those of the highest efficiency class."""
    allowed, classes = sum(1 << cpu for cpu in processors), []
    while records:
        size, efficiency_class, mask = _CORE_RECORD.unpack_from(records)
        if mask & allowed:
            classes.append(efficiency_class)
        records = records[size:]
    return [1 if each == max(classes) else _EFFICIENCY_CORE for each in classes]


def _apple_speeds() -> list[float] | None:
    """Only the performance cores, which an Intel Mac does not list."""
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    count = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return [1] * int(count) if count else None
