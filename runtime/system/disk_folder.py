"""Where the disk tier keeps its files."""

import os
from pathlib import Path

from .errors import HotcoldError
from .files import cache_root, user_path


def disk_folder() -> Path:
    return user_path(os.environ.get("HOTCOLD_DISK") or cache_root() / "neurons")


def cannot_write(reason: str | None) -> HotcoldError:
    return HotcoldError(
        f"The disk tier cannot write to {disk_folder()} ({reason}). Set HOTCOLD_DISK to a folder "
        "on a fast disk with room, or raise --ram-budget."
    )
