"""Turning a checkpoint's float tensors into the arrays that the runtime reads."""

from pathlib import Path

import numpy as np

from ..runtime.architecture import SEGMENT, Architecture
from ..runtime.cpu.backend import CpuBackend
from ..runtime.cpu.target import choose_threads
from ..runtime.files import sha256
from ..runtime.formats import Format, encode
from ..runtime.manifest import CHAT_TEMPLATE, TOKENIZER, File, matrix_format, part_file
from ..runtime.model import Model
from ..runtime.progress import track
from ..runtime.tensor_files import map_tensors, write_tensors
from ..runtime.weights import Matrix, Tensors, arrange
from .checkpoint import Checkpoint
from .work import hottest_first

Arrays = dict[str, np.ndarray]

_NOT_BY_NEURON = (f"{SEGMENT}.down.bias", f"{SEGMENT}.predictor.features.")


def encode_part(checkpoint: Checkpoint, part: str, weights: Format, selector: Arrays) -> Arrays:
    """With a layer's `selector` arrays, its neurons are put hottest first."""
    arrays = {name: tensor.numpy() for name, tensor in checkpoint.load(part).items()} | selector
    if selector:
        order = hottest_first(selector)
        for name in arrays:
            if name.startswith(SEGMENT) and not name.startswith(_NOT_BY_NEURON):
                arrays[name] = arrays[name][order]
        arrays[f"{SEGMENT}.original_index"] = order.astype(np.int32)
    return {
        name: encode(array, matrix_format(part, name, weights))
        if name.endswith(".weight")
        else array
        for name, array in arrays.items()
    }


def list_files(folder: Path, model: Architecture, weights: Format) -> dict[str, File]:
    """The manifest's entries for the files that have been written in `folder`."""
    formats: dict[str, dict[str, Format]] = {TOKENIZER: {}}
    if (folder / CHAT_TEMPLATE).is_file():
        formats[CHAT_TEMPLATE] = {}
    for part in model.parts:
        matrices = [n for n in map_tensors(folder / part_file(part)) if n.endswith(".weight")]
        formats[part_file(part)] = {name: matrix_format(part, name, weights) for name in matrices}
    return {
        name: File(
            bytes=(folder / name).stat().st_size, sha256=sha256(folder / name), formats=inside
        )
        for name, inside in formats.items()
    }


def dense_model(checkpoint: Checkpoint, weights: Format, folder: Path, context: int) -> Model:
    """The checkpoint in the runtime, without selectors, mapped from files in `folder`."""
    model, parts = checkpoint.architecture, dict[str, Tensors]()
    for part in track(model.parts, "Loading the dense model"):
        write_tensors(folder / part_file(part), encode_part(checkpoint, part, weights, {}))
        shapes = model.shapes(part)
        parts[part] = {
            name: Matrix(array, matrix_format(part, name, weights), shapes[name][1])
            if name.endswith(".weight")
            else array
            for name, array in map_tensors(folder / part_file(part)).items()
        }
    return Model(arrange(model, parts), CpuBackend(model, context, choose_threads(None)))
