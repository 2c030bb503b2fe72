"""What preparing a model would take and give, from its config.json alone. All are estimates."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ...runtime.bundle.architecture import summarize
from ...runtime.model.blocks import FeedForwardSpec
from ...runtime.model.precision import Weights, default_weights
from ...runtime.model.selector import KEPT, SELECTED, SUMMED, Selector
from ...runtime.model.shortcuts import Shortcuts
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import Budget, cpu_seconds, place
from ...runtime.placement.explaining import describe
from ...runtime.placement.layout import Layout
from ...runtime.system.progress import notify
from .. import estimates
from ..sources import families
from ..sources.download import read_config
from ..sources.quantized.schemes import stated_weights
from ..sources.quantized.sizes import checkpoint_bytes
from ..workdir import layout_of
from .forecast import prepare_seconds
from .memory import memory_bytes
from .solving import check_weights

_CONTRIBUTING = 0.6, 0.45  # the shares of up and down rows that are read without a ReLU


def plan(
    model: str,
    *,
    tokens: int | None = None,
    activation: str | None = None,
    revision: str | None = None,
    vram_budget: str | float | None = None,
    ram_budget: str | float | None = None,
    hardware: str | None = None,
    weights: str | None = None,
    context: int | None = None,
    slots: int = 1,
    kv: str = "f16",
) -> dict[str, Any]:
    """Raises HotcoldError, naming what is missing, if `model` is not supported."""
    budget = Budget.parse(vram_budget, ram_budget, hardware, context, slots, kv)
    wanted, tokens = check_weights(weights), estimates.check_tokens(tokens)
    config = read_config(str(model), revision)
    described = families.describe(config, activation)
    spec = described.spec
    if described.ignored:
        notify(f"Ignoring these settings, as transformers does: {', '.join(described.ignored)}.")
    tokens = tokens or estimates.default_tokens(spec)
    chosen = wanted or stated_weights(config) or default_weights(spec)
    layout, assumption = typical_layout(spec)
    formats: list[Weights] = ["f16", "q8_0", "q4_0"]
    memory, source = memory_bytes(spec, chosen), checkpoint_bytes(spec, config)
    # Read in a cycle, a file that does not all fit the page cache gains nothing from it.
    uncached = source if source + memory > (budget.ram_limit or math.inf) else 0
    tower = {"text_only": True} if described.is_tower else {}
    return (
        describe(layout, place(layout, chosen, budget))
        | tower
        | {
            "model": str(model),
            "family": config["model_type"],
            "supported": True,
            "architecture": summarize(spec),
            "spec": spec,
            "parameters": spec.parameters,
            "active_parameters": spec.active_parameters,
            "bundle_bytes": {f: estimates.bundle_bytes(spec, f) for f in [*formats, chosen]},
            "checkpoint_bytes": source,
            "tokens": tokens,
            "work_bytes": estimates.work_bytes(spec, tokens, chosen),
            "prepare_seconds": sum(prepare_seconds(spec, tokens, chosen, uncached).values()),
            "memory_bytes": memory,
            "assumption": assumption,
            "speedup": cpu_seconds(Layout.dense(spec), chosen) / cpu_seconds(layout, chosen),
        }
    )


def typical_layout(spec: ModelSpec) -> tuple[Layout, str]:
    typical = {ffn: _typical_selection(ffn) for ffn in dict.fromkeys(spec.ffns)}
    selectors, frequencies, assumptions = zip(*(typical[ffn] for ffn in spec.ffns), strict=True)
    layout = layout_of(spec, list(selectors), frequencies)
    shortlist = min(estimates.shortlists(spec), default=0)
    shortcuts = Shortcuts(shortlist=shortlist, coarse=estimates.coarse_candidates(spec))
    return replace(layout, shortcuts=shortcuts), "; ".join(dict.fromkeys(assumptions))


def _typical_selection(ffn: FeedForwardSpec) -> tuple[Selector, dict[str, np.ndarray], str]:
    """The shares of active neurons are those published for each kind of model."""
    active, routed = 0.33 if ffn.gated and ffn.activation == "relu" else 0.1, ffn.even_routing()
    if not ffn.exact_zeros and ffn.gated:
        kept, summed = (share * routed for share in _CONTRIBUTING)
        assumption = f"{_CONTRIBUTING[1]:.0%} of the {ffn.activation} neurons contribute enough"
        frequencies = {SELECTED: routed, KEPT: kept, SUMMED: summed}
        return Selector(kind="contribution"), frequencies, assumption
    if not ffn.exact_zeros:
        selector, selected, kept = Selector(kind="dense"), routed, routed
        assumption = f"no {ffn.activation} neuron is ever zero, so sparsity adds little"
    elif ffn.experts:  # one predictor for all of them is not counted on
        law = np.tile(estimates.selection_frequencies(ffn.expert_width, active), ffn.experts.count)
        selector, selected, kept = Selector(kind="gate-first"), routed, routed * law
        assumption = f"{active:.0%} of a routed expert's neurons fire, and even routing"
    else:
        selector = Selector(kind="predicted", width=min(ffn.neurons, ffn.hidden) // 4 or 1)
        selected = estimates.selection_frequencies(ffn.neurons, active + 0.1)
        kept = selected * active / (active + 0.1)
        assumption = f"{active:.0%} of its neurons fire, as is typical of its kind"
    return selector, {SELECTED: selected, KEPT: kept}, assumption
