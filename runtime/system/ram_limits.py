"""What limits a process's RAM: the machine, a container, or `ulimit`."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# For each version of cgroups: the name in /proc/self/cgroup, which is also the folder's; the
# limit's file; and the count of what is in use and cannot be dropped as a cache can.
_CGROUPS = ("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")


class Ceiling(NamedTuple):
    bytes: int
    remedy: str  # how to raise it


def ram_ceiling() -> Ceiling:
    """The most that this process could come to hold, with what it holds already."""
    memory, process = psutil.virtual_memory(), psutil.Process()
    if sys.platform != "linux":  # the others add swap as it is needed, so what is free says little
        return Ceiling(memory.total, "Use a machine with more.")
    own = process.memory_info()
    free = memory.available + psutil.swap_memory().free
    rooms = [(free, "Close other programs, or add swap.")]
    rooms += [(room, "Raise its container's memory limit.") for room in container_rooms()]
    if (addresses := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        rooms.append((addresses - own.vms, "Raise `ulimit -v`."))
    room, remedy = min(rooms)
    return Ceiling(max(0, room) + own.rss - own.shared, remedy)


def container_rooms(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each limit. One may be on the process's own group or any above it."""
    listing = root / "proc/self/cgroup"
    groups = listing.read_text() if listing.is_file() else ""
    for name, limit, in_use in _CGROUPS:
        found = re.search(rf"^\d+:{name}:/(.*)", groups, re.MULTILINE)
        own = Path(found[1] if found else "")
        for group in own, *own.parents:
            folder = root / "sys/fs/cgroup" / name / group
            with suppress(OSError, ValueError, KeyError):  # no such group, or "max"
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - int(counts[in_use])
