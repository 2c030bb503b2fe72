"""The solve stage: place a work folder's or a bundle's model within the budgets."""

from itertools import product
from pathlib import Path
from typing import Any, get_args

from ...runtime.bundle.manifest import MANIFEST, PLACEMENT
from ...runtime.bundle.reader import Bundle, is_bundle
from ...runtime.model.precision import Weights, default_weights
from ...runtime.placement.budget import Budget, check_objective, place_with_baselines
from ...runtime.placement.explaining import describe
from ...runtime.placement.layout import Layout
from ...runtime.placement.stored import Placement
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path, write_json
from ...runtime.system.progress import notify, track
from ...solver.strategies import Objective
from ..storage.staging import claim
from ..workdir import SOLVED, Stage, Work, write_record


def check_weights(weights: str | None) -> Weights | None:
    for format in get_args(Weights):
        if weights and weights.lower() == format:
            return format
    if weights is not None:
        raise HotcoldError(
            f"{weights!r} is not a weight format. Choose one of {', '.join(get_args(Weights))}."
        )
    return None


def check_uncalibrated_weights(weights: str | None) -> Weights | None:
    if (format := check_weights(weights)) == "mixed":
        raise HotcoldError("Mixed weights need calibration. Choose another, such as nl4.")
    return format


def solve(
    folder: str | Path,
    *,
    vram_budget: str | float | None = None,
    ram_budget: str | float | None = None,
    hardware: str | None = None,
    weights: str | None = None,
    context: int | None = None,
    slots: int = 1,
    kv: str = "f16",
    objective: str = "time",
) -> dict[str, Any]:
    """Store a placement in `folder`, a work folder or a bundle, and return its description."""
    budget = Budget.parse(vram_budget, ram_budget, hardware, context, slots, kv)
    format, folder = check_weights(weights), user_path(folder)
    aim = check_objective(objective)
    if is_bundle(folder):
        return _solve_bundle(Bundle(folder), format, budget, aim)
    work = Work(folder)
    with work.locked():
        layout = whole_layout(work)
        placement, plan = place_and_describe(layout, weights_for(work, format), budget, aim)
        write_record(folder / PLACEMENT, placement)
        write_record(folder / SOLVED, Stage(fingerprint=work.trained().fingerprint))
    return plan


def whole_layout(work: Work, device: str = "auto") -> Layout:
    """Of a work folder that is locked, after mending its selectors."""
    if damaged := work.damaged_selectors():
        from .training import mend_selectors  # imports torch, which solving does not need

        mend_selectors(work, damaged, device)
    return work.layout()


def compare(
    folder: Path, budgets: list[Budget], formats: list[str], objective: str
) -> list[dict[str, Any]]:
    """Every budget in every format. Stores nothing."""
    folder, aim = user_path(folder), check_objective(objective)
    bundle = Bundle(folder) if is_bundle(folder) else None
    if bundle:
        layout = bundle.layout
    else:
        with (work := Work(folder)).locked():
            layout = whole_layout(work)
    chosen = [
        format or bundle.manifest.weights if bundle else weights_for(work, format)
        for format in [check_weights(name) for name in formats] or [None]
    ]
    pairs = track(product(chosen, budgets), "Solving")
    return [place_and_describe(layout, format, budget, aim)[1] for format, budget in pairs]


def weights_for(work: Work, wanted: Weights | None) -> Weights:
    if work.trained().narrowed is not None:
        return wanted or "mixed"
    if wanted == "mixed":
        raise HotcoldError(
            f"No matrices have been chosen for mixed weights. Run `hotcold train {work.folder} "
            "--mixed` first."
        )
    plain = default_weights(work.spec, calibrated=False)
    return wanted or ("nl4" if plain == "q4_0" and work.trained().uneven_levels else plain)


def place_and_describe(
    layout: Layout, weights: Weights, budget: Budget, objective: Objective = "time"
) -> tuple[Placement, dict[str, Any]]:
    placement, baselines = place_with_baselines(layout, weights, budget, objective)
    return placement, describe(layout, placement) | {"estimated_baselines": baselines}


def _solve_bundle(
    bundle: Bundle, format: Weights | None, budget: Budget, aim: Objective
) -> dict[str, Any]:
    if format not in (None, bundle.manifest.weights):
        raise HotcoldError(
            f"{bundle.folder} holds {bundle.manifest.weights} weights, and solving rewrites none. "
            f"For {format}, solve its work folder with --weights and bundle that again."
        )
    placement, plan = place_and_describe(bundle.layout, bundle.manifest.weights, budget, aim)
    try:
        with claim(bundle.folder, "bundle", MANIFEST):
            write_json(bundle.folder / PLACEMENT, placement)
    except OSError as error:
        notify(f"The placement was not saved in {bundle.folder}: {error.strerror}.")
    return plan
