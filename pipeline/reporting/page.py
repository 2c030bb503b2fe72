"""Writing the page."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2

from ...runtime.bundle import store
from ...runtime.bundle.reader import Bundle
from ...runtime.placement.budget import Budget, place, show_size
from ...runtime.placement.stored import Placement
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path, write_bytes
from .charts import draw_all
from .findings import Findings

_MARK = '<meta name="generator" content="hotcold">'


def report(
    bundle: str | Path,
    output: str | Path | None = None,
    *,
    vram_budget: str | float | None = None,
    ram_budget: str | float | None = None,
    hardware: str | None = None,
    context: int | None = None,
    slots: int | None = None,
) -> dict[str, Any]:
    """Write the page `output`, by default `bundle`.html, and return its main figures.

    Given any of `solve`'s options, it shows the placement for those. The bundle is not changed.
    """
    opened = Bundle(bundle)
    stem = entry.name if (entry := store.holding(opened.folder)) else opened.folder.resolve()
    path = user_path(output) if output else Path(f"{stem}.html")
    _check_ours(path)
    placement = _placement(opened, vram_budget, ram_budget, hardware, context, slots)
    findings = Findings(opened.manifest, opened.layout, placement)
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters |= {"size": show_size, "share": "{:.1%}".format, "number": "{:,.0f}".format}
    page = pages.get_template("page.html").render(
        mark=_MARK, bundle=opened, findings=findings, charts=draw_all(findings)
    )
    write_bytes(path, page.encode())
    return {
        "page": str(path),
        "verdict": findings.verdict(),
        "estimated_speedup": findings.speedup,
        "hit_rates": findings.hit_rates,
        "full_vram_bytes": findings.full_vram,
        "vram_bytes_by_use": findings.vram_uses(placement.choices),
        "vram_budgets": findings.sweep.budgets,
        "estimated_tokens_per_second": findings.sweep.speeds,
    }


def _check_ours(path: Path) -> None:
    if path.is_dir():
        raise HotcoldError(f"{path} is a folder. Name a file for the page, such as report.html.")
    if path.exists():
        with path.open("rb") as file:
            if (start := file.read(1000)) and _MARK.encode() not in start:
                raise HotcoldError(f"{path} exists and is not a hotcold report. Name another file.")


def _placement(
    bundle: Bundle,
    vram: str | float | None,
    ram: str | float | None,
    hardware: str | None,
    context: int | None,
    slots: int | None,
) -> Placement:
    """What is not given is as it was solved, but that other hardware brings its own VRAM."""
    stored = bundle.placement
    if (vram, ram, hardware, context, slots) == (None,) * 5:
        return stored
    context, slots = stored.context if context is None else context, slots or stored.slots
    budget = Budget.parse(vram, ram, hardware, context, slots, stored.kv)
    if ram is None:
        budget = replace(budget, ram=stored.ram_budget)
    if hardware is None:
        vram_budgets = stored.vram_budgets if vram is None else budget.vram
        budget = replace(budget, hardware=stored.hardware, vram=vram_budgets)
    return place(bundle.layout, bundle.manifest.weights, budget, stored.objective)
