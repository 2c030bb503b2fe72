"""Reading a Hugging Face checkpoint or a GGUF file one part at a time, under our tensor names."""

import hashlib
import re
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

import msgspec
import torch

from ...predictors.ffn import Tensors
from ...predictors.streamed import Streamed
from ...runtime.bundle.architecture import for_hashing
from ...runtime.model.blocks import DOWN, GATE, ROUTER, UP
from ...runtime.model.mixers import LAYER_TABLE
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path
from ...runtime.system.progress import notify
from ...runtime.text.settings import CHAT_TEMPLATE, TextSettings
from ..estimates import streams_experts, streams_table
from .download import find_model
from .families import describe
from .families.family import Description
from .gguf.finding import find_gguf, names_gguf
from .gguf.weights import GgufWeights
from .half_range import fit_half_range, overflows
from .hub import commit_of
from .model_files import (
    TOKENIZER_FILES,
    WEIGHT_FILES,
    check_plain,
    file_names,
    lacks_weights,
    read_settings,
    weight_files,
)
from .sampling_defaults import stated_sampling
from .stored_tensors import Stored, WeightFile, check_finite, find_tensors
from .streaming import ExpertReader, can_stream, streamed_table
from .tokenizing.export import export_tokenizer

_TEXT_FILES = (*TOKENIZER_FILES, "merges.txt", "tokenizer_config.json", CHAT_TEMPLATE)
_SAMPLES_PER_FILE, _SAMPLE_BYTES = 4096, 4096
# Tables and masks that the model derives from its config, and what trainers and servers note.
_BUFFERS = re.compile(
    r"(.*\.)?(\w*rotary_emb\..*|\w*inv_freq|_?(cos|sin)_cached|freqs_cis|position_ids|causal_mask"
    r"|(attn|attention)\.(masked_)?bias|_extra_state|(k|v|kv|q|prob)_scale)"
)
_OTHER_HEADS = re.compile(r"(v_head|value_head|score|classifier|mtp\w*)\..*")

_notify_once = cache(notify)  # each stage opens the checkpoint anew
_FITS_HALF: dict[tuple[str, str], bool] = {}  # by identity and part, so that is found only once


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


class Checkpoint:
    def __init__(
        self, model: str, activation: str | None = None, revision: str | None = None
    ) -> None:
        """`activation` replaces the one in its config. `revision` is a branch, tag or commit."""
        self.activation = activation
        self._gguf = gguf = find_gguf(model, activation, revision) if names_gguf(model) else None
        if gguf:
            self.folder, self.commit = gguf.model.folder, gguf.commit
            self.name, self.location = gguf.name, gguf.location
        else:
            self.folder = folder = find_model(model, activation, revision)
            local = user_path(model).resolve() == folder
            self.name, self.location = (folder.name, str(folder)) if local else (model, model)
            self.commit = commit_of(folder)
        self.config = read_settings(self.folder / "config.json")
        self.description = describe(self.config, activation)
        check_plain(self.folder)
        self._files = self._open_files(model)
        self.stored = find_tensors(self._files)  # in the end, only those that the model uses
        self.spec = self.description.spec
        spellings = self.description, *self.description.other_spellings
        self.spelling = max(spellings, key=lambda s: len(self._needed(s) & self.stored.keys()))
        self._untie_or_share_embedding()
        self._check_names()
        if ignored := self.description.ignored:
            _notify_once(
                f"Ignoring these settings of {self.location}, as transformers does: "
                f"{', '.join(ignored)}."
            )

    def load(self, part: str) -> Tensors:
        """As float32, with the down matrix transposed, and rescaled if float16 needs that.

        Experts and tables of tokens that are too large to hold are `Streamed`.
        """
        readers: dict[WeightFile, Callable[[str], torch.Tensor]] = {}

        def read(source: str, cut: tuple[slice, ...]) -> torch.Tensor:
            file, name = stored = self.stored[source]
            if cut:
                return check_finite(stored, stored.read(cut[0])[:, *cut[1:]].float())
            if file not in readers:
                readers[file] = file.open()[1]
            return check_finite(stored, readers[file](name).float())

        streamed, scales, cuts = (
            self._streamed(part),
            self.description.scales,
            self.description.cuts,
        )
        tensors: Tensors = {}
        for name, shape in self.spec.tensors(part).items():
            if name in streamed:
                tensors[name] = streamed[name]
                continue
            sources, cut = self.spelling.sources(part, name), cuts.get(f"{part}/{name}", ())
            try:
                tensor = (self.spelling.converter(part, name) or _join)(
                    *(read(s, cut) for s in sources)
                )
                tensor = tensor.T if name == DOWN else tensor
            except (IndexError, RuntimeError):
                tensor = torch.empty(0)
            if tensor.shape != shape:
                raise self._misshapen(sources[0])
            tensors[name] = tensor * scales[name] if name in scales else tensor
        if part != SHARED:
            fit_half_range(self.spec.layer(part), tensors, lambda: self._experts_fit(part, tensors))
        return tensors

    def _streamed(self, part: str) -> dict[str, Streamed]:
        shapes, scales, found = self.spec.tensors(part), self.description.scales, {}

        def sources(name: str) -> list[Stored]:
            return [self.stored[source] for source in self.spelling.sources(part, name)]

        for name in shapes.keys() & {EMBEDDING, HEAD, LAYER_TABLE}:
            source, *others = sources(name)
            if others or self.spelling.converter(part, name) or not can_stream([source]):
                continue
            if len(source.shape) == 2 and streams_table(*source.shape):
                columns = self.description.cuts.get(f"{part}/{name}", [slice(None)])[-1]
                found[name] = streamed_table(source, columns, scales.get(name))
                if found[name].shape != shapes[name]:
                    raise self._misshapen(source.name)
        ffn = None if part == SHARED else self.spec.layer(part).ffn
        if ffn and streams_experts(ffn) and can_stream(sources(GATE)):
            reader = ExpertReader(ffn, self._misshapen)
            for name in ffn.rows(0):
                convert = self.spelling.converter(part, name) or _join
                found[name] = reader.matrix(name, sources(name), convert, scales.get(name))
        return found

    def _experts_fit(self, part: str, tensors: Tensors) -> bool:
        if not isinstance(tensors[GATE], Streamed):
            return False
        if (key := (self.identity, part)) not in _FITS_HALF:
            matrices = (tensors[name] for name in (GATE, UP, DOWN, ROUTER) if name in tensors)
            _FITS_HALF[key] = not overflows(*matrices)
        return _FITS_HALF[key]

    @cached_property
    def identity(self) -> str:
        """A hash of the settings, the tokenizer and samples from all through the weights."""
        # Work folders and bundles record this hash, so what goes into it cannot change.
        stated, scales = self.description.stated, self.description.scales
        digest = hashlib.sha256(msgspec.json.encode(for_hashing(self.spec, **stated)))
        if scales:
            digest.update(msgspec.json.encode(scales, order="sorted"))
        if self._gguf:  # its text files are of our making, and may improve
            for content in self._gguf.model.header_hash(), *map(samples_of, self._gguf.paths):
                digest.update(content)
            return digest.hexdigest()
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
        return export_tokenizer(
            self.folder, self.config.get("text_config", {}) | self.config, self.description, folder
        )

    def _open_files(self, model: str) -> list[WeightFile]:
        if self._gguf:
            return [GgufWeights(self._gguf.model, self._gguf.paths[0])]
        names = file_names(self.folder)
        if not (paths := weight_files(self.folder, names)):
            raise lacks_weights(model, names)
        whole, index = WEIGHT_FILES[:2]
        if {whole, index} <= names:
            _notify_once(f"Reading {paths[0]}, as transformers does, and ignoring {index}.")
        return [WeightFile(path) for path in paths]

    def _untie_or_share_embedding(self) -> None:
        """Like transformers, believe a stored head over a config that calls it tied."""
        head, embedding = (self.spelling.sources(SHARED, name)[0] for name in (HEAD, EMBEDDING))
        copies = [*self.description.embedding_copies, *[head] * self.spec.tied_head]
        for name in filter(self.stored.__contains__, copies):
            copy = self.stored[name]
            original = self.stored.setdefault(embedding, copy)
            if copy is original or torch.equal(copy.read(), original.read()):
                del self.stored[name]
            elif name == head:
                self.spec = msgspec.structs.replace(self.spec, tied_head=False)
            else:
                raise self._mismatch(f"{name} differs from {embedding}, to which it is tied")

    def _needed(self, spelling: Description) -> set[str]:
        return {
            source
            for part in self.spec.parts
            for tensor in self.spec.tensors(part)
            for source in spelling.sources(part, tensor)
        }

    def _check_names(self) -> None:
        needed = self._needed(self.spelling)
        if missing := sorted(needed - self.stored.keys()):
            raise self._mismatch(f"{missing[0]} is missing")
        for name in sorted(needed):
            self.stored[name].check_type()
        extra = sorted(name for name in self.stored.keys() - needed if not self._is_idle(name))
        # Anything else within the model's own modules was trained as a part of it.
        modules = {name.partition(".")[0] for name in needed} | {"lm_head"}
        for name in extra:
            unsure = self.description.has_own_code or name.partition(".")[0] in modules
            if unsure and not self._is_other_head(name):
                raise self._mismatch(f"{name} is not part of this architecture")
        if extra:
            more = f" and {len(extra) - 1} more" if extra[1:] else ""
            _notify_once(f"Leaving out what {self.location} does not use: {extra[0]}{more}.")
        self.stored = {name: self.stored[name] for name in needed}

    def _is_idle(self, name: str) -> bool:
        if _BUFFERS.fullmatch(name) or re.fullmatch(self.description.unused, name):
            return True
        return name.endswith("bias") and not self.stored[name].read().float().any()

    def _is_other_head(self, name: str) -> bool:
        """For values or labels, or a layer that predicts tokens after the next."""
        layers, ahead = len(self.spec.decoder), self.config.get("num_nextn_predict_layers")
        if isinstance(ahead, int) and (layer := re.match(r"layers\.(\d+)\.", name)):
            return layers <= int(layer[1]) < layers + ahead
        return bool(_OTHER_HEADS.fullmatch(name))

    def _misshapen(self, source: str) -> HotcoldError:
        return self._mismatch(f"{source} has another shape than config.json says")

    def _mismatch(self, reason: str) -> HotcoldError:
        if self._gguf:
            return self._gguf.model.mismatch(reason)
        return HotcoldError(
            f"The weights in {self.folder} do not match its config: {reason}. "
            "Check that both are the model's own."
        )
