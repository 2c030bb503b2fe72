"""The train stage: fit each layer's selectors, then choose among them within a KL budget."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from ..data import traces
from ..predictors.ffn import FeedForward, Inputs, Selection
from ..predictors.options import LayerOptions, Option, find_options
from ..predictors.routing import Routing
from ..runtime.architecture import SEGMENT, Architecture
from ..runtime.errors import HotcoldError
from ..runtime.files import read_json, write_json
from ..runtime.manifest import default_weights, part_file
from ..runtime.placement import Layout
from ..runtime.planning import cpu_seconds
from ..runtime.progress import notify, track
from ..runtime.tensor_files import write_tensors
from .estimates import FITTING_SHARDS, default_max_kl, predictor_bytes
from .forward import FloatModel, choose_device, rough_products
from .free_space import check_disk
from .staging import fingerprint, staged
from .tuning import tune
from .work import STAGE, Stage, Traced, Trained, TrainedLayer, Work, read_arrays, read_stage

_COUNTING_SHARDS = 2


class _Options(msgspec.Struct):
    options: list[Option]
    version: int = 1


def check_max_kl(max_kl: float | None) -> None:
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise HotcoldError(f"{max_kl} is not a KL budget. Give a number such as 0.01, or 0.")


def train(
    work: str | Path,
    *,
    max_kl: float | None = None,
    mixed: bool | None = None,
    device: str = "auto",
) -> Trained:
    """Choose how each layer of the model traced in `work` selects its neurons.

    If `mixed`, the budget may also go on fewer bits. By default it does where `solve` would mix.
    """
    check_max_kl(max_kl)
    opened, chosen_device = Work(work), choose_device(device)
    model = opened.architecture
    max_kl = default_max_kl(model) if max_kl is None else max_kl
    mixed = default_weights(model) == "mixed" if mixed is None else mixed
    with opened.locked(), torch.no_grad():
        traced = opened.traced()
        wanted = fingerprint(traced.fingerprint, float(max_kl), mixed)
        if (done := read_stage(opened.train_folder, Trained)) and done.fingerprint == wanted:
            notify("The selectors are up to date.")
            return done
        check_disk({opened.predictor_folder: predictor_bytes(model, 0)})
        trainer = _Trainer(opened, traced, FloatModel(opened.checkpoint, chosen_device))
        with rough_products(model):
            trainer.fit_options()
        plan, kl = tune(opened, trainer.model, trainer.options, max_kl, mixed)
        with staged(opened.train_folder, wanted, STAGE) as staging:
            layers = [
                trainer.save(layer, option, staging)
                for layer, option in track(enumerate(plan.options), "Counting selections")
            ]
            done = Trained(
                fingerprint=wanted,
                trace=traced.fingerprint,
                max_kl=max_kl,
                kl=kl,
                layers=layers,
                narrowed=sorted(plan.narrowed) if mixed else None,
            )
            done = _with_speedups(done, opened.layout(done, staging))
            write_json(staging / STAGE, done)
        return done


def _with_speedups(trained: Trained, layout: Layout) -> Trained:
    dense = Layout.dense(layout.model)
    weights = default_weights(layout.model) if trained.narrowed is None else "mixed"
    plain, narrowed, sparse = (
        cpu_seconds(each, weights)
        for each in (dense, replace(dense, narrowed=layout.narrowed), layout)
    )
    return msgspec.structs.replace(
        trained, speedup=plain / sparse, sparsity_speedup=narrowed / sparse
    )


class _Trainer:
    def __init__(self, work: Work, traced: Traced, model: FloatModel) -> None:
        self.work, self.traced, self.model = work, traced, model
        self.parts = work.architecture.decoder_parts

    def fit_options(self) -> None:
        """They do not depend on the KL budget, so another budget fits nothing again."""
        folder, wanted = self.work.predictor_folder, self.traced.fingerprint
        if (done := read_stage(folder, Stage)) and done.fingerprint == wanted:
            return
        with staged(folder, wanted, STAGE) as staging:
            for layer, part in track(enumerate(self.parts), "Fitting selectors"):
                if not (staging / f"{part}.json").is_file():
                    inputs = self._inputs(layer, FITTING_SHARDS)
                    found = find_options(self._ffn(layer), inputs, staging)
                    _write_torch(staging / part_file(part), found.tensors)
                    write_json(staging / f"{part}.json", _Options(found.options))
            write_json(staging / STAGE, Stage(fingerprint=wanted))

    def save(self, layer: int, option: Option, folder: Path) -> TrainedLayer:
        selection = self.options(layer).selection(option)
        inputs = self._inputs(layer, _COUNTING_SHARDS)
        if option.selector.kind == "dense":
            selected = kept = _routed_frequencies(self.work.architecture, inputs)
        else:
            selected, kept = _frequencies(self._ffn(layer), selection, inputs)
        tensors = {"selected": selected, "kept": kept}
        if selection.gate_thresholds is not None:
            tensors["gate_thresholds"] = selection.gate_thresholds
        tensors |= {f"predictor.{name}": t for name, t in (selection.predictor or {}).items()}
        named = {f"{SEGMENT}.{name}": tensor for name, tensor in tensors.items()}
        _write_torch(folder / part_file(self.parts[layer]), named)
        return TrainedLayer(
            selector=option.selector,
            selected=float(selected.mean()),
            kept=float(kept.mean()),
            recall=option.recall,
            time=option.time,
        )

    def _ffn(self, layer: int) -> FeedForward:
        return FeedForward(self.work.architecture, self.model.load(self.parts[layer]))

    def _inputs(self, layer: int, most_shards: int) -> Iterator[Inputs]:
        for shard in range(min(most_shards, self.traced.shards)):
            place, device = (self.work.trace_folder, layer, shard), self.model.device
            residuals = torch.from_numpy(traces.read_residuals(*place)).to(device)
            if experts := self.work.architecture.experts:
                routes = (torch.from_numpy(rows).to(device) for rows in traces.read_routes(*place))
                yield Inputs(residuals, Routing(experts.count, *routes))
            else:
                yield Inputs(residuals, Routing.trivial(residuals))

    def options(self, layer: int) -> LayerOptions:
        folder, part = self.work.predictor_folder, self.parts[layer]
        remedy = f"Delete {folder} and train again."
        options = read_json(folder / f"{part}.json", _Options, 1, remedy).options
        arrays, device = read_arrays(folder / part_file(part)), self.model.device
        return LayerOptions(options, {n: torch.from_numpy(a).to(device) for n, a in arrays.items()})


def _write_torch(path: Path, tensors: dict[str, Tensor]) -> None:
    write_tensors(path, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})


def _routed_frequencies(model: Architecture, inputs: Iterator[Inputs]) -> Tensor:
    """How often each neuron's expert is routed."""
    if not model.experts:
        return torch.ones(model.neurons)
    visits = torch.stack([shard.routing.visits for shard in inputs]).sum(0)
    return (visits * model.experts.routed / visits.sum()).repeat_interleave(model.expert_width)


def _frequencies(ffn: FeedForward, selection: Selection, inputs: Iterator[Inputs]) -> Tensor:
    counts, total = torch.zeros(2, ffn.model.neurons), 0
    for shard in inputs:
        for x, routing in ffn.chunks(shard):
            masks = selection.masks(x, routing, ffn.gates(x, routing))
            counts += torch.stack([routing.total(mask) for mask in masks]).cpu()
            total += len(x)
    return counts / total
