"""Turning a checkpoint's float tensors into the arrays that the runtime reads."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from ...predictors.streamed import AnyMatrix, changed, pieces
from ...runtime.backends.cpu.backend import CpuBackend
from ...runtime.bundle.manifest import File, part_file
from ...runtime.jit.target import choose_threads
from ...runtime.model.arranging import arrange
from ...runtime.model.blocks import SEGMENT
from ...runtime.model.formats import Format, row_bytes
from ...runtime.model.forward import Model
from ...runtime.model.precision import (
    NOTHING_NARROWED,
    SCREEN,
    Mix,
    Weights,
    as_stored,
    matrix_format,
)
from ...runtime.model.selector import EXPERT, FEATURES
from ...runtime.model.shortcuts import NO_SHORTCUTS, Shortcuts
from ...runtime.model.spec import EMBEDDING, HEAD, ModelSpec
from ...runtime.model.weights import Matrix, Tensors
from ...runtime.system.files import sha256
from ...runtime.system.progress import track
from ...runtime.system.tensor_files import map_tensors, write_tensors
from ...runtime.text.settings import TEXT_FILES, TextSettings
from ..storage.checksums import recorded_checksum
from ..workdir import PLACES, hottest_first
from .exact import keep
from .nearest import encode_nearest

Arrays = dict[str, np.ndarray]

_NOT_BY_NEURON = (f"{SEGMENT}.down.bias", FEATURES)


class Source(Protocol):
    """Where a model's weights come from: a checkpoint, or a PowerInfer file."""

    name: str
    config: dict[str, Any]
    activation: str | None
    commit: str | None
    spec: ModelSpec

    @property
    def identity(self) -> str: ...

    @property
    def sampling(self) -> dict[str, float]: ...

    def load(self, part: str) -> dict[str, Any]:
        """Tensors, of which the largest may be streamed."""

    def export_tokenizer(self, folder: Path) -> TextSettings: ...


class Prequantized(Protocol):
    """Has some matrices quantised better than to nearest."""

    def quantized(self, part: str, name: str, matrix: Any, format: Format) -> np.ndarray | None: ...


@dataclass(frozen=True)
class Quantizer:
    """Weights that `prequantized` does not supply are rounded to nearest."""

    source: Source
    weights: Weights
    mix: Mix = NOTHING_NARROWED
    prequantized: Prequantized | None = None
    shortcuts: Shortcuts = NO_SHORTCUTS
    coarse_copies: Arrays = field(default_factory=dict)  # already quantised, as "part/name"
    # If given, weights that are already on a format's levels stay there, and each part's that
    # come back unchanged are counted in it.
    unchanged: Counter[str] | None = None

    @property
    def spec(self) -> ModelSpec:
        return as_stored(self.source.spec, self.weights, self.mix)

    def quantize_part(self, part: str, selector: Arrays) -> Arrays:
        """With a layer's `selector` arrays, its neurons are put hottest first."""
        tensors = self.source.load(part)
        if HEAD in self.spec.tensors(part):
            tensors.setdefault(HEAD, tensors[EMBEDDING])
        copies, scale = self.shortcuts.tensors(self.spec, part), self.shortcuts.screen_scale
        if SCREEN in copies:
            head = tensors.get(HEAD, tensors[EMBEDDING])
            tensors[SCREEN] = changed(head, lambda rows, _: rows / scale)
        tensors |= {n: torch.from_numpy(a) for n, a in selector.items() if n.endswith(".weight")}
        arrays = {n: t.numpy() for n, t in tensors.items() if not n.endswith(".weight")} | selector
        for name in [name for name in tensors if name.endswith(".weight")]:
            arrays[name] = self._quantize(part, name, tensors.pop(name))
        arrays |= {name: self.coarse_copies[f"{part}/{name}"] for name in copies if name != SCREEN}
        if selector:
            ffn = self.spec.ffn(part)
            order = hottest_first(ffn, selector)
            arrays.pop(PLACES, None)
            for name in arrays:  # in turn, so that only one is held twice
                arrays |= reordered({name: arrays[name]}, order)
            arrays[f"{SEGMENT}.original_index"] = order.astype(np.int32)
            if ffn.experts:
                arrays[EXPERT] = order.astype(np.int32) // ffn.expert_width
        return arrays

    def _quantize(self, part: str, name: str, matrix: AnyMatrix) -> np.ndarray:
        format = matrix_format(part, name, self.weights, self.mix)
        encoded = np.empty((len(matrix), row_bytes(matrix.shape[1], format)), np.uint8)
        better = cache(partial(self._prequantized, part, name, matrix, format))
        for rows, piece in pieces(matrix):
            floats = piece.numpy()
            if self.unchanged is None or not (kept := keep(floats, format)):
                found = better()
                encoded[rows] = encode_nearest(floats, format) if found is None else found[rows]
                continue
            if name in self.source.spec.tensors(part):  # and not a copy of ours
                self.unchanged[part] += kept.unchanged
            others = ~kept.on_levels  # such as a shared expert's rows, if that was left in float
            if others.any() and (found := better()) is not None:
                kept.encoded[others] = found[rows][others]
            encoded[rows] = kept.encoded
        return encoded

    def _prequantized(
        self, part: str, name: str, matrix: AnyMatrix, format: Format
    ) -> np.ndarray | None:
        if self.prequantized is None:
            return None
        if name == SCREEN or (name == EMBEDDING and self.spec.tied_head):
            name = HEAD
        return self.prequantized.quantized(part, name, matrix, format)


def reordered(arrays: Arrays, order: np.ndarray) -> Arrays:
    """A layer's arrays, with its neurons in another order."""
    by_neuron = (n for n in arrays if n.startswith(SEGMENT) and not n.startswith(_NOT_BY_NEURON))
    return arrays | {name: arrays[name][order] for name in by_neuron}


def list_files(
    folder: Path, spec: ModelSpec, weights: Weights, mix: Mix = NOTHING_NARROWED
) -> dict[str, File]:
    """The manifest's entries for the files that have been written in `folder`."""
    files = text_files(folder)
    for part in spec.parts:
        path = folder / part_file(part)
        matrices = (name for name in map_tensors(path) if name.endswith(".weight"))
        formats = {name: matrix_format(part, name, weights, mix) for name in matrices}
        files[path.name] = _entry(path, formats)
    return files


def text_files(folder: Path) -> dict[str, File]:
    return {name: _entry(folder / name, {}) for name in TEXT_FILES if (folder / name).is_file()}


def _entry(path: Path, formats: dict[str, Format]) -> File:
    """A file that has just been sealed, or found whole, is not hashed again."""
    digest = sealed.decode() if (sealed := recorded_checksum(path)) else sha256(path)
    return File(bytes=path.stat().st_size, sha256=digest, formats=formats)


def dense_model(source: Source, weights: Weights, folder: Path, context: int) -> Model:
    backend = CpuBackend(source.spec, context, choose_threads(None))
    parts = dense_parts(Quantizer(source, weights), folder)
    return Model(arrange(source.spec, parts), backend)


def dense_parts(quantizer: Quantizer, folder: Path) -> dict[str, Tensors]:
    """The model as the runtime takes it, without selectors, mapped from files in `folder`."""
    spec, parts = quantizer.spec, dict[str, Tensors]()
    for part in track(spec.parts, f"Encoding {quantizer.weights} weights"):
        write_tensors(folder / part_file(part), quantizer.quantize_part(part, {}))
        shapes = spec.tensors(part)
        parts[part] = {
            name: Matrix(array, matrix_format(part, name, quantizer.weights), shapes[name][1])
            if name.endswith(".weight")
            else array
            for name, array in map_tensors(folder / part_file(part)).items()
        }
    return parts
