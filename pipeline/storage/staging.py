"""Filling a folder so that it is whole or unchanged, and an interrupted run can go on."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import check_not_in_use, move, partial_name, write_bytes
from ...runtime.system.locks import LOCK, exclusive
from ...runtime.system.progress import notify
from .checksums import checksum_file

MARKER, _PARTIAL = ".hotcold", ".partial-"
_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini", "lost+found", LOCK, partial_name(MARKER)}


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(msgspec.json.encode(inputs, order="sorted")).hexdigest()[:32]


def check_ours(folder: Path, kind: str, record: str) -> None:
    """Refuse a folder that holds something other than our `kind`, which `record` describes."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise HotcoldError(f"{folder} is a file. Name a folder for the {kind}.")
    marks = (path.read_bytes() for path in (folder / MARKER, folder / record) if path.is_file())
    if any(f"hotcold {kind}".encode() in mark for mark in marks):
        return
    if {path.name for path in folder.iterdir()} - _LITTER:
        raise HotcoldError(
            f"{folder} is not empty and is not a hotcold {kind}. Name a new or empty folder."
        )


@contextmanager
def claim(folder: Path, kind: str, record: str) -> Iterator[None]:
    """Mark the folder as ours, and keep other runs out of it meanwhile."""
    check_ours(folder, kind, record)
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder, f"using {folder}"):
        if not (folder / MARKER).exists():
            write_bytes(folder / MARKER, f"hotcold {kind}\n".encode())
        yield


@contextmanager
def staged(
    folder: Path,
    fingerprint: str,
    record: str,
    sealed: bool = False,
    cause: str = "its inputs or settings have changed",
) -> Iterator[Path]:
    """Yields a hidden folder to fill, which keeps what a run with this fingerprint left there.

    Its visible files then replace their namesakes in `folder`. The `record` file, which says
    that the rest is whole, goes away first and arrives last. If `sealed`, their checksums come too.
    """
    partial = partial_folder(folder, fingerprint)
    if (folder / record).is_file():
        notify(f"{folder} will be replaced, once the new one is whole: {cause}.")
    if set(folder.glob(f"{_PARTIAL}*")) - {partial}:
        notify(
            f"{folder} holds an interrupted run with other text or options, which this one will "
            "discard when it ends. To resume that one, stop and repeat its command."
        )
    partial.mkdir(parents=True, exist_ok=True)
    yield partial
    finished = sorted(partial.glob("[!.]*"), key=lambda path: path.name == record)
    check_not_in_use(folder / path.name for path in finished)
    _remove(set(folder.glob(f"{_PARTIAL}*")) - {partial})
    (folder / record).unlink(missing_ok=True)
    for path in finished:
        if (folder / path.name).is_dir() and path.is_dir():
            shutil.rmtree(folder / path.name)
        if sealed and checksum_file(path).is_file():
            move(checksum_file(path), checksum_file(folder / path.name))
        move(path, folder / path.name)
    _remove(folder.glob(f"{_PARTIAL}*"))


def partial_folder(folder: Path, fingerprint: str) -> Path:
    return folder / f"{_PARTIAL}{fingerprint}"


def unfinished(folder: Path) -> Path:
    """Where the latest interrupted run left its files. It need not exist."""
    found = folder.glob(f"{_PARTIAL}*")
    return max(found, key=lambda path: path.stat().st_mtime_ns, default=folder / _PARTIAL)


def drop_unfinished(folder: Path) -> None:
    if leftovers := list(folder.glob(f"{_PARTIAL}*")):
        notify(f"Discarding what an interrupted run left in {folder}.")
        _remove(leftovers)


def _remove(folders: Iterable[Path]) -> None:
    for folder in list(folders):
        shutil.rmtree(folder)
