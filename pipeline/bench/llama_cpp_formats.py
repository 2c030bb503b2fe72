"""llama.cpp's own formats, made from the float checkpoint by its own quantiser."""

import ctypes
import re
import tempfile
from pathlib import Path

import llama_cpp as llama

from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import atomic
from ...runtime.system.progress import notify
from ..quantizing.quantizer import Quantizer, dense_parts
from ..sources.checkpoint import Checkpoint
from ..storage.free_space import check_disk
from .gguf_files import write_gguf
from .llama_cpp_peer import silence_log

_PREFIX = "LLAMA_FTYPE_MOSTLY_"
# The others need an importance matrix.
_PLAIN = re.compile(r"F16|Q[458]_[01]|Q[26]_K|Q[345]_K_[SML]|IQ4_(NL|XS)")


def check_format(name: str) -> int:
    listed = (key.removeprefix(_PREFIX) for key in dir(llama) if key.startswith(_PREFIX))
    known = list(filter(_PLAIN.fullmatch, listed))
    if name.upper() not in known:
        raise HotcoldError(f"{name!r} is not a llama.cpp format. Choose from {', '.join(known)}.")
    return getattr(llama, _PREFIX + name.upper())


def quantized_file(folder: Path, checkpoint: Checkpoint, format: str) -> Path:
    spec, stem = checkpoint.spec, checkpoint.identity[:32]
    halves, path = (folder / f"{stem}.{name}.gguf" for name in ("F16", format.upper()))
    if not halves.is_file():
        check_disk({folder / stem: 4 * spec.parameters})
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            write_gguf(spec, dense_parts(Quantizer(checkpoint, "f16"), Path(scratch)), halves)
    if not path.is_file():
        notify(f"llama.cpp is quantising to {format.upper()}.")
        silence_log()
        options = llama.llama_model_quantize_default_params()
        options.ftype = check_format(format)
        with atomic(path) as partial:
            files = bytes(halves), bytes(partial)
            if llama.llama_model_quantize(*files, ctypes.byref(options)):
                raise HotcoldError(f"llama.cpp could not write {path}. Check the free space.")
    return path
