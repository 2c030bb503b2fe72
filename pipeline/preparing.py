"""All four stages in one call."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.sources import Sources, checked_sources
from ..runtime.errors import HotcoldError
from ..runtime.manifest import MANIFEST, Manifest
from ..runtime.placement import choose_context
from ..runtime.planning import Budget, check_objective
from .bundling import bundle, check_replaceable
from .checkpoint import Checkpoint
from .solving import check_format, solve
from .staging import check_ours
from .tracing import trace
from .training import check_max_kl, train
from .work import Traced, Trained


@dataclass(frozen=True)
class Prepared:
    bundle: Path
    work: Path
    traced: Traced
    trained: Trained
    placement: dict[str, Any]
    manifest: Manifest


def prepare(
    model: str | Path,
    output: str | Path,
    *,
    work: str | Path | None = None,
    data: Sources = (),
    tokens: int | None = None,
    activation: str | None = None,
    max_kl: float | None = None,
    vram_budget: str | float | None = None,
    ram_budget: str | float | None = None,
    hardware: str | None = None,
    weights: str | None = None,
    context: int | None = None,
    slots: int = 1,
    objective: str = "time",
    device: str = "auto",
) -> Prepared:
    """Make the bundle `output` from `model`. Work is kept in `work`, by default `output`.work."""
    output = Path(output).expanduser()
    work = Path(work).expanduser() if work else Path(f"{output.resolve()}.work")

    # What the later stages would refuse is refused now, before the slow ones.
    if work.resolve().is_relative_to(output.resolve()):
        raise HotcoldError(f"The work folder {work} is inside the bundle. Put it elsewhere.")
    check_ours(output, "bundle", MANIFEST)
    check_max_kl(max_kl)
    check_format(weights)
    check_objective(objective)
    Budget.parse(vram_budget, ram_budget, hardware, context, slots)
    checked_sources(data)
    checkpoint = Checkpoint(str(model), activation)
    choose_context(checkpoint.architecture, context)
    check_replaceable(output, checkpoint.identity)

    traced = trace(model, work, data=data, tokens=tokens, activation=activation, device=device)
    trained = train(work, max_kl=max_kl, device=device)
    placement = solve(
        work,
        vram_budget=vram_budget,
        ram_budget=ram_budget,
        hardware=hardware,
        weights=weights,
        context=context,
        slots=slots,
        objective=objective,
    )
    return Prepared(output, work, traced, trained, placement, bundle(work, output, device=device))
