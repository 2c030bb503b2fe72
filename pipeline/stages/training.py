"""The train stage: fit each layer's selectors, then choose among them within a KL budget."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from torch import Tensor

from ...data import traces
from ...predictors.ffn import FeedForward, Inputs
from ...predictors.options import LayerOptions, Option, find_options
from ...predictors.routing import Routing
from ...predictors.streamed import largest
from ...predictors.threads import side_by_side
from ...runtime.bundle.manifest import part_file
from ...runtime.model.blocks import GATE, SEGMENT
from ...runtime.model.formats import LARGEST
from ...runtime.model.precision import Mix, default_weights, matrix_format
from ...runtime.model.selector import (
    CONTRIBUTION_THRESHOLDS,
    KEPT,
    ROUTING_THRESHOLDS,
    SELECTED,
    SUMMED,
    THRESHOLDS,
)
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED, ModelSpec
from ...runtime.placement.budget import cpu_seconds
from ...runtime.placement.layout import Layout
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import read_json
from ...runtime.system.progress import notify, track
from ...runtime.system.tensor_files import map_tensors, write_tensors
from ..estimates import FITTING_SHARDS, default_max_kl, predictor_bytes
from ..float_model import FloatModel, choose_device, rough_products
from ..storage.checksums import is_whole, seal
from ..storage.free_space import check_disk
from ..storage.staging import fingerprint, staged
from ..workdir import (
    COARSE_COPIES,
    LEFT_OUT,
    PLACES,
    STAGE,
    Trained,
    TrainedLayer,
    Work,
    filling,
    read_stage,
    write_record,
)
from .counting import count_routed, count_selected
from .memory import check_ram, layers_at_once, stage_memory
from .tracing import mend_trace
from .tuning import tune

T = TypeVar("T")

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
    What is left out stays as `work` was last trained.
    """
    check_max_kl(max_kl)
    opened, chosen_device = Work(work), choose_device(device)
    with opened.locked(), torch.no_grad():
        traced, done = opened.traced(), read_stage(opened.train_folder, Trained)
        max_kl, mixed = _settings(opened.spec, done, max_kl, mixed)
        wanted = fingerprint(traced.fingerprint, float(max_kl), mixed)
        if done and done.fingerprint == wanted:
            damaged = opened.damaged_selectors()
            if opened.has_coarse_copies() and _redo_layers(opened, damaged, chosen_device):
                notify("The selectors are up to date.")
                return done
        elif done and done.trace == traced.fingerprint:
            notify(f"The selectors were tuned with {_options(done)}, and will be tuned again.")
        trainer = _Trainer(opened, chosen_device)
        # Only a model that gets few bits by default is worth reading once more for this.
        uneven = (mixed or default_weights(opened.spec) != "q8_0") and _fits_uneven_levels(opened)
        mix = Mix(even=not uneven) if mixed else None
        tuned = tune(opened, trainer.model, trainer.options, max_kl, mix)
        with staged(opened.train_folder, wanted, STAGE, sealed=True) as staging:
            layers = trainer.save_all(dict(enumerate(tuned.plan.options)), staging)
            if tuned.coarse_copies:
                write_tensors(staging / COARSE_COPIES, tuned.coarse_copies)
                seal(staging / COARSE_COPIES)
            done = Trained(
                fingerprint=wanted,
                trace=traced.fingerprint,
                max_kl=max_kl,
                kl=tuned.tuning.kl if tuned.tuning else 0.0,
                layers=layers,
                narrowed=sorted(tuned.plan.narrowed) if mixed else None,
                kl_interval=tuned.tuning.kl_interval if tuned.tuning else None,
                text_fingerprint=tuned.tuning.text_fingerprint if tuned.tuning else None,
                held_out=tuned.held_out,
                shortcuts=tuned.shortcuts,
                uneven_levels=uneven,
            )
            done = _with_speedups(done, opened.layout(done, staging))
            write_record(staging / STAGE, done)
        return done


def _fits_uneven_levels(work: Work) -> bool:
    """Their scales have a narrow range, which a few models' weights exceed."""
    spec = work.spec
    for part in spec.parts:
        tensors = work.checkpoint.load(part)
        if part == SHARED:
            tensors = {HEAD: tensors[EMBEDDING if spec.tied_head else HEAD]}
        if any(largest(t) > LARGEST["nl4"] for n, t in tensors.items() if n.endswith(".weight")):
            notify(f"The weights in {part} are too large for nl4, so four bits will be q4_0.")
            return False
    return True


def mend_selectors(work: Work, layers: list[int], device: str = "auto") -> None:
    """Write these layers of the finished train stage again."""
    with torch.no_grad():
        if not _redo_layers(work, layers, choose_device(device)):
            raise HotcoldError(
                f"The selectors in {work.train_folder} are damaged, and must be tuned again. "
                f"Run `hotcold train {work.folder}` first."
            )


def _redo_layers(work: Work, layers: list[int], device: torch.device) -> bool:
    """False if a layer's choice is not among its options, as after fitting them on another CPU."""
    if not layers:
        return True
    trainer, trained = _Trainer(work, device), work.trained()
    for layer in layers:
        chosen = trained.layers[layer]
        same = (
            option
            for option in trainer.options(layer).options
            if (option.selector, option.recall, option.time)
            == (chosen.selector, chosen.recall, chosen.time)
        )
        if (option := next(same, None)) is None:
            return False
        trainer.save_all({layer: option}, work.train_folder)
    return True


def _settings(
    spec: ModelSpec, before: Trained | None, max_kl: float | None, mixed: bool | None
) -> tuple[float, bool]:
    def filled_in(other_kl: float, other_mixed: bool) -> tuple[float, bool]:
        return other_kl if max_kl is None else max_kl, other_mixed if mixed is None else mixed

    usual = filled_in(default_max_kl(spec), default_weights(spec) == "mixed")
    if before is None or (kept := filled_in(before.max_kl, before.narrowed is not None)) == usual:
        return usual
    notify(f"This work folder was trained with {_options(before)}. {LEFT_OUT}")
    return kept


def _options(trained: Trained) -> str:
    return f"--max-kl {trained.max_kl:g} --{'no-' * (trained.narrowed is None)}mixed"


def _with_speedups(trained: Trained, layout: Layout) -> Trained:
    dense = replace(Layout.dense(layout.spec), mix=Mix(even=layout.mix.even))
    weights = default_weights(layout.spec) if trained.narrowed is None else "mixed"
    plain, narrowed, sparse = (
        cpu_seconds(each, weights) for each in (dense, replace(dense, mix=layout.mix), layout)
    )
    return msgspec.structs.replace(
        trained, speedup=plain / sparse, sparsity_speedup=narrowed / sparse
    )


class _Trainer:
    """It begins by fitting the options that are not there and whole. Its layers are the FFNs."""

    def __init__(self, work: Work, device: torch.device) -> None:
        check_disk({work.predictor_folder: predictor_bytes(work.spec, 0)})
        tokens, on_gpu = work.traced().tokens, device.type != "cpu"
        check_ram(stage_memory(work.spec, tokens=tokens, on_gpu=on_gpu)["train"])
        mend_trace(work, device)
        self.work, self.traced = work, work.traced()
        self.model, self.parts = FloatModel(work.checkpoint, device), work.spec.ffn_parts
        self._fit_options()

    def _fit_options(self) -> None:
        """They do not depend on the KL budget, so another budget fits nothing again."""
        with filling(self.work.predictor_folder, self.traced.fingerprint) as folder:
            files = [(folder / part_file(part), folder / f"{part}.json") for part in self.parts]
            missing = [layer for layer, own in enumerate(files) if not is_whole(*own)]

            def fit(layer: int) -> None:
                format = matrix_format(self.parts[layer], GATE, default_weights(self.work.spec))
                inputs = self._inputs(layer, FITTING_SHARDS)
                found = find_options(self._ffn(layer), inputs, folder, format)
                _write_torch(files[layer][0], found.tensors)
                write_record(files[layer][1], _Options(found.options))

            if missing:
                self.for_each(fit, missing, "Fitting selectors")

    def for_each(self, work: Callable[[int], T], layers: Sequence[int], title: str) -> list[T]:
        lanes = layers_at_once(self.work.spec) if self.model.device.type == "cpu" else 1
        with rough_products(self.work.spec), closing(side_by_side(work, layers, lanes)) as results:
            return [next(results) for _ in track(layers, title)]

    def save_all(self, chosen: dict[int, Option], folder: Path) -> list[TrainedLayer]:
        def save(layer: int) -> TrainedLayer:
            return self._save(layer, chosen[layer], folder)

        return self.for_each(save, list(chosen), "Counting selections")

    def _save(self, layer: int, option: Option, folder: Path) -> TrainedLayer:
        selection = self.options(layer).selection(option)
        inputs = self._inputs(layer, _COUNTING_SHARDS)
        if option.selector.kind == "dense":
            selected, kept, summed, places = count_routed(self.work.spec.ffns[layer], inputs)
        else:
            selected, kept, summed, places = count_selected(self._ffn(layer), selection, inputs)
        frequencies = {SELECTED: selected, KEPT: kept, SUMMED: summed}
        thresholds = {
            THRESHOLDS: selection.gate_thresholds,
            CONTRIBUTION_THRESHOLDS: selection.contribution_thresholds,
            ROUTING_THRESHOLDS: selection.routing_thresholds,
        }
        tensors = {name: frequencies[name] for name in option.selector.frequencies}
        tensors |= {name: tensor for name, tensor in thresholds.items() if tensor is not None}
        for name, tensor in (selection.predictor or {}).items():
            tensors[f"{SEGMENT}.predictor.{name}"] = tensor
        if places is not None:
            tensors[PLACES] = torch.from_numpy(places).int()
        _write_torch(folder / part_file(self.parts[layer]), tensors)
        return TrainedLayer(
            selector=option.selector,
            selected=float(selected.mean()),
            kept=float(kept.mean()),
            summed=float(summed.mean()) if SUMMED in tensors else None,
            recall=option.recall,
            time=option.time,
        )

    def _ffn(self, layer: int) -> FeedForward:
        return FeedForward(self.work.spec.ffns[layer], self.model.load(self.parts[layer]))

    def _inputs(self, layer: int, most_shards: int) -> Iterator[Inputs]:
        for shard in range(min(most_shards, self.traced.shards)):
            place, device = (self.work.trace_folder, layer, shard), self.model.device
            residuals = torch.from_numpy(traces.read_residuals(*place)).to(device)
            if experts := self.work.spec.ffns[layer].experts:
                routes = (torch.from_numpy(rows).to(device) for rows in traces.read_routes(*place))
                yield Inputs(residuals, Routing(experts.count, *routes))
            else:
                yield Inputs(residuals, Routing.trivial(residuals))

    def options(self, layer: int) -> LayerOptions:
        folder, part = self.work.predictor_folder, self.parts[layer]
        remedy = "Delete it, and run this again."
        options = read_json(folder / f"{part}.json", _Options, 1, remedy).options
        return LayerOptions(options, _OnDemand(folder / part_file(part), self.model.device))


class _OnDemand(Mapping[str, Tensor]):
    """A file's tensors. Experts' predictors can take a gigabyte, and a pass needs at most one."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.arrays, self.device = map_tensors(path), device

    def __getitem__(self, name: str) -> Tensor:
        return torch.tensor(self.arrays[name], device=self.device)

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


def _write_torch(path: Path, tensors: Mapping[str, Tensor]) -> None:
    write_tensors(path, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})
    seal(path)
