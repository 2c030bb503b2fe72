"""A GGUF file on disk or on the hub, as a checkpoint's config, text files and tensors."""

import hashlib
import json
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ....runtime.system.errors import HotcoldError
from .architectures import translate
from .contents import Contents
from .header import File
from .text import Text


class GgufModel:
    """Opening one reads no weights, and refuses whatever could not be run."""

    def __init__(self, files: Sequence[File]) -> None:
        self._contents = Contents(files)
        self.config, self.tensors = translate(self._contents)
        self.size = sum(header.size for header in self._contents.headers)  # in bytes
        self._text = Text(self._contents.header)

    @cached_property
    def folder(self) -> Path:
        """All that a checkpoint has but its weights. It lasts as long as this does."""
        files = self._text.files() | {"config.json": json.dumps(self.config)}
        folder = Path(tempfile.mkdtemp(prefix="hotcold-gguf-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name, content in files.items():
            (folder / name).write_text(content, "utf-8")
        return folder

    def header_hash(self) -> bytes:
        """Of the settings, the tokenizer and the list of tensors, as they are stored."""
        digest = hashlib.sha256()
        for header in self._contents.headers:
            with header.file.open() as stream:
                digest.update(stream.read(header.start))
        return digest.digest()

    def mismatch(self, reason: str) -> HotcoldError:
        return self._contents.header.damaged(f"its weights do not match its settings: {reason}")
