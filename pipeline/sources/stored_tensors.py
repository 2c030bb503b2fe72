"""A checkpoint's tensors, by name, whichever files hold them and whatever wrapped the model."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from ...runtime.system.errors import HotcoldError, first_line
from .families.family import refuse_quantised
from .model_files import QUANTISATION_TENSOR, check_matrix_type

# What torch.compile, DDP, FSDP, Lightning, TRL and PEFT add to the names of what they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module|_forward_module"
    r"|pretrained_model|base_model\.model)\."
)
_PREFIX = re.compile(r"^((model|transformer)\.)+")  # present or not, by how it was saved
_ADAPTER = re.compile(r".*\.(lora_\w+|ia3_l|modules_to_save)(\..*)?")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def bare(name: str) -> str:
    """As the families spell it."""
    return _PREFIX.sub("", unwrapped(name))


class WeightFile:
    """Reopened for each read, so that no pages stay mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise HotcoldError(f"{path}, a shard of the weights, is missing. Download it again.")
        try:
            self.types, _ = self.open()
        except Exception as error:  # safetensors, pickle and torch share no base class
            if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https:"):
                raise HotcoldError(
                    f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`."
                ) from None
            raise HotcoldError(
                f"{path} is damaged or holds more than tensors ({first_line(error)}). "
                "Download it again."
            ) from None

    def open(self) -> tuple[dict[str, str], Callable[[str], torch.Tensor]]:
        """Each tensor's type, and a function that reads one."""
        if self.path.suffix == ".safetensors":
            file = safe_open(self.path, "pt")
            return {n: file.get_slice(n).get_dtype() for n in list(file.keys())}, file.get_tensor
        mappable = zipfile.is_zipfile(self.path)
        state = torch.load(self.path, map_location="cpu", weights_only=True, mmap=mappable)
        tensors = {name: value for name, value in state.items() if torch.is_tensor(value)}
        types = {name: str(value.dtype).removeprefix("torch.") for name, value in tensors.items()}
        return types, tensors.__getitem__


class Stored(NamedTuple):
    file: WeightFile
    name: str

    def read(self) -> torch.Tensor:
        return self.file.open()[1](self.name)

    def check_type(self) -> None:
        check_matrix_type(self.file.path, self.name, self.file.types[self.name])


def find_tensors(files: list[WeightFile]) -> dict[str, Stored]:
    """By their bare names. Refuses those that belong to a quantiser or an adapter."""
    found: dict[str, Stored] = {}
    for stored in (Stored(file, name) for file in files for name in file.types):
        file, name = stored
        if name.endswith(".weight"):
            stored.check_type()
        if QUANTISATION_TENSOR.fullmatch(name):
            refuse_quantised(f"{file.path} holds {name}")
        if _ADAPTER.fullmatch(name):
            raise HotcoldError(
                f"{file.path} holds a LoRA or other adapter ({name}), which hotcold does not "
                "apply. Save PEFT's merge_and_unload() in a new folder, and give that."
            )
        other = found.setdefault(bare(name), stored)
        if other is not stored and not torch.equal(other.read(), stored.read()):
            raise HotcoldError(
                f"{name} is stored twice with different values, in {other.file.path} and "
                f"{file.path.name}. Remove what is stale, or download the model again."
            )
    return found


def check_finite(stored: Stored, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
        raise HotcoldError(
            f"{stored.name} in {stored.file.path} has values that are not finite, so the model "
            "is damaged. Download it again."
        )
    return tensor
