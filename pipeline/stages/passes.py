"""End-to-end passes in torch that measure a plan's KL on held-out text."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...predictors.budget import Plan
from ...predictors.ffn import FeedForward, Inputs, Selection, Tensors, linear
from ...predictors.products import product
from ...runtime.model.precision import Mix
from ...runtime.model.weights import Matrix
from ...runtime.system.progress import progress
from ..evaluation.intervals import Interval, mean_interval
from ..float_model import LOGIT_ROWS, FloatModel, divergences, row_divergences
from ..quantizing.calibrated import CalibratedMatrices, NarrowedModel
from ..workdir import Work
from .references import Reference, references
from .shortcuts import FloatScreen, Logits, refined


@dataclass(frozen=True)
class Divergence:
    """Summed over each sample's scored positions."""

    sums: list[float]
    counts: list[int]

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
        self.work, self.model, self.mix, self.count = work, model, mix, 0
        self.references = references(work, model, split)
        self.samples = [sample for shard in self.references for sample in shard.samples]
        self.title = "Tuning" if split == "tune" else "Checking on other text"

    def of_screen(self, screen: FloatScreen, shortlists: list[int]) -> list[float]:
        """The KL with each of those, and nothing else changed."""
        states, found = torch.cat([shard.states for shard in self.references]), []
        for lot in states.split(LOGIT_ROWS):
            exact, coarse = self.model.logits(lot), screen.coarse(lot)
            each = (refined(coarse.clone(), exact, length) for length in shortlists)
            found.append([float(row_divergences(logits, exact).sum()) for logits in each])
        return [sum(own) / len(states) for own in zip(*found, strict=True)]

    def of_plan(self, plan: Plan, skipping: Skipping) -> Divergence:
        """Of the float model with only the plan's shortcuts. Prompts' FFNs are not run again."""
        model, states = self.model, []
        copies = {name: copy for name, copy in skipping.copies.items() if name in plan.narrowed}
        self.count += 1
        layer_runs = len(self.references) * len(model.spec.decoder)
        with progress(f"{self.title}, pass {self.count}", layer_runs) as advance:
            if self.mix:
                calibrated = CalibratedMatrices(self.work, model.device)
                model = NarrowedModel(model, calibrated, Mix(plan.narrowed, self.mix.even))
            for shard in self.references:
                run = partial(_sparse_output, plan, skipping, shard)
                project = partial(_project_coarsely, copies, shard.scored)
                given = shard.samples, run, lambda *_: advance(1), shard.memory, project
                states.append(model.final_states(*given)[shard.scored])
        if skipping.screen:
            return self._divergence(states, skipping.screen.over(model.logits, skipping.shortlist))
        return self._divergence(states, model.logits)

    def _divergence(self, states: list[Tensor], logits: Logits) -> Divergence:
        wanted = torch.cat([shard.states for shard in self.references])
        found = divergences(self.model.logits, wanted, logits, torch.cat(states))
        counts = [sample.scored for sample in self.samples]
        return Divergence([float(own.sum()) for own in found.split(counts)], counts)


def _sparse_output(
    plan: Plan, skipping: Skipping, shard: Reference, layer: int, ffn: FeedForward, inputs: Inputs
) -> Tensor:
    outputs, selection = [], skipping.selection(layer, plan)
    for x, routing in ffn.chunks(inputs[shard.scored]):
        gates, ups = ffn.gates_and_ups(x, routing)
        activations = gates * ups
        del ups
        summed = selection.summed(selection.masks(x, routing, gates)[1], routing, activations)
        outputs.append(ffn.down(activations.mul_(summed), routing))
    result = torch.empty_like(inputs.residuals)
    result[shard.scored], result[~shard.scored] = torch.cat(outputs), shard.prompt_outputs(layer)
    return result


def _project_coarsely(
    copies: dict[str, Matrix], scored: Tensor, part: str, layer: Tensors, name: str, x: Tensor
) -> Tensor:
    output = linear(layer, name, x)
    if copy := copies.get(f"{part}/{name}"):
        weight, bias = torch.from_numpy(copy.floats()).to(x.device), layer.get(f"{name}.bias")
        own = product(x[scored], weight, None if bias is None else bias[: copy.rows])
        output[scored, : copy.rows] = own
    return output
