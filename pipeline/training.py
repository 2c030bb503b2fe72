"""The train stage: fit each layer's selectors, then choose among them within a KL budget."""

import math
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from ..data import traces
from ..predictors import budget
from ..predictors.ffn import ROWS_AT_ONCE, FeedForward, Selection
from ..predictors.options import LayerOptions, Option, find_options
from ..runtime.architecture import SEGMENT
from ..runtime.errors import HotcoldError
from ..runtime.files import read_json, write_json
from ..runtime.manifest import part_file
from ..runtime.progress import notify, progress, track
from ..runtime.tensor_files import write_tensors
from .forward import FloatModel, choose_device, scored_rows
from .staging import fingerprint, staged
from .work import STAGE, Stage, Traced, Trained, TrainedLayer, Work, read_arrays, read_stage

RELU_MAX_KL, OTHER_MAX_KL = 0.01, 0.05
_FITTING_ROWS, _COUNTING_ROWS = 65_536, 8192


class _Options(msgspec.Struct):
    options: list[Option]
    version: int = 1


def check_max_kl(max_kl: float | None) -> None:
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise HotcoldError(f"{max_kl} is not a KL budget. Give a number such as 0.01, or 0.")


def train(work: str | Path, *, max_kl: float | None = None, device: str = "auto") -> Trained:
    """Choose how each layer of the model traced in `work` selects its neurons."""
    check_max_kl(max_kl)
    opened, chosen_device = Work(work), choose_device(device)
    if max_kl is None:
        max_kl = RELU_MAX_KL if opened.architecture.exact_zeros else OTHER_MAX_KL
    with opened.locked(), torch.no_grad():
        traced = opened.traced()
        wanted = fingerprint(traced.fingerprint, float(max_kl))
        if (done := read_stage(opened.train_folder, Trained)) and done.fingerprint == wanted:
            notify("The selectors are up to date.")
            return done
        trainer = _Trainer(opened, traced, FloatModel(opened.checkpoint, chosen_device))
        trainer.fit_options()
        chosen, kl = trainer.choose(max_kl)
        with staged(opened.train_folder, wanted, STAGE) as partial:
            layers = [
                trainer.save(layer, option, partial)
                for layer, option in track(enumerate(chosen), "Counting selections")
            ]
            done = Trained(
                fingerprint=wanted, trace=traced.fingerprint, max_kl=max_kl, kl=kl, layers=layers
            )
            write_json(partial / STAGE, done)
        return done


class _Trainer:
    def __init__(self, work: Work, traced: Traced, model: FloatModel) -> None:
        self.work, self.traced, self.model = work, traced, model
        self.parts = work.architecture.decoder_parts

    def fit_options(self) -> None:
        """They do not depend on the KL budget, so another budget fits nothing again."""
        folder, wanted = self.work.predictor_folder, self.traced.fingerprint
        if (done := read_stage(folder, Stage)) and done.fingerprint == wanted:
            return
        with staged(folder, wanted, STAGE) as partial:
            for layer, part in track(enumerate(self.parts), "Fitting selectors"):
                if not (partial / f"{part}.json").is_file():
                    found = find_options(self._ffn(layer), self._residuals(layer, _FITTING_ROWS))
                    _write_torch(partial / part_file(part), found.tensors)
                    write_json(partial / f"{part}.json", _Options(found.options))
            write_json(partial / STAGE, Stage(fingerprint=wanted))

    def choose(self, max_kl: float) -> tuple[list[Option], float]:
        model, samples = self.model, traces.read_samples(self.work.trace_folder, "tune")
        scored = scored_rows(samples).to(model.device)
        layers = [self._options(layer).options for layer in range(len(self.parts))]
        if max_kl == 0:
            return budget.frontier(layers)[0], 0.0
        passes = 1 + min(budget.MAX_PASSES, math.ceil(math.log2(len(budget.frontier(layers)))))

        with progress("Tuning thresholds", passes * len(self.parts)) as advance:
            memory = model.encode(samples)
            dense = model.final_states(samples, after_layer=lambda: advance(1), memory=memory)

            def measure(plan: list[Option]) -> float:
                def run(layer: int, ffn: FeedForward, residuals: Tensor) -> Tensor:
                    selection = self._options(layer).selection(plan[layer])
                    return _sparse_output(ffn, selection, residuals, scored)

                sparse = model.final_states(samples, run, lambda: advance(1), memory)
                return _mean_kl(model, dense[scored], sparse[scored])

            return budget.spend(layers, max_kl, measure)

    def save(self, layer: int, option: Option, folder: Path) -> TrainedLayer:
        selection = self._options(layer).selection(option)
        selected, kept = _frequencies(
            self._ffn(layer), selection, self._residuals(layer, _COUNTING_ROWS)
        )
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

    def _residuals(self, layer: int, limit: int) -> Tensor:
        rows = traces.read_residuals(self.work.trace_folder, layer, self.traced.shards, limit)
        return torch.from_numpy(rows).to(self.model.device)

    def _options(self, layer: int) -> LayerOptions:
        folder, part = self.work.predictor_folder, self.parts[layer]
        remedy = f"Delete {folder} and train again."
        options = read_json(folder / f"{part}.json", _Options, 1, remedy).options
        arrays, device = read_arrays(folder / part_file(part)), self.model.device
        return LayerOptions(options, {n: torch.from_numpy(a).to(device) for n, a in arrays.items()})


def _write_torch(path: Path, tensors: dict[str, Tensor]) -> None:
    write_tensors(path, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})


def _sparse_output(
    ffn: FeedForward, selection: Selection, residuals: Tensor, scored: Tensor
) -> Tensor:
    """Prompt rows stay dense, as in the runtime."""
    outputs = []
    chunks = ffn.normalize(residuals).split(ROWS_AT_ONCE), scored.split(ROWS_AT_ONCE)
    for x, sparse in zip(*chunks, strict=True):
        gates = ffn.gates(x)
        kept = selection.masks(x, gates)[1] | ~sparse[:, None]
        outputs.append(ffn.down(gates * kept * ffn.ups(x)))
    return torch.cat(outputs)


def _frequencies(ffn: FeedForward, selection: Selection, residuals: Tensor) -> Tensor:
    chunks = ffn.normalize(residuals).split(ROWS_AT_ONCE)
    counts = [torch.stack(selection.masks(x, ffn.gates(x))).sum(1) for x in chunks]
    return torch.stack(counts).sum(0) / len(residuals)


def _mean_kl(model: FloatModel, reference: Tensor, other: Tensor) -> float:
    total = 0.0
    for pair in zip(reference.split(256), other.split(256), strict=True):
        p, q = (model.logits(states).log_softmax(-1) for states in pair)
        total += float((p.exp() * (p - q)).sum())
    return max(0.0, total / len(reference)) if math.isfinite(total) else math.inf
