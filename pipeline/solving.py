"""The solve stage: place a work folder's or a bundle's model within the budgets."""

from pathlib import Path
from typing import Any, get_args

from ..runtime.bundle import Bundle, is_bundle
from ..runtime.errors import HotcoldError
from ..runtime.files import write_json
from ..runtime.formats import Format
from ..runtime.manifest import MANIFEST, PLACEMENT, default_format
from ..runtime.planning import Budget, describe, place
from ..runtime.progress import notify
from .staging import claim
from .work import SOLVED, Stage, Work


def check_format(weights: str | None) -> Format | None:
    for format in get_args(Format):
        if weights and weights.lower() == format:
            return format
    if weights is not None:
        raise HotcoldError(f"{weights!r} is not a weight format. Choose f16, q8_0 or q4_0.")
    return None


def solve(
    folder: str | Path,
    *,
    vram_budget: str | float | None = None,
    ram_budget: str | float | None = None,
    hardware: str | None = None,
    weights: str | None = None,
    context: int | None = None,
    slots: int = 1,
) -> dict[str, Any]:
    """Store a placement in `folder`, a work folder or a bundle, and return its description."""
    budget = Budget.parse(vram_budget, ram_budget, hardware, context, slots)
    format, folder = check_format(weights), Path(folder).expanduser()
    if is_bundle(folder):
        return _solve_bundle(Bundle(folder), format, budget)
    work = Work(folder)
    with work.locked():
        layout = work.layout()
        placement = place(layout, format or default_format(work.architecture), budget)
        write_json(folder / PLACEMENT, placement)
        write_json(folder / SOLVED, Stage(fingerprint=work.trained().fingerprint))
    return describe(layout, placement)


def _solve_bundle(bundle: Bundle, format: Format | None, budget: Budget) -> dict[str, Any]:
    if format not in (None, bundle.manifest.weights):
        raise HotcoldError(
            f"{bundle.folder} holds {bundle.manifest.weights} weights, and solving rewrites none. "
            f"For {format}, solve its work folder with --weights and bundle that again."
        )
    placement = place(bundle.layout, bundle.manifest.weights, budget)
    try:
        with claim(bundle.folder, "bundle", MANIFEST):
            write_json(bundle.folder / PLACEMENT, placement)
    except OSError as error:
        notify(f"The placement was not saved in {bundle.folder}: {error.strerror}.")
    return describe(bundle.layout, placement)
