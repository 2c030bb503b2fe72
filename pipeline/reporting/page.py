"""Writing the page."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from ...runtime.bundle import store
from ...runtime.bundle.reader import Bundle
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import Budget, place, show_size
from ...runtime.placement.stored import Placement
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import user_path, write_bytes
from ..workdir import is_work
from .charts import draw_all
from .findings import Findings
from .layers import activity_table, layer_facts, selector_table
from .subject import Selectors, Subject, open_bundle, subject_of
from .verdict import judge
from .work_state import WorkState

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

    `bundle` may be a work folder, at any stage. Given any of `solve`'s options, the page shows the
    placement for those. The folder is not changed.
    """
    folder, options = user_path(bundle), (vram_budget, ram_budget, hardware, context, slots)
    opened = WorkState(folder) if is_work(folder) else open_bundle(folder)
    stem = entry.name if (entry := store.holding(folder)) else folder.resolve()
    path = user_path(output) if output else Path(f"{stem}.html")
    _check_ours(path)
    subject, findings = subject_of(opened) if isinstance(opened, Bundle) else opened.subject, None
    if subject.selectors:
        placement = _placement(subject.selectors, subject.placement, *options)
        findings = Findings(subject.selectors, placement)
        subject = replace(subject, placement=placement)
    elif any(option is not None for option in options):
        raise HotcoldError(
            f"{folder} has no selectors yet, so there is nothing to place. "
            f"Leave out those options, or run `hotcold train {folder}` first."
        )
    if isinstance(opened, Bundle):
        assert findings
        about = f"{opened.manifest.weights}, {show_size(opened.bytes)}."
        figures: dict[str, Any] = {
            "verdict": [findings.worth(), *findings.verdict(opened.manifest.against_float)],
            "estimated_speedup": findings.speedup,
        }
    else:
        about = f"in a work folder. {opened.status()}"
        verdict = judge(subject.spec, subject.activities, opened.trained)
        figures = {"stage": opened.stage} | msgspec.structs.asdict(verdict)
        figures["verdict"] += findings.verdict(None) if findings else []
    write_bytes(path, _render(subject, findings, about, figures["verdict"]).encode())
    figures["layers"] = msgspec.to_builtins(layer_facts(subject))
    return {"page": str(path)} | figures | (_placement_figures(findings) if findings else {})


def _render(subject: Subject, findings: Findings | None, about: str, verdict: list[str]) -> str:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.filters |= {"size": show_size, "share": "{:.1%}".format, "number": "{:,.0f}".format}
    layers, tables = layer_facts(subject), {}
    if subject.activities:
        tables["activity"] = activity_table(layers)
    if findings:
        tables["selectors"] = selector_table(layers, findings.layer_times())
    return pages.get_template("page.html").render(
        mark=_MARK,
        subject=subject,
        about=f"{_shape(subject.spec)}, {about}",
        verdict=verdict,
        findings=findings,
        tables=tables,
        charts=draw_all(subject, layers, findings),
    )


def _shape(spec: ModelSpec) -> str:
    kinds = Counter(f"{ffn.neurons:,} {ffn.activation} neurons" for ffn in spec.ffns)
    words = [f"{count} layer{'s' * (count > 1)} of {kind}" for kind, count in kinds.items()]
    without = len(spec.decoder) - len(spec.ffns)
    words += [f"{without} without an FFN"] * (without > 0)
    return ", ".join([f"{spec.parameters / 1e6:,.0f}M parameters", *words])


def _placement_figures(findings: Findings) -> dict[str, Any]:
    return {
        "hit_rates": findings.hit_rates,
        "full_vram_bytes": findings.full_vram,
        "vram_bytes_by_use": findings.vram_uses(findings.placement.choices),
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
    selectors: Selectors,
    stored: Placement | None,
    vram: str | float | None,
    ram: str | float | None,
    hardware: str | None,
    context: int | None,
    slots: int | None,
) -> Placement:
    """What is not given is as it was solved, but that other hardware brings its own VRAM."""
    if stored is None:
        budget = Budget.parse(vram, ram, hardware, context, slots or 1)
        return place(selectors.layout, selectors.weights, budget)
    if (vram, ram, hardware, context, slots) == (None,) * 5:
        return stored
    context, slots = stored.context if context is None else context, slots or stored.slots
    budget = Budget.parse(vram, ram, hardware, context, slots, stored.kv)
    if ram is None:
        budget = replace(budget, ram=stored.ram_budget)
    if hardware is None:
        vram_budgets = stored.vram_budgets if vram is None else budget.vram
        budget = replace(budget, hardware=stored.hardware, vram=vram_budgets)
    return place(selectors.layout, selectors.weights, budget, stored.objective)
