"""Turn a `--data` source (a file, a folder or a hub dataset) into a stream of documents."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from ..runtime.system.errors import HotcoldError, first_line
from ..runtime.system.files import user_path
from .columns import documents
from .decoding import check_encoding
from .local_files import SUPPORTED, UNSUPPORTED, EmptyFileError, check_file, kind_of, read_file
from .reading import NoTextError, Reading, naming
from .records import Document, Message

__all__ = ["Document", "Message", "Source", "Sources", "checked_sources", "read_source"]


class Source(msgspec.Struct, frozen=True):
    """A file, a folder or a hub dataset, and how to read it. What is not given is found."""

    name: str
    columns: tuple[str, ...] = ()
    encoding: str | None = None


Sources = str | Path | Sequence[str | Path | Source]

NO_TEXT = "no text found; give passages in a 'text' column, chats, or another --column"
HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[^:]*)(:(?P<split>[^:]*))?)?")


def check_source(source: str, encoding: str | None = None) -> None:
    """Refuse a missing, empty or unsupported source cheaply. Never uses the network."""
    check_encoding(encoding)
    with naming(source):
        if _hub_name(source):
            return
        path = user_path(source)
        if not source or not path.exists():
            raise HotcoldError(
                "no such file or folder; check the path, or name a hub dataset as owner/name"
            )
        if not path.is_dir():
            check_file(path, encoding)
        elif not any(_readable_files(path, Reading(source, encoding=encoding, quiet=True))):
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
        check_source(source.name, source.encoding)
    return sources


def read_source(source: Source | str, quiet: bool = False) -> Iterator[Document]:
    """Yield the source's passages and chats lazily, in file order, and say how they are read."""
    source = Source(source) if isinstance(source, str) else source
    check_source(source.name, source.encoding)
    reading = Reading(source.name, source.columns, source.encoding, quiet)
    with naming(source.name):
        path = user_path(source.name)
        if hub := _hub_name(source.name):
            found = documents(_hub_records(hub["name"], hub["config"], hub["split"]), reading)
        else:
            found = _read_folder(path, reading) if path.is_dir() else read_file(path, reading)
        if (first := next(found, None)) is None:
            raise HotcoldError(NO_TEXT)
        yield first
        yield from found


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


def _readable_files(folder: Path, reading: Reading) -> Iterator[tuple[Path, Reading]]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        entry = replace(reading, name=str(Path(reading.name, path.name)))
        if path.is_dir() and not path.is_symlink():  # a link could lead round in a circle
            yield from _readable_files(path, entry)
        elif not path.is_file():
            entry.tell("not a file", "skipped, since it is a link to a folder, or no regular file")
        elif kind_of(path) not in SUPPORTED:
            entry.tell(kind_of(path), f"skipped, as a folder's {kind_of(path)} files are")
        else:
            with naming(path.name), _skipping(entry):
                check_file(path, reading.encoding)
                yield path, entry


def _read_folder(folder: Path, reading: Reading) -> Iterator[Document]:
    has_text, refusals = False, list[str]()
    for path, entry in _readable_files(folder, reading):
        name = str(path.relative_to(folder))
        with naming(name), _skipping(entry, refusals):
            found = read_file(path, entry)
            if (first := next(found, None)) is None:
                raise NoTextError(NO_TEXT)
            has_text = True
            yield first
            yield from found
    if refusals and not has_text:
        raise HotcoldError(f"no text found, as in {refusals[0]}")


@contextmanager
def _skipping(file: Reading, refusals: list[str] | None = None) -> Iterator[None]:
    try:
        yield
    except EmptyFileError:
        pass
    except NoTextError as error:
        file.tell("no text", f"skipped: {error}")
        if refusals is not None:
            refusals.append(f"'{file.name}': {error}")
