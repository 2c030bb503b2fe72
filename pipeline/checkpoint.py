"""Reading a Hugging Face checkpoint one part at a time, under our tensor names."""

import hashlib
import re
import zipfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import msgspec
import torch
from safetensors import safe_open

from ..predictors.ffn import Tensors
from ..runtime.architecture import SEGMENT, SHARED
from ..runtime.errors import HotcoldError, first_line
from ..runtime.manifest import CHAT_TEMPLATE, HEAD, TextSettings
from .download import TOKENIZER_FILES, commit_of, find_model, read_settings, weight_files
from .families import describe
from .families.family import Description
from .half_range import fit_half_range
from .sampling_defaults import stated_sampling
from .tokenizer_export import export_tokenizer

_TEXT_FILES = (*TOKENIZER_FILES, "merges.txt", "tokenizer_config.json", CHAT_TEMPLATE)
PREFIX = re.compile(r"^(model|transformer)\.")  # present or not, by how it was saved
_SAMPLES_PER_FILE, _SAMPLE_BYTES = 4096, 4096


class WeightFile:
    """Reopened for each read, so that no pages stay mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.names, _ = self.open()
        except Exception as error:  # safetensors, pickle and torch share no base class
            raise HotcoldError(
                f"{path} is missing, damaged or holds more than tensors ({first_line(error)}). "
                "Download it again."
            ) from None

    def open(self) -> tuple[list[str], Callable[[str], torch.Tensor]]:
        if self.path.suffix == ".safetensors":
            file = safe_open(self.path, "pt")
            return list(file.keys()), file.get_tensor
        mappable = zipfile.is_zipfile(self.path)
        state = torch.load(self.path, map_location="cpu", weights_only=True, mmap=mappable)
        return list(state), state.__getitem__


def samples_of(path: Path) -> bytes:
    """From all through a file that is too large to hash whole."""
    size, samples = path.stat().st_size, []
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
            file.seek(offset)
            samples.append(file.read(_SAMPLE_BYTES))
    return b"".join(samples)


def _join(*tensors: torch.Tensor) -> torch.Tensor:
    return torch.cat(tensors) if tensors[1:] else tensors[0]


def _sources(spelling: Description, part: str, tensor: str) -> list[str]:
    stack, _, layer = part.partition(".")
    names = spelling.names[stack]
    if tensor in names:
        sources, suffix = names[tensor], "" if tensor.endswith(".weight") else ".weight"
    else:
        module, _, kind = tensor.rpartition(".")
        sources, suffix = names[module], ".bias" if kind == "bias" else ".weight"
    return [s.format(layer) + suffix for s in ([sources] if isinstance(sources, str) else sources)]


class Checkpoint:
    def __init__(
        self, model: str, activation: str | None = None, revision: str | None = None
    ) -> None:
        """`activation` replaces the one in its config. `revision` is a branch, tag or commit."""
        self.folder, self.activation = find_model(model, activation, revision), activation
        local = Path(model).expanduser().resolve() == self.folder
        self.name, self.location = (self.folder.name, str(self.folder)) if local else (model, model)
        self.commit = commit_of(self.folder)
        self.config = read_settings(self.folder / "config.json")
        self._description = describe(self.config, activation)
        self._files = [WeightFile(path) for path in weight_files(self.folder)]
        if not self._files:
            raise HotcoldError(
                f"{model} has no model.safetensors or pytorch_model.bin. Download its weights."
            )
        self._stored = {
            PREFIX.sub("", name): (file, name) for file in self._files for name in file.names
        }
        self.architecture = self._description.architecture
        if self.architecture.tied_head and self._has_own_head():
            self.architecture = msgspec.structs.replace(self.architecture, tied_head=False)
        spellings = self._description, *self._description.other_spellings
        self._spelling = max(spellings, key=lambda s: len(self._needed(s) & self._stored.keys()))
        self._check_names()

    def load(self, part: str) -> Tensors:
        """As float32, with the down matrix transposed, and rescaled if float16 needs that."""
        readers: dict[WeightFile, Callable[[str], torch.Tensor]] = {}

        def read(source: str) -> torch.Tensor:
            file, name = self._stored[source]
            if file not in readers:
                readers[file] = file.open()[1]
            return readers[file](name).float()

        tensors, converts = {}, self._spelling.convert
        for name, shape in self.architecture.shapes(part).items():
            sources = _sources(self._spelling, part, name)
            convert = converts.get(f"{part}/{name}") or converts.get(name) or _join
            try:
                tensor = convert(*map(read, sources))
                tensor = tensor.T if name == f"{SEGMENT}.down.weight" else tensor
            except (IndexError, RuntimeError):
                tensor = torch.empty(0)
            if tensor.shape != shape:
                raise self._mismatch(f"{sources[0]} has another shape than config.json says")
            tensors[name] = tensor
        if part != SHARED:
            fit_half_range(self.architecture, tensors)
        return tensors

    @cached_property
    def identity(self) -> str:
        """A hash of the settings, the tokenizer and samples from all through the weights."""
        digest = hashlib.sha256(msgspec.json.encode(self.architecture))
        for name in _TEXT_FILES:
            if (self.folder / name).is_file():
                digest.update((self.folder / name).read_bytes())
        for weights in self._files:
            digest.update(samples_of(weights.path))
        return digest.hexdigest()

    @cached_property
    def sampling(self) -> dict[str, float]:
        """The fields of `Sampling` that its authors state."""
        return stated_sampling(self.folder)

    def export_tokenizer(self, folder: Path) -> TextSettings:
        """Write the files that the runtime's tokenizer reads."""
        return export_tokenizer(self.folder, self.config, self._description, folder)

    def _has_own_head(self) -> bool:
        """Like transformers, believe a stored head over a config that calls it tied."""
        names = [
            _sources(self._description, SHARED, name)[0] for name in (HEAD, "embedding.weight")
        ]
        if not all(name in self._stored for name in names):
            return False
        head, embedding = (
            file.open()[1](name) for file, name in map(self._stored.__getitem__, names)
        )
        return not torch.equal(head, embedding)

    def _needed(self, spelling: Description) -> set[str]:
        model = self.architecture
        return {
            source
            for part in model.parts
            for tensor in model.shapes(part)
            for source in _sources(spelling, part, tensor)
        }

    def _check_names(self) -> None:
        needed = self._needed(self._spelling)
        if missing := sorted(needed - self._stored.keys()):
            raise self._mismatch(f"{missing[0]} is missing")
        for name in self._stored.keys() - needed - {*_sources(self._spelling, SHARED, HEAD)}:
            if not re.fullmatch(self._description.unused, name):
                raise self._mismatch(f"{name} is not part of this architecture")

    def _mismatch(self, reason: str) -> HotcoldError:
        return HotcoldError(
            f"The weights in {self.folder} do not match its config: {reason}. "
            "Use the model's own unquantised files."
        )
