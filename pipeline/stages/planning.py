"""What preparing a model would take and give, from its config.json alone. All are estimates."""

import math
from dataclasses import replace
from itertools import product, starmap
from typing import Any

import numpy as np

from ...runtime.bundle.architecture import summarize
from ...runtime.model.blocks import FeedForwardSpec
from ...runtime.model.precision import Weights, default_weights
from ...runtime.model.selector import KEPT, SELECTED, SUMMED, Selector
from ...runtime.model.shortcuts import Shortcuts
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import Budget, cpu_seconds
from ...runtime.placement.layout import Layout
from ...runtime.system.progress import notify, track
from .. import estimates
from ..sources import families
from ..sources.download import read_config
from ..sources.quantized.schemes import stated_weights
from ..sources.quantized.sizes import checkpoint_bytes
from ..workdir import layout_of
from .forecast import prepare_seconds
from .memory import memory_bytes
from .solving import check_weights, place_and_describe

_LISTED: tuple[Weights, ...] = "f16", "q8_0", "q4_0"  # whose bundles' sizes are always given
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
    formats = [] if weights is None else [weights]
    (only,) = plans(model, [budget], formats, tokens, activation, revision)
    return only


def plans(
    model: str,
    budgets: list[Budget],
    formats: list[str],
    tokens: int | None,
    activation: str | None,
    revision: str | None,
) -> list[dict[str, Any]]:
    """Every budget in every format, or in the default one."""
    wanted, tokens = [check_weights(name) for name in formats], estimates.check_tokens(tokens)
    config = read_config(str(model), revision)
    described = families.describe(config, activation)
    spec = described.spec
    if described.ignored:
        notify(f"Ignoring these settings, as transformers does: {', '.join(described.ignored)}.")
    tokens = tokens or estimates.default_tokens(spec)
    layout, assumption = typical_layout(spec)
    facts = ({"text_only": True} if described.is_tower else {}) | {
        "model": str(model),
        "family": config["model_type"],
        "supported": True,
        "architecture": summarize(spec),
        "spec": spec,
        "parameters": spec.parameters,
        "active_parameters": spec.active_parameters,
        "checkpoint_bytes": checkpoint_bytes(spec, config),
        "tokens": tokens,
        "assumption": assumption,
    }

    def one(weights: Weights, budget: Budget) -> dict[str, Any]:
        seconds = stage_seconds(spec, config, tokens, weights, budget.ram_limit)
        own = {
            "bundle_bytes": {f: estimates.bundle_bytes(spec, f) for f in (*_LISTED, weights)},
            "work_bytes": estimates.work_bytes(spec, tokens, weights),
            "prepare_seconds": sum(seconds.values()),
            "stage_seconds": seconds,
            "memory_bytes": memory_bytes(spec, weights, tokens),
            "speedup": cpu_seconds(Layout.dense(spec), weights) / cpu_seconds(layout, weights),
        }
        return place_and_describe(layout, weights, budget)[1] | facts | own

    chosen = [f or stated_weights(config) or default_weights(spec) for f in wanted or [None]]
    pairs = list(product(chosen, budgets))
    return list(starmap(one, track(pairs, "Solving") if len(pairs) > 1 else pairs))


def stage_seconds(
    spec: ModelSpec, config: dict[str, Any], tokens: int, weights: Weights, ram: int | None
) -> dict[str, float]:
    # Read in a cycle, a file that does not all fit the page cache gains nothing from it.
    source = checkpoint_bytes(spec, config)
    is_cached = source + memory_bytes(spec, weights, tokens) <= (ram or math.inf)
    return prepare_seconds(spec, tokens, weights, 0 if is_cached else source)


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
