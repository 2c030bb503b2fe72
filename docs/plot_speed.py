"""Draws each engine's speed: python docs/plot_speed.py REPORT.json docs/speed.png

REPORT.json is the output of `hotcold bench --json`.
"""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

SPEED = "decode_tokens_per_second"


def plot(report: dict, output: Path) -> None:
    results = sorted(report["results"], key=lambda result: result[SPEED])
    names = [result["engine"] for result in results]
    speeds = [result[SPEED] for result in results]
    figure, axes = pyplot.subplots(figsize=(7, 2.6), layout="constrained")
    axes.barh(
        names, speeds, color=["#d9480f" if name == "hotcold" else "#adb5bd" for name in names]
    )
    for row, result in enumerate(results):
        least, most = result["decode_range"]
        axes.plot([least, most], [row, row], color="#343a40", marker="|")
        axes.annotate(f"  {result[SPEED]:.1f}", (most, row), va="center")
    axes.set_title(f"{report['model']}, {report['weights']}, {report['threads']} CPU threads")
    axes.set_xlabel(f"Tokens decoded per second (median and range of {report['rounds']} rounds)")
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    plot(json.loads(Path(sys.argv[1]).read_text("utf-8")), Path(sys.argv[2]))
