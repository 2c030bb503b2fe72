"""A checkpoint's tensors, by name, whichever files hold them and whatever wrapped the model."""

import re
import zipfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from ...runtime.system.errors import HotcoldError, first_line
from .model_files import QUANTISATION_TENSOR, check_matrix_type, read_scheme
from .quantized.packings import Packing, Shape, find_packed
from .quantized.schemes import refuse

# What torch.compile, DDP, FSDP, Lightning, TRL and PEFT add to the names of what they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|module|_(fsdp|checkpoint)_wrapped_module|_forward_module"
    r"|pretrained_model|base_model\.model)\."
)
_PREFIX = re.compile(r"^((model|transformer)\.)+")  # present or not, by how it was saved
_ADAPTER = re.compile(r".*\.(lora_\w+|ia3_l|modules_to_save)(\..*)?")
# For kernels that round activations or the KV cache too, which ours do in their own way.
_ACTIVATION_SCALES = re.compile(
    r".*(\.|_proj_)(input|output|activation)_(scale|global_scale|zero_point)"
    r"|.*\.([qkv]_(scale|zero_point)|[kv]_proj\.[kv]_bias)"
)
EVERY_ROW = slice(None)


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

    def read_rows(self, name: str, rows: slice) -> torch.Tensor:
        if self.path.suffix != ".safetensors":
            whole = self.open()[1](name)
            return whole if rows == EVERY_ROW else whole[rows]
        file = safe_open(self.path, "pt")
        if rows == EVERY_ROW:
            return file.get_tensor(name)
        return file.get_slice(name)[slice(*rows.indices(self.shape(name)[0]))]

    def shape(self, name: str) -> Shape:
        if self.path.suffix != ".safetensors":
            return tuple(self.open()[1](name).shape)
        return self._shapes[name]

    @cached_property
    def _shapes(self) -> dict[str, Shape]:
        file = safe_open(self.path, "pt")
        return {name: tuple(file.get_slice(name).get_shape()) for name in list(file.keys())}


class UnpackedFile(WeightFile):
    """A file's quantised matrices, as floats. Their scales may be in other files."""

    def __init__(self, path: Path, packings: dict[str, Packing]) -> None:
        self.path, self._packings = path, packings
        self.types = {name: packing.kind for name, packing in packings.items()}

    def open(self) -> tuple[dict[str, str], Callable[[str], torch.Tensor]]:
        return self.types, lambda name: self.read_rows(name, EVERY_ROW)

    def read_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self._packings[name].read(rows)

    def shape(self, name: str) -> Shape:
        return self._packings[name].shape


class Stored(NamedTuple):
    file: WeightFile  # or anything with its `path`, `types` and `open`
    name: str

    @property
    def kind(self) -> str:
        return self.file.types[self.name]

    @property
    def shape(self) -> Shape:
        if hasattr(self.file, "shape"):
            return tuple(self.file.shape(self.name))
        return tuple(self.read().shape)

    def read(self, rows: slice = EVERY_ROW) -> torch.Tensor:
        """`rows` are of the first axis, such as some experts of a stack."""
        if hasattr(self.file, "read_rows"):
            return self.file.read_rows(self.name, rows)
        whole = self.file.open()[1](self.name)
        return whole if rows == EVERY_ROW else whole[rows]

    def check_type(self) -> None:
        check_matrix_type(self.file.path, self.name, self.kind)


def _unpacked(tensors: list[Stored]) -> list[Stored]:
    """With one float tensor in place of the pieces of each quantised one."""
    scales = next((each for each in tensors if QUANTISATION_TENSOR.fullmatch(each.name)), None)
    if not scales or not (scheme := read_scheme(scales.file.path.parent)):
        return tensors
    by_name = {each.name: each for each in tensors}
    by_file: dict[Path, dict[str, Packing]] = {}
    pieces = set[object]()
    for name, packing in find_packed(scheme, by_name):
        by_file.setdefault(by_name[packing.values.name].file.path, {})[name] = packing
        pieces.update(packing.pieces.values())
    files = [UnpackedFile(path, packings) for path, packings in by_file.items()]
    rest = [t for t in tensors if t not in pieces and not _ACTIVATION_SCALES.fullmatch(t.name)]
    return rest + [Stored(file, name) for file in files for name in file.types]


def find_tensors(files: list[WeightFile]) -> dict[str, Stored]:
    """As floats, by their bare names. Refuses an adapter's, and an unknown quantiser's."""
    found: dict[str, Stored] = {}
    for stored in _unpacked([Stored(file, name) for file in files for name in file.types]):
        file, name = stored
        if name.endswith(".weight"):
            stored.check_type()
        if QUANTISATION_TENSOR.fullmatch(name):
            refuse(f"{file.path} holds {name}, which no settings or other tensors explain")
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
