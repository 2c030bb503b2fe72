"""One quantisation among a hub repository's GGUF files, readable before it is downloaded."""

import io
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub
from huggingface_hub import errors, utils

from ....runtime.system.errors import HotcoldError
from ..hub import cache_of, fetch_files, using_hub
from .contents import split_names
from .header import File, LocalFile

TAGGED_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*):(\w[\w./+-]*)")
_ENDING = r"(-\d{5}-of-\d{5})?\.gguf"
_TAG = re.compile(rf"(?<![a-z\d])((UD-)?([IT]?Q|B?F|MXFP|NVFP)\d\w*){_ENDING}$", re.IGNORECASE)
_COMPANION = re.compile(r"mmproj|imatrix[^-.]*\.gguf$|(^|/)(mtp|eagle3)-", re.IGNORECASE)
_READ_AHEAD = 2**22


class HubFiles:
    def __init__(self, model: str, revision: str | None) -> None:
        """Cached files are used as they are, so that they are the same every time."""
        self._repository, _, tag = model.partition(":")
        self._sizes: dict[str, int] = {}
        with using_hub(self._repository, revision):
            self._folder, self._names = self._cached(tag, revision) or self._listed(tag, revision)
        self.commit, self.paths = self._folder.name, [self._folder / n for n in self._names]

    def needs(self) -> dict[Path, int]:
        """For `check_disk`. Empty if nothing is left to download."""
        size = sum(self._sizes[name] for name in self._absent())
        return {cache_of(self._repository) / "blobs": size} if self._absent() else {}

    def files(self) -> list[File]:
        return [
            _RemoteFile(self._repository, self.commit, name, self._sizes[name])
            if name in self._absent()
            else LocalFile(self._folder / name)
            for name in self._names
        ]

    def download(self) -> None:
        with using_hub(self._repository, self.commit):
            fetch_files(self._repository, self.commit, self._absent())

    def _absent(self) -> list[str]:
        return [name for name in self._names if not (self._folder / name).is_file()]

    def _cached(self, tag: str, revision: str | None) -> tuple[Path, list[str]] | None:
        cache = cache_of(self._repository)
        reference = cache / "refs" / (revision or "main")
        commit = reference.read_text().strip() if reference.is_file() else revision
        if not commit or not (folder := cache / "snapshots" / commit).is_dir():
            return None
        listing = [path.relative_to(folder).as_posix() for path in folder.rglob("*.gguf")]
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = huggingface_hub.get_cached_repo_tree(self._repository, revision=commit)
            listing = [file.path for file in tree]
        with suppress(HotcoldError):
            names = _choose(self._repository, tag, listing)
            return (folder, names) if all((folder / n).is_file() for n in names) else None
        return None

    def _listed(self, tag: str, revision: str | None) -> tuple[Path, list[str]]:
        # Fetching any file records the commit and its listing. All repositories have this one.
        folder = fetch_files(self._repository, revision, [".gitattributes"])
        tree = huggingface_hub.get_cached_repo_tree(self._repository, revision=folder.name)
        self._sizes = {file.path: file.size for file in tree}
        return folder, _choose(self._repository, tag, self._sizes)


def choices_among(listing: Collection[str]) -> list[str]:
    """What may follow the colon."""
    firsts = sorted(name for name in _first_files(listing) if not _COMPANION.search(name))
    tags = [match[1] if (match := _TAG.search(name)) else name for name in firsts]
    return [t if tags.count(t) == 1 else name for t, name in zip(tags, firsts, strict=True)]


def _first_files(listing: Collection[str]) -> set[str]:
    return {split_names(name)[0] for name in listing if name.lower().endswith(".gguf")}


def _choose(repository: str, tag: str, listing: Collection[str]) -> list[str]:
    """`tag` is a file's name, or how it ends."""
    ending = re.compile(rf"(^|[-./]){re.escape(tag)}{_ENDING}$|_{re.escape(tag)}\.gguf$", re.I)
    models = (name for name in _first_files(listing) if not _COMPANION.search(name))
    found = [tag] if tag in listing else sorted(filter(ending.search, models))
    # Q4_K_M is not UD-Q4_K_M where there are both, nor a second copy in several files.
    found = [n for n in found if (own := _TAG.search(n)) and own[1].lower() == tag.lower()] or found
    stems = {re.sub(f"{_ENDING}$", "", name) for name in found}
    found = [min(found, key=len)] if len(stems) == 1 else found
    if len(found) > 1:
        raise HotcoldError(
            f"{repository} has several files for {tag}: {', '.join(found)}. "
            f"Name one, as in {repository}:{found[0]}."
        )
    if not found:
        choices = ", ".join(choices_among(listing))
        remedy = f"It has: {choices}." if choices else f"It has none at all: leave out :{tag}."
        raise HotcoldError(f"{repository} has no GGUF file for {tag}. {remedy}")
    names = split_names(found[0])
    for name in (name for name in names if name not in listing):
        raise HotcoldError(f"{repository} lacks {name}. Choose another quantisation.")
    return names


@dataclass(frozen=True)
class _RemoteFile:
    repository: str
    commit: str
    name: str
    size: int

    def open(self) -> BinaryIO:
        return io.BufferedReader(_Ranges(self), _READ_AHEAD)

    def read(self, start: int, count: int) -> bytes:
        url = huggingface_hub.hf_hub_url(self.repository, self.name, revision=self.commit)
        wanted = {"Range": f"bytes={start}-{start + count - 1}", "Accept-Encoding": "identity"}
        headers = utils.build_hf_headers() | wanted
        with (
            using_hub(self.repository, self.commit),
            utils.http_stream_backoff("GET", url, headers=headers, max_retries=2) as response,
        ):
            utils.hf_raise_for_status(response)
            skipped = 0 if response.status_code == 206 else start  # a mirror may ignore ranges
            content = bytearray()
            for piece in response.iter_bytes():
                content += piece[skipped:]
                skipped = max(0, skipped - len(piece))
                if len(content) >= count:
                    break
        return bytes(content[:count])

    def __str__(self) -> str:
        return f"{self.repository}:{self.name}"


class _Ranges(io.RawIOBase):
    def __init__(self, file: _RemoteFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._file.size - self._position)
        content = self._file.read(self._position, count) if count > 0 else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
