"""Reading one commit of a repository on the hub, with nothing kept in the hub's cache."""

import hashlib
import io
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

from huggingface_hub import HfApi, errors, hf_hub_url, utils
from huggingface_hub.file_download import http_get

from ...runtime.system.errors import HotcoldError, first_line
from ...runtime.system.files import Record, read_json
from ..sources.hub import using_hub

T = TypeVar("T")
CARD, RECEIPT, RECEIPT_VERSION = "README.md", "hotcold.json", 1
_ANSWER_SECONDS, _LARGEST_READ = 30, 2**26


class Receipt(Record, frozen=True, kw_only=True):
    """What `push` wrote, so that the next one can tell that from what people have."""

    kind: Literal["hotcold shared bundle"] = "hotcold shared bundle"
    version: Literal[1] = 1
    model: str
    identity: str  # of the checkpoint
    files: dict[str, str]  # each one's SHA-256


class NoRepository(HotcoldError):
    """The hub answers alike for one that does not exist, and one that is private to others."""


class Repository:
    def __init__(self, name: str, revision: str | None = None, token: str | None = None) -> None:
        self.name, self._token = name, token
        with using_hub(name, revision):
            try:
                info = HfApi(token=token).model_info(
                    name, revision=revision, files_metadata=True, timeout=_ANSWER_SECONDS
                )
            except errors.GatedRepoError:
                raise
            except errors.RepositoryNotFoundError:
                raise NoRepository(
                    f"{name} is not a folder, and the hub shows no such repository. "
                    "Check the name. If it is private, run `hf auth login`."
                ) from None
        self.commit, self.private, self.gated = info.sha or "main", info.private, info.gated
        files = info.siblings or []
        self.sizes = {file.rfilename: file.size for file in files}
        self._hashes = {file.rfilename: file.lfs.sha256 for file in files if file.lfs}

    def sha256(self, file: str) -> str:
        """The hub lists that of large files only."""
        return self._hashes.get(file) or hashlib.sha256(self.read(file)).hexdigest()

    def read(self, file: str) -> bytes:
        if (self.sizes[file] or 0) > _LARGEST_READ:
            raise HotcoldError(f"{self.name}/{file} is far too large for what it is. Check it.")
        self.download(file, content := io.BytesIO())
        return content.getvalue()

    def read_json(self, file: str, kind: type[T], version: int, remedy: str) -> T:
        with tempfile.TemporaryDirectory() as scratch:
            (path := Path(scratch) / file).write_bytes(self.read(file))
            try:
                return read_json(path, kind, version, remedy)
            except HotcoldError as error:
                raise type(error)(str(error).replace(str(path), f"{self.name}/{file}")) from None

    def download(
        self, file: str, into: BinaryIO, advance: Callable[[float], None] = lambda _: None
    ) -> None:
        """Goes on from where `into` is. `hf_hub_download` would start an interrupted file anew."""

        class Bar(nullcontext[Any]):  # in place of tqdm
            update = staticmethod(advance)

            def __init__(self, **_: object) -> None:
                super().__init__(self)

        with using_hub(self.name, None):
            try:
                http_get(
                    hf_hub_url(self.name, file, revision=self.commit),
                    into,
                    resume_size=into.tell(),
                    headers=utils.build_hf_headers(token=self._token),
                    expected_size=self.sizes[file],
                    tqdm_class=Bar,
                )
            except errors.GatedRepoError:
                raise
            except Exception as error:  # the hub client and its HTTP library share no base class
                raise HotcoldError(
                    f"{self.name}/{file} could not be downloaded ({first_line(error)}). "
                    "Repeat the command to go on."
                ) from None
