"""The one buffer into which every step's neurons are read from the disk."""

from .hardware import MIB

_LARGEST = 512 * MIB


def buffer_bytes(disk_bytes: int) -> int:
    """For a step that has so many on the disk. It reads more than this in turns."""
    return min(disk_bytes, _LARGEST)
