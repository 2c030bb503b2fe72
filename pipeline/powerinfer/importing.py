"""A bundle from PowerInfer's published files, with no tracing."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...runtime.bundle.manifest import MANIFEST, Manifest
from ...runtime.model.precision import default_weights
from ...runtime.model.selector import FEATURES, KEPT, SCORES, SELECTED, THRESHOLDS, Selector
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import Budget
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path
from ...runtime.system.progress import notify, track
from ..quantizing.quantizer import Arrays, Quantizer
from ..sources.checkpoint import Checkpoint
from ..sources.download import read_config
from ..sources.families import describe
from ..stages.bundling import bundle_untraced, check_replaceable
from ..stages.solving import check_uncalibrated_weights, place_and_describe
from ..storage.staging import check_ours
from ..workdir import layout_of
from .gguf_model import SUFFIX, GgufModel
from .torch_files import COUNTS, PredictorFolder, read_counts

_TYPICALLY_ACTIVE = 0.2
_TIE = 1e-20  # PowerInfer also selects a score that equals the threshold


@dataclass(frozen=True)
class Imported:
    manifest: Manifest
    placement: dict[str, Any]


def import_model(
    model: str | Path,
    output: str | Path,
    *,
    predictors: str | Path | None = None,
    counts: str | Path | None = None,
    activation: str | None = None,
    revision: str | None = None,
    threshold: float | None = None,
    vram_budget: str | float | None = None,
    ram_budget: str | float | None = None,
    hardware: str | None = None,
    weights: str | None = None,
    context: int | None = None,
    slots: int = 1,
) -> Imported:
    """`model` is a PowerInfer GGUF file or its folder, or with `predictors` a checkpoint."""
    output, wanted = user_path(output), check_uncalibrated_weights(weights)
    budget = Budget.parse(vram_budget, ram_budget, hardware, context, slots)
    check_ours(output, "bundle", MANIFEST)
    _check_threshold(threshold or 0)
    predictors, counts = (_checked_folder(path) for path in (predictors, counts))
    selecting: GgufModel | PredictorFolder
    if predictors is None:
        if revision:
            raise HotcoldError(
                "--revision is for a hub checkpoint, with --predictors. Leave it out."
            )
        selecting = GgufModel(_find_file(user_path(model)), activation)
        quantizer = Quantizer(selecting, wanted or selecting.weights, prequantized=selecting)
        beside = selecting.file.path.parent / COUNTS
        for caution in selecting.cautions():
            notify(caution)
    else:
        if str(model).lower().endswith(".gguf"):
            raise HotcoldError(f"{model} has its own predictors. Leave out --predictors.")
        described = describe(read_config(str(model), revision), activation).spec
        _check_model(described)
        selecting = PredictorFolder(predictors, described)
        selecting.check()
        checkpoint = Checkpoint(str(model), activation, revision)
        quantizer = Quantizer(checkpoint, wanted or default_weights(described, calibrated=False))
        beside = predictors.parent / COUNTS
    spec = quantizer.spec
    _check_model(spec)
    check_replaceable(output, quantizer.source.identity, traced=False)
    _check_threshold(threshold := selecting.threshold if threshold is None else threshold)
    frequencies = _frequencies(spec, counts, beside)

    def arrays(part: str) -> Arrays:
        layer = spec.ffn_parts.index(part)
        first, second = (tensor.numpy() for tensor in selecting.predictor(layer))
        return frequencies[layer] | {
            f"{FEATURES}.weight": first,
            f"{FEATURES}.bias": np.zeros(len(first), np.float32),
            f"{SCORES}.weight": second,
            f"{SCORES}.bias": np.full(len(second), _TIE - threshold, np.float32),
            THRESHOLDS: np.zeros(len(second), np.float32),
        }

    digest, selectors = hashlib.sha256(), []
    for part in track(spec.ffn_parts, "Checking the predictors"):
        own, neurons = arrays(part), spec.ffn(part).neurons
        for array in own.values():
            digest.update(array.tobytes())
        if not 0 < (width := len(own[f"{FEATURES}.bias"])) <= neurons:
            raise HotcoldError(
                f"The predictor of {part} has a width of {width}, for {neurons} neurons. "
                "Give the predictors that were made for this model."
            )
        selectors.append(Selector(kind="predicted", width=width, input="residual"))
    layout = layout_of(spec, selectors, frequencies)
    placement, plan = place_and_describe(layout, quantizer.weights, budget)
    manifest = bundle_untraced(quantizer, layout, arrays, digest.hexdigest(), output, placement)
    return Imported(manifest, plan)


def _find_file(path: Path) -> Path:
    if path.is_file():
        return path
    files = sorted(path.glob(f"*{SUFFIX}")) or sorted(path.glob("*.gguf"))
    if len(files) > 1:
        raise HotcoldError(f"{path} has {', '.join(f.name for f in files)}. Name one of them.")
    if not files:
        raise HotcoldError(
            f"{path} is not a {SUFFIX} file or a folder that has one. Download that first; or if "
            "this is a checkpoint, give --predictors too."
        )
    return files[0]


def _checked_folder(given: str | Path | None) -> Path | None:
    if given is not None and not user_path(given).is_dir():
        raise HotcoldError(f"{given} is not a folder. Download it first, or check the path.")
    return None if given is None else user_path(given)


def _check_threshold(threshold: float) -> None:
    if not abs(threshold) < 1e35:
        raise HotcoldError(f"{threshold} is not a threshold. Give --threshold a number such as 0.")


def _check_model(spec: ModelSpec) -> None:
    if spec.has_experts or spec.has_encoder:
        raise HotcoldError(
            "PowerInfer has no predictors for experts or encoders. Use `hotcold prepare`."
        )
    for ffn in (ffn for ffn in spec.ffns if not ffn.exact_zeros):
        raise HotcoldError(
            f"Its config or --activation says {ffn.activation}, and PowerInfer's predictors "
            "are for ReLU. If it is a ReLU model, give --activation relu."
        )


def _frequencies(spec: ModelSpec, given: Path | None, beside: Path) -> list[Arrays]:
    """Estimates. The hottest neuron is taken to be always active, and a cold one to be selected
    twice as often as it is active."""
    if given or beside.is_dir():
        counts = read_counts(given or beside, spec)
        notify(f"Neurons are ranked by the counts in {given or beside}.")
        most = max(row.max() for row in counts)
        kept = [row / most for row in counts]
    else:
        notify(f"There is no {beside}, so hot neurons cannot be told from cold. Give --counts.")
        kept = [np.full(ffn.neurons, _TYPICALLY_ACTIVE, np.float32) for ffn in spec.ffns]
    return [{SELECTED: row * (2 - row), KEPT: row} for row in kept]
