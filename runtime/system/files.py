"""Writing files whole or not at all, and reading versioned JSON."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
import platformdirs

from .errors import HotcoldError, NewerFormat, first_line

T = TypeVar("T")


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Base of everything that is stored as JSON."""


def partial_name(name: str) -> str:
    return f".{name}.partial"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a hidden name to write to, which becomes `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(partial_name(path.name))
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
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
    return Path(os.environ.get("HOTCOLD_CACHE") or platformdirs.user_cache_dir("hotcold"))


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
