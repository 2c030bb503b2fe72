"""Turn a `--data` source (a file, a folder or a hub dataset) into a stream of documents."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ..runtime.errors import HotcoldError, first_line
from .local_files import SUPPORTED, UNSUPPORTED, check_file, kind_of, read_file
from .records import Document, Message, NoTextError, documents

__all__ = ["Document", "Message", "Source", "Sources", "checked_sources", "read_source"]


class Source(msgspec.Struct, frozen=True):
    """A file, a folder or a hub dataset, and how to read it. What is not given is found."""

    name: str
    columns: tuple[str, ...] = ()
    encoding: str | None = None


Sources = str | Path | Sequence[str | Path | Source]

HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^:]*)(:(?P<split>[^:]*))?)?")


def check_source(source: str) -> None:
    """Refuse a missing, empty or unsupported source cheaply. Never uses the network."""
    with _naming(source):
        if _hub_name(source):
            return
        path = Path(source).expanduser()
        if not source or not path.exists():
            raise HotcoldError(
                "no such file or folder; check the path, or name a hub dataset as owner/name"
            )
        if not path.is_dir():
            check_file(path)
        elif not any(_readable_files(path)):
            raise HotcoldError("nothing readable in the folder; add text, JSON, CSV or Parquet")


def checked_sources(
    data: Sources, column: str | Sequence[str] = (), encoding: str | None = None
) -> list[Source]:
    """`column` and `encoding` go to each name. A `Source` keeps its own."""
    columns = (column,) if isinstance(column, str) else tuple(column or ())
    sources = [
        source if isinstance(source, Source) else Source(str(source), columns, encoding)
        for source in ([data] if isinstance(data, str | Path) else data)
    ]
    if not sources and (columns or encoding):
        raise HotcoldError("--column and --encoding say how to read --data. Give --data too.")
    for source in sources:
        check_source(source.name)
    return sources


def read_source(given: Source | str) -> Iterator[Document]:
    """Yield the source's passages and chats lazily, in file order."""
    source = given if isinstance(given, str) else given.name
    check_source(source)
    with _naming(source):
        path = Path(source).expanduser()
        if hub := _hub_name(source):
            found = documents(_hub_records(hub["name"], hub["config"], hub["split"]))
        else:
            found = _read_folder(path) if path.is_dir() else read_file(path)
        if (first := next(found, None)) is None:
            raise HotcoldError("no text found; give passages in a 'text' column, or chats")
        yield first
        yield from found


@contextmanager
def _naming(source: str) -> Iterator[None]:
    """Start every error with the name of what was being read."""
    try:
        yield
    except HotcoldError as error:
        raise HotcoldError(" ".join(f"'{source}': {error}".splitlines())) from error
    except (OSError, RuntimeError) as error:  # RuntimeError: ~name of an unknown user
        raise HotcoldError(
            f"{source!r}: cannot be read ({first_line(error)}); check the path and its permissions"
        ) from error


def _hub_name(source: str) -> re.Match[str] | None:
    """Parse a hub name, unless the source could be a mistyped path."""
    if match := HUB_NAME.fullmatch(source):
        path = Path(match["name"])
        names_a_file = path.suffix and kind_of(path) in SUPPORTED | UNSUPPORTED
        if not names_a_file and not path.parent.is_dir():
            return match
    return None


def _hub_records(name: str, config: str | None, split: str | None) -> Iterator[object]:
    import datasets  # slow to import

    try:
        rows = datasets.load_dataset(name, config or None, split=split or None, streaming=True)
        if not split:
            rows = rows["train"] if "train" in rows else next(iter(rows.values()))
        yield from rows.decode(False) if rows.features else rows  # leave images and audio alone
    except Exception as error:  # the hub client and the loaders share no base class
        raise HotcoldError(
            f"cannot read this hub dataset ({first_line(error)}); check the connection and the "
            "name (owner/name[:config[:split]]), or give a local file"
        ) from error


def _readable_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():  # a link could lead round in a circle
            yield from _readable_files(path)
        elif path.is_file() and kind_of(path) in SUPPORTED:
            with _naming(path.name), suppress(NoTextError):
                check_file(path)
                yield path


def _read_folder(folder: Path) -> Iterator[Document]:
    for path in _readable_files(folder):
        with _naming(str(path.relative_to(folder))), suppress(NoTextError):
            yield from read_file(path)
