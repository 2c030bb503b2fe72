"""A hidden checksum beside each file that a stage hands on, so that damage is redone, not used."""

from pathlib import Path

from ...runtime.system.files import sha256, write_bytes
from ...runtime.system.progress import notify


def checksum_file(path: Path) -> Path:
    return path.with_name(f".{path.name}.sha256")


def seal(*paths: Path) -> None:
    for path in paths:
        write_bytes(checksum_file(path), sha256(path).encode())


def recorded_checksum(path: Path) -> bytes | None:
    return checksum_file(path).read_bytes() if checksum_file(path).is_file() else None


def is_damaged(path: Path) -> bool:
    """Neither a missing file nor one without a checksum is."""
    recorded = recorded_checksum(path)
    return recorded is not None and path.is_file() and recorded != sha256(path).encode()


def is_whole(*paths: Path) -> bool:
    """If not, the caller is to write and `seal` them. A file with no checksum gets one."""
    for path in paths:
        if not path.is_file():
            return False
        if is_damaged(path):
            notify(f"{path} is damaged (its checksum differs), so it is made again.")
            return False
        if recorded_checksum(path) is None:
            seal(path)
    return True


def discard(*paths: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
        checksum_file(path).unlink(missing_ok=True)
