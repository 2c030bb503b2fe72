"""Choosing among the layers' options, and fewer bits, by end-to-end passes on held-out text."""

import math
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from ...data import traces
from ...predictors import budget
from ...predictors.budget import Narrowing, Plan
from ...predictors.ffn import ROWS_AT_ONCE, FeedForward, Inputs
from ...predictors.options import LayerOptions, Option
from ...runtime.model.formats import row_bytes
from ...runtime.model.spec import HEAD, SHARED, ModelSpec
from ...runtime.placement.layout import stored_bytes
from ...runtime.system.progress import progress
from ..calibration.samples import in_shards
from ..float_model import FloatModel, rough_products, scored_rows
from ..quantizing import sensitivity
from ..quantizing.calibrated import CalibratedMatrices, MixedModel
from ..workdir import Work


def tune(
    work: Work,
    model: FloatModel,
    options: Callable[[int], LayerOptions],
    max_kl: float,
    mixed: bool,
) -> tuple[Plan, float]:
    """The plan, and the KL that it adds to the dense model's: in float, or at q4_0 if `mixed`."""
    layers = [options(layer).options for layer in range(len(work.spec.ffns))]
    sizes = _ffn_bytes(work.spec)
    shares = [size / max(sizes) for size in sizes]
    if max_kl == 0:
        return budget.frontier(layers, shares)[0], 0.0
    passes = _Passes(work, model, options, mixed)
    if not mixed:
        return budget.spend(budget.frontier(layers, shares), max_kl, passes.kl)
    sensitivity.measure(work, model)
    plans = _mixed_frontier(work, layers, shares)
    with rough_products(work.spec):  # what that adds is taken off with the baseline
        quantization = passes.kl(plans[0])
        return budget.spend(plans, max_kl, lambda plan: max(0, passes.kl(plan) - quantization))


def _ffn_bytes(spec: ModelSpec) -> list[int]:
    """Of the rows that a token reads densely in each, at q4_0."""
    row = row_bytes(spec.hidden, "q4_0")
    return [(2 + ffn.gated) * ffn.routed_neurons * row for ffn in spec.ffns]


def _mixed_frontier(work: Work, layers: list[list[Option]], shares: list[float]) -> list[Plan]:
    spec, largest, narrowings = work.spec, max(_ffn_bytes(work.spec)), []
    found = {p: sensitivity.read_sensitivity(work, p) for p in [*spec.decoder_parts, SHARED]}
    read: dict[str, float] = {}  # the share of a matrix that a token reads; only that can shrink
    for part, ffn, options in zip(spec.ffn_parts, spec.ffns, layers, strict=True):
        share = min(o.time for o in options if o.is_exact) * ffn.routed_neurons / ffn.neurons
        read |= {f"{part}/{name}": share for name in ffn.rows(0)}
    for part in found:
        shapes = spec.tensors(part) | {HEAD: (spec.vocabulary, spec.hidden)}
        for name, kl in found[part].narrowing.items():
            key, shape = f"{part}/{name}", {name: shapes[name]}
            wide, narrow = (stored_bytes(part, shape, "mixed", keys) for keys in ((), {key}))
            narrowings.append(Narrowing(key, read.get(key, 1) * (wide - narrow) / largest, kl))
    return budget.frontier(layers, shares, [found[p].ffn for p in spec.ffn_parts], narrowings)


class _Passes:
    def __init__(
        self, work: Work, model: FloatModel, options: Callable[[int], LayerOptions], mixed: bool
    ) -> None:
        self.work, self.model, self.options, self.mixed = work, model, options, mixed
        self.shards = list(in_shards(traces.read_samples(work.trace_folder, "tune")))
        self.scored = [scored_rows(shard).to(model.device) for shard in self.shards]
        self.layer_runs, self.count = len(self.shards) * len(work.spec.decoder), 0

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

    def kl(self, plan: Plan) -> float:
        """From the float model."""
        model, references, total = self.model, self.references, 0.0
        self.count += 1
        with progress(f"Tuning, pass {self.count}", self.layer_runs) as advance:
            if self.mixed:
                model = MixedModel(
                    model, CalibratedMatrices(self.work, model.device), plan.narrowed
                )
            for shard, scored, (memory, wanted) in zip(
                self.shards, self.scored, references, strict=True
            ):
                run = partial(self._sparse_output, plan, scored)
                found = model.final_states(shard, run, partial(advance, 1), memory)[scored]
                total += self.model.divergence(wanted, model, found)
        tokens = sum(len(states) for _, states in references)
        return max(0.0, total / tokens) if math.isfinite(total) else math.inf

    def _sparse_output(
        self, plan: Plan, scored: Tensor, layer: int, ffn: FeedForward, inputs: Inputs
    ) -> Tensor:
        """Prompt rows stay dense, as in the runtime."""
        outputs, selection = [], self.options(layer).selection(plan.options[layer])
        chunks = ffn.chunks(inputs), scored.split(ROWS_AT_ONCE)
        for (x, routing), sparse in zip(*chunks, strict=True):
            gates = ffn.gates(x, routing)
            kept = selection.masks(x, routing, gates)[1] | ~sparse[:, None]
            outputs.append(ffn.down(gates * kept * ffn.ups(x, routing), routing))
        return torch.cat(outputs)
