"""What preparing a model would take and give, from its config.json alone. All are estimates."""

import time
from typing import Any

import numpy as np

from ..runtime.architecture import SEGMENT, Architecture
from ..runtime.manifest import Selector, Weights
from ..runtime.placement import Layout
from ..runtime.plan_report import describe
from ..runtime.planning import Budget, cpu_seconds, place
from ..runtime.progress import notify
from . import estimates, families
from .download import read_config
from .solving import check_weights, choose_weights
from .work import hottest_first

_MATRIX_SHARE = 0.6  # of the time that preparing takes
_NARROWED_SHARE = 0.5  # of a mixed bundle's layers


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
) -> dict[str, Any]:
    """Raises HotcoldError, naming what is missing, if `model` is not supported."""
    budget = Budget.parse(vram_budget, ram_budget, hardware, context, slots)
    wanted, tokens = check_weights(weights), estimates.check_tokens(tokens)
    config = read_config(str(model), revision)
    described = families.describe(config, activation)
    architecture = described.architecture
    if described.ignored:
        notify(f"Ignoring these settings, as transformers does: {', '.join(described.ignored)}.")
    tokens = tokens or estimates.default_tokens(architecture)
    chosen = wanted or choose_weights(architecture, budget)
    layout, assumption = _typical_layout(architecture, chosen)
    formats: list[Weights] = ["f16", "q8_0", "q4_0"]
    multiplications = estimates.multiplications(architecture, tokens, chosen)
    return describe(layout, place(layout, chosen, budget)) | {
        "model": str(model),
        "family": config["model_type"],
        "supported": True,
        "architecture": architecture,
        "parameters": architecture.parameters,
        "active_parameters": architecture.active_parameters,
        "bundle_bytes": {f: estimates.bundle_bytes(architecture, f) for f in [*formats, chosen]},
        "checkpoint_bytes": estimates.checkpoint_bytes(architecture, config),
        "tokens": tokens,
        "work_bytes": estimates.work_bytes(architecture, tokens, chosen),
        "prepare_seconds": multiplications / _multiplications_per_second() / _MATRIX_SHARE,
        "assumption": assumption,
        "speedup": cpu_seconds(Layout.dense(architecture), chosen) / cpu_seconds(layout, chosen),
    }


def _typical_layout(model: Architecture, weights: Weights) -> tuple[Layout, str]:
    """The shares of firing neurons are those published for each kind of model."""
    dense, narrowed = Layout.dense(model), frozenset[str]()
    if weights == "mixed":
        parts = model.decoder_parts[: round(_NARROWED_SHARE * model.layers)]
        narrowed = frozenset(f"{part}/{name}" for part in parts for name in model.shapes(part))
    if not model.exact_zeros:
        layout = Layout(model, dense.selectors, dense.selected, dense.kept, narrowed)
        return layout, f"no {model.activation} neuron is ever zero, so sparsity adds little"
    firing = 0.33 if model.gated and model.activation == "relu" else 0.1
    if model.experts:  # one predictor for all of them is not counted on
        routed, law = dense.selected[0], estimates.selection_frequencies(model.expert_width, firing)
        kept = routed * np.tile(law, model.experts.count)
        order = hottest_first(model, {f"{SEGMENT}.selected": routed, f"{SEGMENT}.kept": kept})
        selectors = [Selector(kind="gate-first")] * model.layers
        layout = Layout(model, selectors, dense.selected, [kept[order]] * model.layers, narrowed)
        return layout, f"{firing:.0%} of a routed expert's neurons fire, and even routing"
    selected = estimates.selection_frequencies(model.neurons, firing + 0.1)
    lists = [selected] * model.layers, [selected * firing / (firing + 0.1)] * model.layers
    width = min(model.shapes("decoder.0")[f"{SEGMENT}.gate.weight"]) // 4 or 1
    layout = Layout(
        model, [Selector(kind="predicted", width=width)] * model.layers, *lists, narrowed
    )
    return layout, f"{firing:.0%} of its neurons fire, as is typical of its kind"


def _multiplications_per_second() -> float:
    matrix, seconds = np.ones((1536, 1536), np.float32), []
    for _ in range(4):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return len(matrix) ** 3 / min(seconds)
