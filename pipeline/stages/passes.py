"""End-to-end passes in torch that measure a plan's KL on held-out text."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from ...data import traces
from ...predictors.budget import Plan
from ...predictors.ffn import FeedForward, Inputs, Selection, Tensors, linear
from ...predictors.products import product
from ...runtime.model.precision import Mix
from ...runtime.model.weights import Matrix
from ...runtime.system.progress import progress
from ..calibration.samples import in_shards
from ..evaluation.intervals import Interval, mean_interval
from ..float_model import FloatModel, divergences, scored_rows
from ..quantizing.calibrated import CalibratedMatrices, MixedModel
from ..workdir import Work
from .shortcuts import FloatScreen, Logits


@dataclass(frozen=True)
class Divergence:
    """Summed over each sample's scored positions."""

    sums: list[float]
    counts: list[int]

    def __sub__(self, other: "Divergence") -> "Divergence":
        return Divergence([a - b for a, b in zip(self.sums, other.sums, strict=True)], self.counts)

    @property
    def kl(self) -> float:
        total = sum(self.sums)
        return max(0.0, total / sum(self.counts)) if math.isfinite(total) else math.inf

    @property
    def interval(self) -> Interval | None:
        return mean_interval(self.sums, self.counts) if math.isfinite(self.kl) else None


@dataclass
class Skipping:
    """What is needed beside a plan to run it."""

    selection: Callable[[int, Plan], Selection]  # of an FFN
    copies: dict[str, Matrix] = field(default_factory=dict)  # of attention's projections
    screen: FloatScreen | None = None
    shortlist: int = 0


class Passes:
    def __init__(self, work: Work, model: FloatModel, split: str, mix: Mix | None) -> None:
        self.work, self.model, self.mix = work, model, mix
        self.samples = traces.read_samples(work.trace_folder, split)
        self.shards = list(in_shards(self.samples))
        self.scored = [scored_rows(shard).to(model.device) for shard in self.shards]
        self.layer_runs, self.count = len(self.shards) * len(work.spec.decoder), 0
        self.title = "Tuning" if split == "tune" else "Checking on other text"

    @cached_property
    def references(self) -> list[tuple[Tensor | None, Tensor]]:
        """For each shard, the encoder's output and the float model's final states."""
        found = []
        with progress("Running the float model", self.layer_runs) as advance:
            for shard, scored in zip(self.shards, self.scored, strict=True):
                memory, after_layer = self.model.encode(shard), partial(advance, 1)
                states = self.model.final_states(shard, after_layer=after_layer, memory=memory)
                found.append((memory, states[scored]))
        return found

    def of_head(self, logits: Logits) -> Divergence:
        """With nothing else changed."""
        return self._divergence([states for _, states in self.references], logits)

    def of_plan(self, plan: Plan, skipping: Skipping) -> Divergence:
        """From the float model. Prompt rows stay dense, as in the runtime."""
        model, references, states = self.model, self.references, []
        copies = {name: copy for name, copy in skipping.copies.items() if name in plan.narrowed}
        self.count += 1
        with progress(f"{self.title}, pass {self.count}", self.layer_runs) as advance:
            if self.mix:
                calibrated = CalibratedMatrices(self.work, model.device)
                model = MixedModel(model, calibrated, Mix(plan.narrowed, self.mix.even))
            for shard, scored, (memory, _) in zip(
                self.shards, self.scored, references, strict=True
            ):
                run = partial(_sparse_output, plan, skipping, scored)
                project = partial(_project_coarsely, copies, scored)
                found = model.final_states(shard, run, partial(advance, 1), memory, project)
                states.append(found[scored])
        if skipping.screen:
            return self._divergence(states, skipping.screen.over(model.logits, skipping.shortlist))
        return self._divergence(states, model.logits)

    def _divergence(self, states: list[Tensor], logits: Logits) -> Divergence:
        wanted, counts = [s for _, s in self.references], [s.scored for s in self.samples]
        found = divergences(self.model.logits, torch.cat(wanted), logits, torch.cat(states))
        return Divergence([float(own.sum()) for own in found.split(counts)], counts)


def _sparse_output(
    plan: Plan, skipping: Skipping, scored: Tensor, layer: int, ffn: FeedForward, inputs: Inputs
) -> Tensor:
    outputs, selection = [], skipping.selection(layer, plan)
    chunks = ffn.chunks(inputs), scored.split(ffn.rows_at_once)
    for (x, routing), sparse in zip(*chunks, strict=True):
        gates, ups = ffn.gates_and_ups(x, routing)
        activations = gates * ups
        del ups
        summed = selection.summed(selection.masks(x, routing, gates)[1], routing, activations)
        outputs.append(ffn.down(activations * (summed | ~sparse[:, None]), routing))
    return torch.cat(outputs)


def _project_coarsely(
    copies: dict[str, Matrix], scored: Tensor, part: str, layer: Tensors, name: str, x: Tensor
) -> Tensor:
    output = linear(layer, name, x)
    if copy := copies.get(f"{part}/{name}"):
        weight, bias = torch.from_numpy(copy.floats()).to(x.device), layer.get(f"{name}.bias")
        own = product(x[scored], weight, None if bias is None else bias[: copy.rows])
        output[scored, : copy.rows] = own
    return output
