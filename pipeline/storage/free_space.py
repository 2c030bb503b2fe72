"""Refusing work that would fill a disk, before it starts."""

import shutil
from collections import Counter
from pathlib import Path

from ...runtime.placement.budget import show_size
from ...runtime.system.errors import HotcoldError

_SPARE = 1.05


def check_disk(needs: dict[Path, int]) -> None:
    """Refuse unless each folder can grow to so many bytes, beside the others on its disk."""
    growth, places = Counter[int](), dict[int, Path]()
    for folder, size in needs.items():
        existing = next(path for path in (folder, *folder.resolve().parents) if path.exists())
        held = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        growth[disk := existing.stat().st_dev] += max(0, int(_SPARE * size) - held)
        places[disk] = existing
    for disk, size in growth.items():
        if size > (free := shutil.disk_usage(places[disk]).free):
            raise HotcoldError(
                f"This needs about {show_size(size)} on the disk of {places[disk]}, which has "
                f"{show_size(free)} free. Make room, or choose folders on another disk."
            )
