"""Writing files whole or not at all, and reading versioned JSON."""

import errno
import gc
import hashlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from .errors import HotcoldError, NewerFormat, first_line

T = TypeVar("T")

_PAUSES = (0.01, 0.04, 0.15, 0.3, 0.5, 1) if sys.platform == "win32" else ()  # seconds


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Base of everything that is stored as JSON."""


def partial_name(name: str) -> str:
    return f".{name}.partial"


def move(source: Path, destination: Path) -> Path:
    """Windows refuses while either is open, which a reader or a virus scanner is for a moment."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return source.replace(destination)
        gc.collect()  # it may be a bundle that we have finished with
        time.sleep(pause)
    try:
        return source.replace(destination)
    except PermissionError as error:
        reason = "In use by another program, or read-only" if _PAUSES else error.strerror
        raise PermissionError(errno.EACCES, reason, str(destination)) from None


def check_not_in_use(paths: Iterable[Path]) -> None:
    """Windows cannot replace or delete an open file. Find that out before changing anything."""
    for path in filter(Path.is_file, paths):
        try:
            move(path, path)
        except PermissionError:
            raise HotcoldError(
                f"{path} is in use. Close the program that is running it, then run this again."
            ) from None


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden name to write to, which becomes `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(partial_name(path.name))
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        move(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


class _Versioned(msgspec.Struct):
    version: int


def check_version(path: Path, found: int, version: int) -> None:
    if found > version:
        raise NewerFormat(
            f"{path} has format version {found}, and this hotcold reads up to {version}. "
            "Upgrade hotcold."
        )


def read_json(path: Path, kind: type[T], version: int, remedy: str) -> T:
    """A `kind` that has had other versions has `upgraded`, which takes and gives plain fields."""
    try:
        text = path.read_bytes()
        found = msgspec.json.decode(text, type=_Versioned).version
        check_version(path, found, version)
        if found < version and (upgraded := getattr(kind, "upgraded", None)):
            text = msgspec.json.encode(upgraded(msgspec.json.decode(text)))
        return msgspec.json.decode(text, type=kind)
    except FileNotFoundError:
        raise HotcoldError(f"{path} is missing. {remedy}") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise HotcoldError(f"{path} is damaged ({first_line(error)}). {remedy}") from None


def cache_root() -> Path:
    given = os.environ.get("HOTCOLD_CACHE")
    return Path(given or platformdirs.user_cache_dir("hotcold", appauthor=False))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def user_path(given: str | Path) -> Path:
    """With a leading ~ or ~USER as that home folder."""
    try:
        return Path(given).expanduser()
    except RuntimeError:
        raise HotcoldError(
            f"{given} names a home folder that is not known. Give the whole path."
        ) from None
