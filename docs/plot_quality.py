"""Draws speed and bytes against KL: python docs/plot_quality.py REPORT.json... docs/quality.png

Each REPORT.json is the output of `hotcold bench --json --reference MODEL`. Each model gets a row.
The KL is that on the first scored text.
"""

import json
import sys
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from statistics import geometric_mean

from matplotlib import pyplot, ticker

SPEED = "decode_tokens_per_second"
OURS = {"hotcold": ("#d9480f", "*", 15), "hotcold-dense": ("#f59f00", "D", 5)}
THEIRS = [("#495057", "o", 5), ("#1c7ed6", "s", 5), ("#2b8a3e", "^", 5), ("#862e9c", "v", 5)]


@dataclass(frozen=True, order=True)
class Point:
    kl: float
    speed: float
    megabytes: float
    engine: str
    weights: str


def points_of(reports: list[dict]) -> list[Point]:
    """Of one model. A machine drifts, so later runs are scaled by the peers that the first has."""
    first, points = peer_speeds(reports[0]), {}
    for report in reports:
        own = peer_speeds(report)
        scale = geometric_mean([first[name] / own[name] for name in own if name in first] or [1])
        for result in (result for result in report["results"] if result["quality"]):
            engine, _, format = result["engine"].partition(":")
            key = engine, format or report["weights"]
            kl = max(1e-6, result["quality"][0]["kl"])
            point = Point(kl, scale * result[SPEED], result["bytes_per_token"] / 1e6, *key)
            points.setdefault((*key, kl), point)
    return sorted(points.values())


def peer_speeds(report: dict) -> dict[str, float]:
    return {one["engine"]: one[SPEED] for one in report["results"] if one.get("format")}


def draw(axes: pyplot.Axes, points: list[Point], measure: str, styles: dict) -> None:
    labelled = set()
    for engine, (colour, marker, size) in styles.items():
        own = [point for point in points if point.engine == engine]
        places = [(point.kl, getattr(point, measure)) for point in own]
        if places:
            line, layer = ("", 3) if engine in OURS else (":", 2)
            style = {"marker": marker, "ms": size, "ls": line, "c": colour, "zorder": layer}
            axes.plot(*zip(*places, strict=True), label=engine, **style)
        for point, place in zip(own, places, strict=True):
            # Engines that run the same file read the same bytes. The dense point is close to ours.
            if place not in labelled and engine != "hotcold-dense":
                text = {"textcoords": "offset points", "color": colour, "fontsize": 8}
                axes.annotate(point.weights, place, (6, 5), **text)
            labelled.add(place)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.set_xlabel("KL from the float model (lower is better)")
    axes.set_xlim(points[0].kl / 1.5, points[-1].kl * 1.5)
    axes.set_ylim(0, 1.15 * max(getattr(point, measure) for point in points))
    axes.spines[["top", "right"]].set_visible(False)


def plot(reports: list[dict], output: Path) -> None:
    runs: dict[str, list[dict]] = {}
    for report in reports:
        runs.setdefault(f"{report['model']}, {report['threads']} threads", []).append(report)
    rows = {title: points_of(own) for title, own in runs.items()}
    if unscored := [title for title, points in rows.items() if not points]:
        sys.exit(f"Nothing was scored for {unscored[0]}. Run bench with --reference.")
    peers = {point.engine for points in rows.values() for point in points} - OURS.keys()
    styles = OURS | dict(zip(sorted(peers), cycle(THEIRS), strict=False))
    figure = pyplot.figure(figsize=(10, 3.8 * len(rows)), layout="constrained")
    panels = figure.subfigures(len(rows), squeeze=False).flat
    for panel, (title, points) in zip(panels, rows.items(), strict=True):
        speed, read = panel.subplots(1, 2)
        draw(speed, points, "speed", styles)
        draw(read, points, "megabytes", styles)
        speed.set_ylabel("Tokens decoded a second (higher is better)")
        read.set_ylabel("MB read a token (lower is better)")
        read.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
        panel.suptitle(title)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    *sources, target = map(Path, sys.argv[1:])
    plot([json.loads(source.read_text("utf-8")) for source in sources], target)
