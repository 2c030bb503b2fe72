"""The sensitivity stage, run when first needed: what quantising and skipping cost in each part."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data import traces
from ...data.traces import Sample
from ...predictors.ffn import Tensors
from ...predictors.streamed import Streamed, largest, pieces
from ...runtime.bundle.manifest import part_file
from ...runtime.model.blocks import DOWN, GATE
from ...runtime.model.formats import LARGEST, UNEVEN_LEVELS, Format
from ...runtime.model.precision import Mix, matrix_format
from ...runtime.model.spec import HEAD, SHARED
from ...runtime.system.files import Record, read_json, write_json
from ...runtime.system.progress import track
from ...runtime.system.tensor_files import write_tensors
from ..calibration.samples import SHARD_TOKENS, take
from ..estimates import SENSITIVITY_TOKENS, sensitivity_bytes
from ..float_model import FloatModel, rough_products
from ..storage.checksums import discard, is_whole, seal
from ..storage.free_space import check_disk
from ..workdir import HEAD_HESSIAN, Work, filling, read_arrays
from .gptq import Gptq
from .gradients import MATRICES, Sums, hessian_name, through_head, through_layer

_STREAMED_TOKENS = 2048  # the most whose activations are kept for a backward pass


class Sensitivity(Record, frozen=True, kw_only=True):
    """Estimates of KL divergence, for one part."""

    version: int = 1
    narrowing: dict[str, float]  # what each matrix adds in its narrower format
    ffn: float = 0  # for each unit of the FFN's squared error, relative to the residual


def measure(work: Work, model: FloatModel) -> None:
    """Only what is not there and whole."""
    parts, traced = [*work.spec.decoder_parts, SHARED], work.traced()
    with filling(work.sensitivity_folder, traced.fingerprint) as folder:
        missing = [index for index, part in enumerate(parts) if not is_whole(*_files(folder, part))]
        if not missing:
            return
        fit = iter(traces.read_samples(work.trace_folder, "fit"))
        samples = take(fit, SENSITIVITY_TOKENS, lambda sample: len(sample.inputs))
        check_disk({work.sensitivity_folder: sensitivity_bytes(work.spec, traced.tokens)})
        with rough_products(work.spec):
            _Passes(model, samples, folder).run(missing)


def _files(folder: Path, part: str) -> list[Path]:
    return [folder / f"{part}.json"] + [folder / part_file(part)] * (part != SHARED)


def read_sensitivity(work: Work, part: str) -> Sensitivity:
    path = work.sensitivity_folder / f"{part}.json"
    return read_json(path, Sensitivity, 1, "Delete it, and run this again.")


def read_quantizer(
    work: Work, device: torch.device, part: str, matrix: str, format: Format
) -> Gptq | None:
    # Even formats keep a fixed damping, so that their bundles come out as they always have.
    tokens = min(work.traced().tokens, SENSITIVITY_TOKENS) if format in UNEVEN_LEVELS else 0
    if part == SHARED:
        hessian = torch.from_numpy(read_arrays(work.trace_folder / HEAD_HESSIAN)[HEAD])
        return Gptq(hessian.to(device), min(tokens, SHARD_TOKENS))
    if part not in work.spec.decoder_parts or matrix not in MATRICES:
        return None
    packed = read_arrays(work.sensitivity_folder / part_file(part)).get(hessian_name(matrix))
    if packed is None:
        return None
    hessian = torch.zeros(size := int((2 * len(packed)) ** 0.5), size)
    hessian[_lower_half(size)] = torch.from_numpy(packed)
    return Gptq((hessian + hessian.tril(-1).T).to(device), _trusted(tokens, matrix))


def _trusted(tokens: int, matrix: str) -> int:
    """Down's Hessian is one of gradients, which are noisier than inputs."""
    return tokens // 2 if matrix == DOWN else tokens


def _lower_half(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).tril_()


class _Passes:
    """Layers' inputs and gradients wait on disk, which also lets an interrupted run go on."""

    def __init__(self, model: FloatModel, samples: list[Sample], folder: Path) -> None:
        self.model, self.samples, self.folder = model, samples, folder
        self.parts = [*model.spec.decoder_parts, SHARED]
        self.lengths = [len(sample.inputs) for sample in samples]
        memory, sources = model.encode(samples), [len(sample.source) for sample in samples]
        self.memories = [None] * len(samples) if memory is None else memory.split(sources)

    def run(self, missing: list[int]) -> None:
        """Gradients flow down from the head, unless an interrupted run left those that are next."""
        resumes = is_whole(self._path("gradient", missing[-1] + 1))
        top = missing[-1] if resumes else len(self.parts) - 1
        for index in track(range(top + 1), "Running the float model"):
            if not is_whole(self._path("input", index)):
                self._write("input", index, self._input(index))
        for index in track(range(top, missing[0] - 1, -1), "Measuring sensitivity"):
            self._backward(index, keep=index in missing)
            discard(self._path("input", index), self._path("gradient", index + 1))
        discard(*self.folder.glob(".input-*"), *self.folder.glob(".gradient-*"))

    def _input(self, index: int) -> list[Tensor]:
        if index == 0:
            return [self.model.embed([sample.inputs]) for sample in self.samples]
        layer = self.model.load(self.parts[index - 1])
        lots = self._lots(layer, self._read("input", index - 1))
        return [self.model.run_layer(index - 1, layer, x, own, memory) for own, memory, x in lots]

    def _lots(self, layer: Tensors, *values: list[Tensor]) -> Iterator[tuple[Any, ...]]:
        """Samples, their memory, and their rows of each of `values`. They go through the layer
        one by one, unless each lot has to read its experts again."""
        tokens = _STREAMED_TOKENS if isinstance(layer.get(GATE), Streamed) else 1
        remaining, lot = iter(self.samples), slice(0, 0)
        while own := take(remaining, tokens, lambda sample: len(sample.inputs)):
            lot = slice(lot.stop, lot.stop + len(own))
            memories = [memory for memory in self.memories[lot] if memory is not None]
            rows = (torch.cat(each[lot]) for each in values)
            yield own, torch.cat(memories) if memories else None, *rows

    def _backward(self, index: int, keep: bool) -> None:
        model, part = self.model, self.parts[index]
        inputs, sums = self._read("input", index), Sums()
        if part == SHARED:
            tensors = {HEAD: model.head}
            gradients = [through_head(model, x, sums, seed) for seed, x in enumerate(inputs)]
        else:
            tensors, later = model.load(part), self._read("gradient", index + 1)
            gradients = [
                through_layer(model, index, tensors, own, memory, x, slope, sums, by_sample=True)
                for own, memory, x, slope in self._lots(tensors, inputs, later)
            ]
        self._write("gradient", index, gradients)
        if not keep:
            return
        if part != SHARED:
            packed = {n: h.cpu()[_lower_half(len(h))].numpy() for n, h in sums.hessians.items()}
            write_tensors(self.folder / part_file(part), packed)
        write_json(self.folder / f"{part}.json", _summarize(part, tensors, sums, sum(self.lengths)))
        seal(*_files(self.folder, part))

    def _path(self, kind: str, index: int) -> Path:
        return self.folder / f".{kind}-{index}.safetensors"

    def _write(self, kind: str, index: int, values: list[Tensor]) -> None:
        rows = np.concatenate([value.cpu().numpy() for value in values])
        write_tensors(self._path(kind, index), {"rows": rows})
        seal(self._path(kind, index))

    def _read(self, kind: str, index: int) -> list[Tensor]:
        rows = torch.from_numpy(read_arrays(self._path(kind, index))["rows"])
        return rows.to(self.model.device).split(self.lengths)


def _summarize(part: str, tensors: Tensors, sums: Sums, tokens: int) -> Sensitivity:
    narrowing = {}
    for key, hessian in sums.hessians.items():
        quantizer, total = Gptq(hessian), hessian.trace().clamp(min=1e-30)
        for name in (name for name in sums.rows if hessian_name(name) == key):
            formats: list[Format] = [
                matrix_format(part, name, "mixed", Mix(frozenset(narrowed)))
                for narrowed in ((), {f"{part}/{name}"})
            ]
            shares, added = sums.cautious_rows(name) / total, 0.0
            for rows, piece in pieces(tensors[name]):
                if largest(piece) > LARGEST[formats[1]]:
                    break
                wide, narrow = (quantizer.expected_cost(piece, shares[rows], f) for f in formats)
                added += narrow - wide
            else:
                narrowing[name] = added / (2 * tokens)
    if DOWN not in tensors:
        return Sensitivity(narrowing=narrowing)
    return Sensitivity(narrowing=narrowing, ffn=ffn_sensitivity(tensors, sums, tokens))


def ffn_sensitivity(tensors: Tensors, sums: Sums, tokens: int) -> float:
    # Skipped neurons leave errors along rows of down, so only those directions count.
    hessian, along, size = sums.hessians[DOWN], 0.0, 0.0
    for place, piece in pieces(tensors[DOWN]):
        rows = piece[-place.start % 8 :: 8]
        along, size = (
            along + float(((rows @ hessian) * rows).sum()),
            size + float(rows.square().sum()),
        )
    return along / (size * float(hessian.trace()) + 1e-30) * sums.ffn_outputs / (2 * tokens)
