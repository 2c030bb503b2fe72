"""llama.cpp's own formats, made from the float checkpoint by its own quantiser."""

import ctypes
import re
import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp as llama

from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import atomic
from ...runtime.system.progress import notify
from ..quantizing.quantizer import Quantizer, dense_parts
from ..sources.checkpoint import Checkpoint
from ..storage.free_space import check_disk
from ..storage.staging import fingerprint
from .gguf_files import write_gguf
from .importance import Importance, importance_matrix
from .importance_text import ImportanceText
from .llama_cpp_peer import silence_log

_PREFIX = "LLAMA_FTYPE_MOSTLY_"
_FORMATS = re.compile(r"F16|Q[458]_[01]|Q\d_K(_[SML])?|IQ\d_\w+")
UNWEIGHTED = ("F16", "Q8_0")  # their quantisers take no notice of an importance matrix


def check_format(name: str) -> int:
    listed = (key.removeprefix(_PREFIX) for key in dir(llama) if key.startswith(_PREFIX))
    known = list(filter(_FORMATS.fullmatch, listed))
    if name not in known:
        raise HotcoldError(f"{name!r} is not a llama.cpp format. Choose from {', '.join(known)}.")
    return getattr(llama, _PREFIX + name)


class Formats:
    """Makes each file once, and keeps it in `folder`."""

    def __init__(self, folder: Path, checkpoint: Checkpoint, text: ImportanceText) -> None:
        self.folder, self.checkpoint, self.text = folder, checkpoint, text
        self.stem = checkpoint.identity[:32]

    def file(self, format: str) -> Path:
        if format == "F16":
            return self._halves()
        weighted = format not in UNWEIGHTED
        # The name says what it was made with, so a file made any other way is never taken for it.
        recipe = fingerprint(llama.__version__, self.text.samples if weighted else None)
        path = self.folder / f"{self.stem}.{recipe[:16]}.{format}.gguf"
        if not path.is_file():
            quantize(self._halves(), path, format, self._importance if weighted else None)
        return path

    @cached_property
    def _importance(self) -> Importance:
        return importance_matrix(self.checkpoint, self.text.samples)

    def _halves(self) -> Path:
        spec, path = self.checkpoint.spec, self.folder / f"{self.stem}.F16.gguf"
        if not path.is_file():
            check_disk({self.folder / self.stem: 4 * spec.parameters})
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(
                dir=self.folder, ignore_cleanup_errors=True
            ) as scratch:
                write_gguf(
                    spec, dense_parts(Quantizer(self.checkpoint, "f16"), Path(scratch)), path
                )
        return path


def quantize(halves: Path, path: Path, format: str, importance: Importance | None) -> None:
    notify(f"llama.cpp is quantising to {format}.")
    silence_log()
    options = llama.llama_model_quantize_default_params()
    options.ftype = check_format(format)
    if importance:
        options.imatrix = _entries(importance)
    with atomic(path) as partial:
        if llama.llama_model_quantize(bytes(halves), bytes(partial), ctypes.byref(options)):
            raise HotcoldError(
                f"llama.cpp could not write {path}. Check the free space, or try another format."
            )


def _entries(importance: Importance) -> Any:
    """They point into its arrays. The last one stays empty, which ends the list."""
    entry, floats = llama.llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
    found = (entry(n.encode(), a.ctypes.data_as(floats), a.size) for n, a in importance.items())
    return (entry * (len(importance) + 1))(*found)
