"""Draws speed against KL: python docs/plot_quality.py REPORT.json... docs/quality.png

Each REPORT.json is the output of `hotcold bench --json --reference MODEL --peer llama.cpp:Q4_0`.
Speeds are relative to that peer's in the same run.
"""

import json
import sys
from pathlib import Path
from statistics import mean

from matplotlib import pyplot

SPEED, ANCHOR = "decode_tokens_per_second", "llama.cpp:Q4_0"


def points_of(report: dict) -> dict[tuple[str, str], tuple[float, float]]:
    """(KL, speed) by program and setting."""
    anchor = next(result for result in report["results"] if result["engine"] == ANCHOR)
    points = {}
    for result in report["results"]:
        program, _, format = result["engine"].partition(":")
        if program != "hotcold-dense":  # which would all but hide the sparse point
            kl, speed = mean(one["kl"] for one in result["quality"]), result[SPEED] / anchor[SPEED]
            points[program, format or report["weights"]] = kl, speed
    return points


def plot(reports: list[dict], output: Path) -> None:
    points = {key: point for report in reports for key, point in points_of(report).items()}
    figure, axes = pyplot.subplots(figsize=(7, 3.8), layout="constrained")
    for program, colour in ("hotcold", "#d9480f"), ("llama.cpp", "#495057"):
        own = sorted((point, key[1]) for key, point in points.items() if key[0] == program)
        axes.plot(*zip(*(point for point, _ in own), strict=True), "o:", c=colour, label=program)
        for point, setting in own:
            axes.annotate(setting, point, (6, -10), textcoords="offset points", color=colour)
    axes.set_title(f"{reports[0]['model']}, {reports[0]['threads']} CPU threads")
    axes.set_xlabel("KL from the float model (lower is better)")
    axes.set_ylabel("Decoding speed, over llama.cpp's Q4_0")
    axes.margins(0.12)
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    *sources, target = map(Path, sys.argv[1:])
    plot([json.loads(source.read_text("utf-8")) for source in sources], target)
