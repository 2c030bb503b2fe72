"""The page's charts, as SVG. No text from a model goes into them."""

import io
from collections.abc import Callable, Sequence
from functools import partial

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ...runtime.placement.budget import show_size
from ...solver.hardware import GIB, MIB
from .activity import HOT_SHARE, skew
from .findings import DENSE, OURS, Findings
from .layers import LayerFacts
from .subject import Subject

_HOT, _WARM, _COLD, _GREY = "#d9480f", "#ffc078", "#4c8fc7", "#495057"
_OTHERS = (_COLD, "#2f9e44", "#9c36b5")
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hotcold",
    "font.size": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_POINTS = 300


def draw_all(
    subject: Subject, layers: list[LayerFacts], findings: Findings | None
) -> dict[str, str]:
    """Those that there are figures for."""
    charts: dict[str, Callable[[Axes], None]] = {}
    if activities := subject.activities:
        charts["zeros"] = partial(_zeros, layers=layers)
        charts["skew"] = partial(_skew, heats=[each.heat for each in activities])
        if any(each.ffn.exact_zeros or each.ffn.experts for each in activities):
            frequencies = np.concatenate([each.frequency for each in activities])
            charts["firing"] = partial(_activity, frequencies=np.sort(frequencies)[::-1])
    elif findings:
        charts["skew"] = partial(_skew, heats=[findings.frequencies])
        charts["firing"] = partial(_activity, frequencies=findings.frequencies)
    if findings:
        charts["sparsity"] = partial(_sparsity, layers=layers)
        for name, of_findings in ("speed", _speed), ("vram", _vram), ("placement", _placement):
            charts[name] = partial(of_findings, findings=findings)
    drawn = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        for name, draw in charts.items():
            figure, svg = Figure((5.6, 3.5), layout="constrained"), io.StringIO()
            draw(figure.subplots())
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
            drawn[name] = svg.getvalue()[svg.getvalue().index("<svg") :]
    return drawn


def _unit(size: int) -> tuple[int, str]:
    return (GIB, "GiB") if size >= GIB else (MIB, "MiB")


def _legend_below(axes: Axes, columns: int) -> None:
    axes.figure.legend(loc="outside lower center", ncols=columns)


def _speed(axes: Axes, findings: Findings) -> None:
    (unit, unit_name), others = _unit(findings.full_vram), iter(_OTHERS)
    budgets = np.array(findings.sweep.budgets) / unit
    for name, speeds in findings.sweep.speeds.items():
        if name == OURS:
            axes.plot(budgets, speeds, "o-", color=_HOT, linewidth=3.5, label=name)
        else:
            style, colour = ("--", _GREY) if name == DENSE else ("-", next(others))
            axes.plot(budgets, speeds, style, color=colour, linewidth=1.2, label=name)
    axes.set(xlabel=f"VRAM budget, {unit_name}", ylabel="Estimated tokens/s")
    axes.set_ylim(bottom=0)
    axes.legend(fontsize="small", loc="upper left")


def _vram(axes: Axes, findings: Findings) -> None:
    unit, unit_name = _unit(findings.full_vram)
    for offset, label, choices, colour in (
        (-0.2, "This placement", findings.placement.choices, _HOT),
        (0.2, "All on the GPU", findings.all_on_gpu, _WARM),
    ):
        uses = findings.vram_uses(choices)
        rows, sizes = np.arange(len(uses)), np.array(list(uses.values()))
        total = f"{label}: {show_size(sizes.sum())}"
        bars = axes.barh(rows + offset, sizes / unit, 0.4, color=colour, label=total)
        axes.bar_label(bars, [show_size(s) if s else "" for s in sizes], padding=3, size="small")
    axes.set_yticks(rows, [name.replace(" and ", "\nand ") for name in uses])
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xlabel(unit_name)
    _legend_below(axes, 2)


def _activity(axes: Axes, frequencies: np.ndarray) -> None:
    """They come hottest first."""
    used = max(1, int(np.count_nonzero(frequencies)))
    ranks = np.unique(np.geomspace(1, used, _POINTS).round().astype(int))
    axes.loglog(ranks, frequencies[ranks - 1].clip(1e-6), color=_HOT)
    axes.set(xlabel="Neuron, by rank over all layers", ylabel="Share of tokens that use it")
    axes.set_ylim(min(0.05, axes.get_ylim()[0]), 1.2)


def _skew(axes: Axes, heats: Sequence[np.ndarray]) -> None:
    for heat in heats:
        totals = np.append(0, np.sort(heat)[::-1].cumsum(dtype=float))
        places = np.linspace(0, len(heat), _POINTS).astype(int)
        colour = _WARM if heats[1:] else _HOT
        axes.plot(places / len(heat), totals[places] / (totals[-1] or 1), color=colour)
    axes.plot([0, 1], [0, 1], ":", color=_GREY)
    hot = float(np.average([skew(heat) for heat in heats], weights=[len(heat) for heat in heats]))
    point, text = (hot, HOT_SHARE), f"{hot:.0%} do {HOT_SHARE:.0%}"
    axes.plot(*point, "o", color=_HOT)
    axes.annotate(text, point, (0, 12), textcoords="offset points", ha="center")
    axes.set(xlabel="Neurons, hottest first", ylabel="Share of the work")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _by_layer(axes: Axes, label: str) -> None:
    axes.set(xlabel="Layer", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _shares(layers: list[LayerFacts], name: str) -> tuple[list[int], list[float]]:
    return [each.layer for each in layers], [getattr(each, name) for each in layers]


def _zeros(axes: Axes, layers: list[LayerFacts]) -> None:
    axes.bar(*_shares(layers, "effective_sparsity"), color=_WARM, label="Effective sparsity")
    axes.bar(*_shares(layers, "routed_sparsity"), color=_HOT, label="Exact zeros")
    axes.plot(*_shares(layers, "skew"), "o-", color=_GREY, markersize=4, label="Skew")
    axes.set_ylim(0, 1)
    _by_layer(axes, "Neurons")
    _legend_below(axes, 3)


def _sparsity(axes: Axes, layers: list[LayerFacts]) -> None:
    axes.bar(*_shares(layers, "selected"), color=_WARM, label="Selected")
    axes.bar(*_shares(layers, "kept"), color=_HOT, label="Kept")
    axes.set_ylim(0, 1)
    _by_layer(axes, "Neurons, for a token")
    _legend_below(axes, 2)


def _placement(axes: Axes, findings: Findings) -> None:
    spec = findings.layout.spec
    choices = findings.placement.choices[spec.has_encoder : -1]
    numbers, edges = np.arange(len(choices)), np.zeros((5, len(choices)))
    for number, (layer, choice) in enumerate(zip(spec.decoder, choices, strict=True)):
        if layer.ffn:
            total = layer.ffn.neurons
            ends = 0, choice.gpu_neurons, choice.gpu_gate_rows, total - choice.disk_neurons, total
            edges[:, number] = np.array(ends) / total
    tiers = {"GPU": _HOT, "Gate rows on GPU": _WARM, "RAM": _COLD, "Disk": _GREY}
    for (name, colour), low, high in zip(tiers.items(), edges, edges[1:], strict=False):
        if (high > low).any():
            axes.bar(numbers, high - low, 0.92, low, color=colour, label=name)
    colours = [_HOT if choice.dense_on_gpu else _COLD for choice in choices]
    heights = [0.08 if layer.attention else 0 for layer in spec.decoder]
    axes.bar(numbers, heights, 0.92, -0.12, color=colours)
    _by_layer(axes, "Neurons, hottest first")
    axes.set_yticks([-0.08, 0, 0.5, 1], ["Attention", "", "50%", "100%"])
    axes.set_ylim(-0.14, 1)
    _legend_below(axes, 4)
