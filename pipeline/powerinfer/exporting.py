"""A traced model as PowerInfer's files, with predictors fitted in its form."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import gguf
import msgspec
import numpy as np
import torch
from torch import Tensor

from ...data import traces
from ...predictors.bias_free import BiasFree, fit_bias_free
from ...predictors.ffn import FeedForward, Inputs
from ...runtime.bundle.reader import Bundle, is_bundle
from ...runtime.model.formats import Format, encode
from ...runtime.model.precision import Weights, default_weights
from ...runtime.model.selector import FEATURES, SCORES
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED, ModelSpec
from ...runtime.model.weights import Matrix, Tensors
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import read_json, sha256, user_path, write_bytes, write_json
from ...runtime.system.progress import notify, progress, track
from ..calibration.samples import in_shards
from ..estimates import FITTING_SHARDS, bundle_bytes, is_calibrated, predictor_bytes, work_bytes
from ..evaluation.scoring import text_fingerprint
from ..float_model import FloatModel, choose_device, rough_products, scored_rows
from ..quantizing import sensitivity
from ..quantizing.calibrated import CalibratedMatrices
from ..quantizing.quantizer import Quantizer, dense_parts
from ..stages.solving import check_weights
from ..stages.tracing import mend_trace
from ..storage.checksums import is_whole, seal
from ..storage.free_space import check_disk
from ..storage.staging import claim, drop_unfinished, fingerprint, staged
from ..workdir import WORK, Stage, Work, work_beside
from .compatibility import cautions, powerinfer_family, usable_context
from .gguf_model import SUFFIX
from .gguf_writing import Named, renamed, write_file
from .tensor_names import OPT_CONTEXT, OPT_SHIFT, POSITIONS
from .torch_files import COUNTS, PREDICTORS, PredictorFolder, write_counts
from .vocabulary import Vocabulary

EXPORT = "export.json"


class Exported(Stage, frozen=True, kw_only=True):
    kind: Literal["hotcold export"] = "hotcold export"
    model: str
    identity: str
    fitted: str  # the fingerprint of the predictors alone
    weights: Weights
    file: str
    hashes: dict[str, str]
    # In float, on held-out text, with the predictors used for prompts too, as PowerInfer does:
    recall: float
    selected: float
    kl: float  # from the dense model
    text_fingerprint: str | None = None


def export(
    work: str | Path,
    output: str | Path,
    *,
    format: str = "powerinfer",
    weights: str | None = None,
    recall: float = 0.97,
    device: str = "auto",
) -> Exported:
    """`work` is a traced work folder, or a bundle that has its own beside it."""
    if format.lower() != "powerinfer":
        raise HotcoldError(f"{format!r} is not a format that can be exported. Choose powerinfer.")
    if not 0 < recall <= 1:
        raise HotcoldError(f"{recall} is not a recall. Give a share such as 0.97.")
    opened, output = _find_work(user_path(work)), user_path(output)
    spec, chosen_device = opened.spec, choose_device(device)
    family, vocabulary = powerinfer_family(spec), Vocabulary(opened.tokenizer)
    chosen = check_weights(weights) or ("f16" if default_weights(spec) == "q8_0" else "q4_0")
    if chosen not in ("f16", "q4_0"):
        raise HotcoldError(f"PowerInfer would misread {chosen} weights. Choose f16 or q4_0.")
    for caution in (*cautions(spec, chosen), *vocabulary.cautions()):
        notify(caution)

    with opened.locked(), torch.no_grad():
        fitted = fingerprint(opened.traced().fingerprint, float(recall))
        wanted = fingerprint(fitted, chosen)
        with claim(output, "export", EXPORT):
            before = _existing(output, opened.origin.identity)
            if before and before.fingerprint == wanted:
                drop_unfinished(output)
                notify("The export is up to date.")
                return before
            with staged(output, wanted, EXPORT) as folder:
                _check_room(opened, folder, chosen)
                mend_trace(opened, chosen_device)
                if before and before.fitted == fitted:
                    _copy_predictors(before, output, folder)
                exporter = _Exporter(opened, FloatModel(opened.checkpoint, chosen_device), folder)
                exporter.fit_predictors(recall)
                done = exporter.finish(family, vocabulary, chosen, wanted, fitted)
                write_json(folder / EXPORT, done)
        for checksum in (output / PREDICTORS).glob(".*.sha256"):  # the record has them
            checksum.unlink()
    return done


def _find_work(folder: Path) -> Work:
    if not is_bundle(folder):
        return Work(folder)
    beside, identity = work_beside(folder), Bundle(folder).manifest.identity
    if not (beside / WORK).is_file() or Work(beside).origin.identity != identity:
        raise HotcoldError(
            f"PowerInfer's predictors are fitted from traces, and {beside} has none of this model. "
            "Give the bundle's work folder, or make one with `hotcold trace MODEL -w WORK`."
        )
    return Work(beside)


def _check_room(work: Work, folder: Path, weights: Weights) -> None:
    spec, tokens = work.spec, work.traced().tokens
    needs = {folder: 2 * bundle_bytes(spec, weights) + predictor_bytes(spec, tokens)}
    if is_calibrated(weights):
        needs[work.folder] = work_bytes(spec, tokens, weights)
    check_disk(needs)


def _existing(folder: Path, identity: str) -> Exported | None:
    """If it is whole."""
    if not (folder / EXPORT).is_file():
        return None
    found = read_json(folder / EXPORT, Exported, 1, "Export into a new folder.")
    if found.identity != identity:
        raise HotcoldError(
            f"{folder} holds an export of another model ({found.model}). "
            "Name another folder, or delete that one."
        )
    return found if found.hashes == _hashes(folder, found.file) else None


def _copy_predictors(export: Exported, source: Path, target: Path) -> None:
    for name in export.hashes:
        if name.startswith(f"{PREDICTORS}/"):
            write_bytes(target / name, (source / name).read_bytes())


def _hashes(folder: Path, file: str) -> dict[str, str]:
    paths = [path for path in folder.iterdir() if path.name == file]
    paths += sorted(path for name in (PREDICTORS, COUNTS) for path in (folder / name).glob("*.pt"))
    return {path.relative_to(folder).as_posix(): sha256(path) for path in paths}


class _Exporter:
    def __init__(self, work: Work, model: FloatModel, folder: Path) -> None:
        self.work, self.model, self.folder = work, model, folder
        self.spec, self.traced = work.spec, work.traced()
        self.predictors = PredictorFolder(folder / PREDICTORS, work.spec)

    def fit_predictors(self, recall: float) -> None:
        for layer, part in track(enumerate(self.spec.ffn_parts), "Fitting predictors"):
            if not is_whole(self.predictors.path(layer)):
                ffn = FeedForward(self.spec.ffn(part), self.model.load(part))
                with rough_products(self.spec):
                    found = fit_bias_free(ffn, self._residuals(layer), recall, self.folder)
                self.predictors.write(layer, found.first, found.second)
                seal(self.predictors.path(layer))

    def finish(
        self, family: str, vocabulary: Vocabulary, weights: Weights, fingerprint: str, fitted: str
    ) -> Exported:
        origin, frequencies = self.work.origin, traces.read_frequencies(self.work.trace_folder)
        counts = (np.rint(row * self.traced.tokens) for row in frequencies)
        write_counts(self.folder / COUNTS, counts)
        name = re.sub(r"[^\w.-]", "_", origin.model.rpartition("/")[2]).lstrip(".") or "model"
        file = f"{name}{'.q4' * (weights == 'q4_0')}{SUFFIX}"  # as PowerInfer's own are named
        self._write_gguf(self.folder / file, family, vocabulary, weights)
        samples = traces.read_samples(self.work.trace_folder, "test")
        recall, selected, kl = self._measure(samples)
        return Exported(
            fingerprint=fingerprint,
            model=origin.model,
            identity=origin.identity,
            fitted=fitted,
            weights=weights,
            file=file,
            hashes=_hashes(self.folder, file),
            recall=recall,
            selected=selected,
            kl=kl,
            text_fingerprint=text_fingerprint(samples),
        )

    def _residuals(self, layer: int) -> Iterator[tuple[Tensor, Tensor]]:
        for shard in range(min(FITTING_SHARDS, self.traced.shards)):
            both = traces.read_openings_and_rest(self.work.trace_folder, layer, shard)
            openings, rest = (torch.from_numpy(rows).to(self.model.device) for rows in both)
            yield openings, rest

    def _write_gguf(
        self, path: Path, family: str, vocabulary: Vocabulary, weights: Weights
    ) -> None:
        if is_calibrated(weights):
            sensitivity.measure(self.work, self.model)
        prequantized = CalibratedMatrices(self.work, self.model.device)
        quantizer = Quantizer(self.work.checkpoint, weights, prequantized=prequantized)
        spec = msgspec.structs.replace(self.spec, max_context=usable_context(self.spec))

        def add_settings(writer: gguf.GGUFWriter) -> None:
            writer.add_name(self.work.origin.model)
            writer.add_file_type(int(weights == "q4_0") + 1)
            writer.add_float32("powerinfer.sparse_threshold", 0.0)
            vocabulary.add_to(writer)

        parts = dense_parts(quantizer, self.folder / ".encoded")
        tensors = _shared_tensors(family, spec, parts[SHARED])
        for layer, part in enumerate(spec.decoder_parts):
            own = parts[part] | self._predictor(layer, "f16" if weights == "f16" else "q8_0")
            tensors |= renamed(family, spec, part, own)
        write_file(path, family, spec, tensors, add_settings, powerinfer=True)

    def _predictor(self, layer: int, format: Format) -> Tensors:
        pairs = zip((FEATURES, SCORES), self.predictors.predictor(layer), strict=True)
        return {
            f"{name}.weight": Matrix(encode(tensor.numpy(), format), format, tensor.shape[1])
            for name, tensor in pairs
        }

    def _measure(self, samples: list[traces.Sample]) -> tuple[float, float, float]:
        """Recall, the share selected, and the KL."""
        model, sums = self.model, np.zeros(4)

        def run_sparse(layer: int, ffn: FeedForward, inputs: Inputs) -> Tensor:
            stored = (tensor.to(model.device) for tensor in self.predictors.predictor(layer))
            predictor, outputs = BiasFree(*stored), []
            for chunk in inputs.chunks():
                activations = ffn.activations(ffn.normalize(chunk.residuals), chunk.routing)
                active, selected = activations != 0, predictor.scores(chunk.residuals) >= 0
                masks = active, active & selected, selected, torch.ones_like(selected)
                sums[:] += [int(mask.sum()) for mask in masks]
                outputs.append(ffn.down(activations * selected, chunk.routing))
            return torch.cat(outputs)

        shards, total = list(in_shards(samples)), 0.0
        with progress("Scoring", 2 * len(shards) * len(self.spec.decoder)) as advance:
            for shard in shards:
                scored, step = scored_rows(shard), lambda *_: advance(1)
                dense = model.final_states(shard, after_layer=step)[scored]
                sparse = model.final_states(shard, run_sparse, step)[scored]
                total += model.divergence(dense, model, sparse)
        active, computed, selected, neurons = sums.tolist()
        kl = max(0.0, total / sum(sample.scored for sample in samples))
        return computed / active if active else 1.0, selected / neurons, kl


def _shared_tensors(family: str, spec: ModelSpec, shared: Tensors) -> Named:
    if family != "opt":  # it wants a head even if that is the embedding again
        return renamed(family, spec, SHARED, {HEAD: shared[EMBEDDING]} | shared)
    table = np.zeros((OPT_CONTEXT + OPT_SHIFT, spec.hidden), np.float32)
    table[OPT_SHIFT:][: spec.max_context] = np.asarray(shared["positions"])[: spec.max_context]
    return renamed(family, spec, SHARED, shared) | {POSITIONS: table}
