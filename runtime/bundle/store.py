"""The bundles that are kept by name in the user's data folder. See docs/formats.md.

Each name has a folder, whose record says which bundle within it is current. A new bundle is made
beside the old one, and takes its place when the record is rewritten. So a reader never meets a
mixture of the two, and a program that runs the old one keeps the files that it has mapped.
"""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from msgspec import UNSET, Meta, UnsetType

from ..system.errors import HotcoldError
from ..system.files import Record, check_not_in_use, move, read_json, user_path, write_json
from ..system.locks import LOCK, exclusive
from ..system.progress import track
from .manifest import BUNDLE_VERSION, MANIFEST, PLACEMENT, Manifest
from .reader import Bundle

ENTRY, ENTRY_VERSION = "entry.json", 1
_NAME = re.compile(r"[a-z0-9]([a-z0-9._-]{0,126}[a-z0-9])?")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")
_NEXT, _MARKER = "next", ".hotcold"


class Pulled(Record, frozen=True, kw_only=True):
    """The source is a bundle that is shared on the hub, and this was downloaded from it."""

    commit: str  # of that repository, where the manifest's is the checkpoint's
    fingerprint: str


class _Stored(Record, frozen=True, kw_only=True):
    kind: Literal["hotcold stored model"] = "hotcold stored model"
    version: Literal[1] = 1
    source: str
    bundle: Annotated[str, Meta(pattern=r"\Abundle-[0-9a-f]{8}\Z")]
    pulled: Pulled | UnsetType = UNSET


@dataclass(frozen=True)
class Entry:
    name: str
    folder: Path  # of its bundle, and another whenever that is replaced
    source: str  # what it was made from: a name on the hub, or a whole path
    bytes: int
    modified: datetime
    pulled: Pulled | None = None

    @property
    def is_as_pulled(self) -> bool:
        """If so, it can be downloaded again. Calibrating it here ends that."""
        return self.pulled is not None and self.pulled.fingerprint == self.manifest().fingerprint

    def manifest(self) -> Manifest:
        return read_json(self.folder / MANIFEST, Manifest, BUNDLE_VERSION, _remedy(self.name))


def root() -> Path:
    home = os.environ.get("HOTCOLD_HOME") or platformdirs.user_data_dir("hotcold", appauthor=False)
    return user_path(home).absolute() / "models"


def names() -> list[str]:
    """All that take room, the damaged and the unfinished too."""
    found = {path.parent.name for mark in (_MARKER, ENTRY) for path in root().glob(f"*/{mark}")}
    return sorted(filter(_NAME.fullmatch, found))


def entries() -> list[Entry]:
    """By name. The damaged and the unfinished are left out."""
    found = []
    for name in names():
        with suppress(HotcoldError):
            found.append(find(name))
    return [entry for entry in found if entry]


def find(name: str) -> Entry | None:
    """Case does not matter. Any text is safe to look for: what is not a plain name is not found."""
    name = name.lower()
    if not _NAME.fullmatch(name) or not (record := root() / name / ENTRY).is_file():
        return None
    stored = read_json(record, _Stored, ENTRY_VERSION, _remedy(name))
    folder = record.with_name(stored.bundle)
    try:
        size = sum(path.stat().st_size for path in folder.iterdir())
        modified = datetime.fromtimestamp(record.stat().st_mtime, UTC)
    except FileNotFoundError:
        raise HotcoldError(f"{folder} is missing. {_remedy(name)}") from None
    return Entry(name, folder, stored.source, size, modified, stored.pulled or None)


def get(name: str) -> Entry:
    if not (entry := find(name)):
        raise unknown(name)
    return entry


def unknown(name: str) -> HotcoldError:
    return HotcoldError(f"No stored model is named {name}. `hotcold list` shows those that are.")


def made_from(source: str) -> list[Entry]:
    return [entry for entry in entries() if same_source(entry.source, source)]


def same_source(one: str, other: str) -> bool:
    """The hub ignores case in its names, and some file systems do not."""
    return one == other or (not Path(one).is_absolute() and one.lower() == other.lower())


def holding(folder: Path) -> Entry | None:
    """The entry whose bundle this is."""
    entry = find(folder.absolute().parent.name)
    return entry if entry and entry.folder.resolve() == folder.resolve() else None


def name_of(folder: Path) -> str:
    """A bundle's stored name, or else its folder's."""
    return entry.name if (entry := holding(folder)) else folder.resolve().name


def next_folder(name: str) -> Path:
    """Where its next bundle is made."""
    return root() / check_name(name) / _NEXT


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name.lower()):
        raise HotcoldError(
            f"{name!r} cannot name a model. Use up to 128 letters and digits, with . _ or - inside."
        )
    if sys.platform == "win32" and _WINDOWS_DEVICE.fullmatch(name.lower()):
        raise HotcoldError(f"Windows keeps the name {name!r} for a device. Give another --name.")
    return name.lower()


@contextmanager
def replacing(name: str, source: str, pulled: Pulled | None = None) -> Iterator[Path]:
    """Yields a folder to make a bundle in, which keeps what an interrupted run left there.

    If all goes well that bundle is then the one of this name, and all else under it is deleted.
    """
    with _locked(check_name(name)) as home:
        yield next_folder(name)
        current = move(next_folder(name), home / f"bundle-{secrets.token_hex(4)}")
        stored = _Stored(source=source, bundle=current.name, pulled=pulled or UNSET)
        write_json(home / ENTRY, stored)
        for folder in _folders(home) - {current}:
            shutil.rmtree(folder, ignore_errors=True)  # what Windows keeps is left to `tidy`


def add(name: str, bundle: Path) -> Entry:
    """Store a copy of a bundle."""
    opened = Bundle(bundle)
    source = entry.source if (entry := holding(opened.folder)) else str(opened.folder.resolve())
    files, pulled = [*opened.manifest.files, PLACEMENT, MANIFEST], entry.pulled if entry else None
    if pulled:  # its card and licence go along
        files = [path.name for path in opened.folder.glob("[!.]*") if path.is_file()]
    with replacing(name, source, pulled) as folder:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for file in track(files, f"Copying to {name}"):
            shutil.copyfile(opened.folder / file, folder / file)
    return get(name)


def confirm(name: str) -> Entry:
    """Note that it has just been found to match its source."""
    (root() / check_name(name) / ENTRY).touch()
    return get(name)


def remove(name: str) -> None:
    if (name := name.lower()) not in names():
        raise unknown(name)
    with _locked(name) as home:
        check_not_in_use(path for folder in _folders(home) for path in folder.rglob("*"))
        (home / ENTRY).unlink(missing_ok=True)
        for folder in _folders(home):
            shutil.rmtree(folder)


def tidy() -> None:
    """Delete what is left of bundles that were replaced while they were in use."""
    for name in names():
        if len(_bundles(root() / name)) > 1:
            with suppress(HotcoldError, OSError), _locked(name) as home:
                for folder in _bundles(home) - {get(name).folder}:
                    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(name: str) -> Iterator[Path]:
    home = root() / name
    if home.exists() and name not in names() and any(home.iterdir()):
        raise HotcoldError(f"{home} is not empty and is not hotcold's. Give another --name.")
    home.mkdir(parents=True, exist_ok=True)
    (home / _MARKER).touch()
    with ExitStack() as afterwards, exclusive(home, f"making {name}"):
        afterwards.callback(_drop_if_empty, home)  # only if the lock was ours
        yield home


def _drop_if_empty(home: Path) -> None:
    """It has been removed, or was never begun."""
    if not _folders(home) and not (home / ENTRY).exists():
        for mark in (LOCK, _MARKER):
            (home / mark).unlink(missing_ok=True)
        with suppress(OSError):  # what someone else has put there stays
            home.rmdir()


def _bundles(home: Path) -> set[Path]:
    return set(home.glob("bundle-" + "[0-9a-f]" * 8))


def _folders(home: Path) -> set[Path]:
    """Its bundles, any that is being made, and the work for that."""
    return {*_bundles(home), *home.glob(_NEXT), *home.glob(f"{_NEXT}.work")}


def _remedy(name: str) -> str:
    return f"Remove it with `hotcold rm {name}`, and run the model again."
