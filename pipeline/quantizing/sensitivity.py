"""The sensitivity stage, run when first needed: what quantising and skipping cost in each part."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...data import traces
from ...data.traces import Sample
from ...predictors.ffn import Tensors
from ...predictors.products import product
from ...predictors.streamed import largest, pieces
from ...runtime.bundle.manifest import part_file
from ...runtime.model.blocks import DOWN
from ...runtime.model.formats import LARGEST, UNEVEN_LEVELS, Format
from ...runtime.model.precision import Mix, default_weights, matrix_format
from ...runtime.model.spec import HEAD, SHARED
from ...runtime.system.files import Record, read_json, write_json
from ...runtime.system.progress import track
from ...runtime.system.tensor_files import write_tensors
from ..calibration.samples import SHARD_TOKENS, in_shards, take
from ..estimates import SENSITIVITY_TOKENS, is_calibrated, sensitivity_bytes
from ..float_model import FloatModel, rough_products
from ..storage.checksums import discard, is_whole, seal
from ..storage.free_space import check_disk
from ..storage.staging import partial_folder
from ..workdir import HEAD_HESSIAN, Work, filling, read_arrays
from .gptq import NOISE, Gptq
from .gradients import MATRICES, Sums, hessian_name, through_head, through_layer

_SHARDS = SENSITIVITY_TOKENS // SHARD_TOKENS
_BACKWARD_TOKENS = 2048  # the most whose activations are kept for a backward pass

# Takes a shard's number, a layer's index (or one more, for the head) and what that is given.
KeepInput = Callable[[int, int, Tensor], None]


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
        shards = list(in_shards(traces.read_samples(work.trace_folder, "fit")))[:_SHARDS]
        check_disk({work.sensitivity_folder: sensitivity_bytes(work.spec, traced.tokens)})
        with rough_products(work.spec):
            _Passes(model, shards, folder).run(missing)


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
    lower = np.zeros((size := int((2 * len(packed)) ** 0.5), size), np.float32)
    lower[_lower_half(size)] = packed
    hessian = torch.from_numpy(lower).to(device)
    return Gptq(hessian.T.contiguous().triu_(1).add_(hessian), _trusted(tokens, matrix))


def _trusted(tokens: int, matrix: str) -> int:
    """Down's Hessian is one of gradients, which are noisier than inputs."""
    return tokens // 2 if matrix == DOWN else tokens


def _lower_half(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool)


def input_keeper(work: Work, fingerprint: str, tokens: int) -> KeepInput | None:
    """For the trace of that fingerprint, whose pass is also the first half of this stage."""
    if not is_calibrated(default_weights(work.spec)):
        return None
    folder = partial_folder(work.sensitivity_folder, fingerprint)
    discard_inputs(work, but=folder)
    check_disk(
        {folder: 4 * min(tokens, SENSITIVITY_TOKENS) * work.spec.hidden * len(work.spec.decoder)}
    )

    def keep(shard: int, index: int, hidden: Tensor) -> None:
        if shard < _SHARDS:
            _write(_path(folder, "input", index, shard), hidden)

    return keep


def discard_inputs(work: Work, but: Path | None = None) -> None:
    """Those that a trace kept for a backward pass which has not begun, and now may never."""
    for folder in set(work.sensitivity_folder.glob(".*/")) - {but}:
        if all(".input-" in path.name for path in folder.iterdir()):
            shutil.rmtree(folder)


def _path(folder: Path, kind: str, index: int, shard: int) -> Path:
    return folder / f".{kind}-{index}-{shard}.safetensors"


def _write(path: Path, rows: Tensor) -> None:
    write_tensors(path, {"rows": rows.cpu().numpy()})
    seal(path)


class _Passes:
    """Layers' inputs and gradients wait on disk, which also lets an interrupted run go on."""

    def __init__(self, model: FloatModel, shards: list[list[Sample]], folder: Path) -> None:
        self.model, self.shards, self.folder = model, shards, folder
        self.parts = [*model.spec.decoder_parts, SHARED]
        self.memories = [model.encode(shard) for shard in shards]

    def run(self, missing: list[int]) -> None:
        """Gradients flow down from the head, unless an interrupted run left those that are next."""
        resumes = is_whole(*self._paths("gradient", missing[-1] + 1))
        top = missing[-1] if resumes else len(self.parts) - 1
        absent = [index for index in range(top + 1) if not is_whole(*self._paths("input", index))]
        for index in track(absent, "Running the float model") if absent else ():
            self._write("input", index, self._input(index))
        for index in track(range(top, missing[0] - 1, -1), "Measuring sensitivity"):
            self._backward(index, keep=index in missing)
            discard(*self._paths("input", index), *self._paths("gradient", index + 1))
        discard(*self.folder.glob(".input-*"), *self.folder.glob(".gradient-*"))

    def _input(self, index: int) -> Iterator[Tensor]:
        if index == 0:
            return (self.model.embed([each.inputs for each in shard]) for shard in self.shards)
        layer, before = self.model.load(self.parts[index - 1]), self._read("input", index - 1)
        shards = zip(before, self.shards, self.memories, strict=True)
        return (self.model.run_layer(index - 1, layer, *shard) for shard in shards)

    def _backward(self, index: int, keep: bool) -> None:
        model, part = self.model, self.parts[index]
        inputs, sums = self._read("input", index), Sums()
        if part == SHARED:
            tensors = {HEAD: model.head}
            gradients = (through_head(model, x, sums, seed) for seed, x in enumerate(inputs))
        else:
            tensors, later = model.load(part), self._read("gradient", index + 1)
            gradients = (
                torch.cat([through_layer(model, index, tensors, *lot, sums) for lot in _lots(*own)])
                for own in zip(self.shards, self.memories, inputs, later, strict=True)
            )
        self._write("gradient", index, gradients)
        if not keep:
            return
        if part != SHARED:
            packed = {n: h.cpu().numpy()[_lower_half(len(h))] for n, h in sums.hessians.items()}
            write_tensors(self.folder / part_file(part), packed)
        tokens = sum(len(sample.inputs) for shard in self.shards for sample in shard)
        write_json(self.folder / f"{part}.json", _summarize(part, tensors, sums, tokens))
        seal(*_files(self.folder, part))

    def _paths(self, kind: str, index: int) -> list[Path]:
        return [_path(self.folder, kind, index, shard) for shard in range(len(self.shards))]

    def _write(self, kind: str, index: int, values: Iterator[Tensor]) -> None:
        for path, rows in zip(self._paths(kind, index), values, strict=True):
            _write(path, rows)

    def _read(self, kind: str, index: int) -> Iterator[Tensor]:
        for path in self._paths(kind, index):
            yield torch.from_numpy(read_arrays(path)["rows"]).to(self.model.device)


def _lots(
    shard: list[Sample], memory: Tensor | None, hidden: Tensor, gradient: Tensor
) -> Iterator[tuple[list[Sample], Tensor | None, Tensor, Tensor]]:
    """The same four, for as many samples at a time as a backward pass may hold."""
    remaining, rows, sources = iter(shard), slice(0, 0), slice(0, 0)
    while own := take(remaining, _BACKWARD_TOKENS, lambda sample: len(sample.inputs)):
        rows = slice(rows.stop, rows.stop + sum(len(sample.inputs) for sample in own))
        sources = slice(sources.stop, sources.stop + sum(len(sample.source) for sample in own))
        yield own, None if memory is None else memory[sources], hidden[rows], gradient[rows]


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
                wide = quantizer.expected_cost(piece, shares[rows], formats[0])
                added += wide * (NOISE[formats[1]] / NOISE[formats[0]] - 1)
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
            along + float((product(rows, hessian) * rows).sum()),
            size + float(rows.square().sum()),
        )
    return along / (size * float(hessian.trace()) + 1e-30) * sums.ffn_outputs / (2 * tokens)
