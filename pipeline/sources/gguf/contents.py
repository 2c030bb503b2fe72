"""What a model's GGUF file holds, or all its split files together. Other kinds are refused."""

import re
from collections.abc import Sequence

from ....runtime.system.errors import HotcoldError
from .header import MAGIC, POWERINFER_MAGIC, File, GgufHeader
from .packed import Packed, tensors_of

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")
_NOT_MODELS = {  # by general.type
    "adapter": "a LoRA adapter, which hotcold does not apply. Merge it with llama-export-lora, "
    "and give the result",
    "mmproj": "a projector for images or sound (an mmproj). Give the language model's own file",
    "imatrix": "an importance matrix, which has no weights. Give the model's own file",
}


def split_names(name: str) -> list[str]:
    """Of all the files that belong with this one, in order."""
    if not (match := _SPLIT.fullmatch(name)) or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))]


class ModelHeader(GgufHeader):
    def check_magic(self, magic: bytes) -> None:
        if magic == POWERINFER_MAGIC:
            raise HotcoldError(
                f"{self.file} is PowerInfer's kind of GGUF file. Give it to `hotcold import`."
            )
        if magic in _OLDER_MAGICS:
            raise HotcoldError(f"{self.file} is in the GGML format of before GGUF. Get a GGUF.")
        if magic == b"vers" and self.size < 1024:
            raise HotcoldError(
                f"{self.file} is a Git LFS pointer, not the weights. Run `git lfs pull`."
            )
        if magic != MAGIC:
            raise HotcoldError(f"{self.file} is not a GGUF file. Check the path and the download.")


class Contents:
    def __init__(self, files: Sequence[File]) -> None:
        self.header = first = ModelHeader(files[0])  # the only one that has the model's settings
        _check_is_model(first)
        if (count := first.get("split.count", int, 1) or 1) != len(files):
            raise HotcoldError(
                f"{first.file} says that its model has {count} file{'s' * (count > 1)}, and its "
                f"name says {len(files)}. Keep the names that the files were published with."
            )
        self.headers = [first, *map(ModelHeader, files[1:])]
        self.tensors: dict[str, Packed] = {}
        for number, header in enumerate(self.headers):
            own = tensors_of(header)
            if header.get("split.no", int, 0) != number or own.keys() & self.tensors.keys():
                raise header.damaged(f"it is not file {number + 1} of this model's {count}")
            self.tensors |= own
        if (stated := first.get("split.tensors.count", int, None)) not in (None, len(self.tensors)):
            raise first.damaged(f"its files hold {len(self.tensors)} of {stated} tensors")
        if not self.tensors:
            raise HotcoldError(f"{first.file} has no weights. Give the model's own GGUF file.")


def _check_is_model(header: GgufHeader) -> None:
    kind = header.get("general.type", str, "model")
    if header.get("general.architecture", str, "") == "clip":  # older ones have no type
        kind = "mmproj"
    if kind != "model":
        what = _NOT_MODELS.get(kind, f"of the type {kind[:40]!r}. Give the model's own file")
        raise HotcoldError(f"{header.file} is {what}.")
