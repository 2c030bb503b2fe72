"""Each bundle's KL against the bytes that it reads, and against its speed."""

import os
import warnings
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import atomic
from ...runtime.system.progress import notify

_MARK = "Drawn by hotcold compare"
_MARK_KEYS = {".png": "Software", ".svg": "Creator"}  # both are near the start of the file
_LONGEST_LABEL = 60
_STYLE = {
    "text.parse_math": False,  # names are text, whatever signs they have
    "text.usetex": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

Result = dict[str, Any]


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _MARK_KEYS or path.is_dir():
        raise HotcoldError(f"{path} cannot be the plot. Give -o a file that ends in .png or .svg.")
    if path.exists():
        with path.open("rb") as file:
            if (start := file.read(2000)) and _MARK.encode() not in start:
                raise HotcoldError(
                    f"{path} exists and is not a plot of ours. Give -o another file."
                )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise HotcoldError(f"The plot cannot be written in {folder}. Give -o another file.")


def write_plot(path: Path, results: list[Result]) -> bool:
    """False if it could not be, since the figures took long and still stand."""
    suffix = path.suffix.lower()
    try:
        check_plot(path)  # again, as that was minutes ago
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(), atomic(path) as partial:  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")
            metadata = {_MARK_KEYS[suffix]: _MARK}
            draw(results).savefig(partial, format=suffix[1:], dpi=120, metadata=metadata)
    except (HotcoldError, OSError) as error:
        notify(f"The plot was not written. {error}")
        return False
    return True


def draw(results: list[Result]) -> Figure:
    timed = results[0]["decode_range"] is not None
    figure = Figure((10 if timed else 6.5, 4 + 0.22 * len(results)), layout="constrained")
    by_bytes, *by_speed = figure.subplots(1, 1 + timed, sharey=True, squeeze=False)[0]
    several = len({result["baseline"] for result in results}) > 1
    for number, (result, marker) in enumerate(zip(results, cycle("osD^vPX"), strict=False), 1):
        label = f"{number}. {_shortened(result['name'])}"
        if several:
            label += f", from {_reference(result)}"
        style = {"color": f"C{number - 1}", "marker": marker, "linestyle": "none", "capsize": 3}
        _point(
            by_bytes, number, result, result["bytes_per_token"] / 1e6, None, label=label, **style
        )
        for axes in by_speed:
            speed, extremes = result["decode_tokens_per_second"], result["decode_range"]
            _point(axes, number, result, speed, extremes, **style)
    by_bytes.set(xlabel="MB read for a token", ylabel="KL, with its 95% interval")
    for axes in by_speed:
        axes.set_xlabel("Decoded tokens/s: median, least and most")
    for axes in figure.axes:
        axes.update_datalim([(0, 0)])
        axes.margins(0.08)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
    by_bytes.set_ylim(bottom=0)
    first = results[0]
    figure.suptitle(
        "Each KL is from its own model, so they do not rank the models"
        if several
        else f"KL from {_reference(first)}\n"
        f"{first['tokens']:,} positions, text fingerprint {first['text_fingerprint']}",
        size="medium",
    )
    figure.legend(loc="outside lower left")
    return figure


def _point(
    axes: Axes, number: int, result: Result, x: float, extremes: list[float] | None, **style: Any
) -> None:
    kl, interval = result["kl"], result["kl_interval"]
    xerr, yerr = (
        [[max(0, middle - ends[0])], [max(0, ends[1] - middle)]] if ends else None
        for middle, ends in ((x, extremes), (kl, interval))
    )
    axes.errorbar(x, kl, yerr, xerr, **style)
    axes.annotate(str(number), (x, kl), (6, 5), textcoords="offset points", color=style["color"])


def _reference(result: Result) -> str:
    name = _shortened(result["reference"])
    return f"{name} in float" if result["kl_from"] == "float" else f"{name} run dense"


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else f"…{name[-_LONGEST_LABEL:]}"
