"""The command that compares bundles, and its table."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.cells import cell_len
from typer import Argument, Option

from .. import runtime
from ..runtime.placement.budget import show_size
from . import options, show

if TYPE_CHECKING:
    from ..pipeline.comparing.entrants import Settings

Result = dict[str, Any]
_NARROWEST_SETTINGS, _GAP = 24, 3  # in characters; the gap is between two columns


def compare(
    bundles: Annotated[
        list[Path],
        Argument(
            metavar="BUNDLE...",
            parser=options.folder,
            help="Bundles' folders, or stored names. The others are set against the first.",
        ),
    ],
    data: Annotated[
        list[str] | None,
        Option(
            help="A file, folder or hub dataset; repeat to mix. "
            "Default: built-in text that is never calibrated on."
        ),
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    tokens: Annotated[int, Option(min=1, help="How many positions to score.")] = 2048,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="The float model for all. Default: each bundle's own."),
    ] = None,
    no_float: Annotated[
        bool,
        Option("--no-float", help="Score from the finest bundle run dense, and fetch no model."),
    ] = False,
    rounds: Annotated[int, Option(min=0, help="Timed turns for each bundle; 0 for none.")] = 5,
    output: Annotated[
        Path, Option("-o", "--output", help="The plot to write: a .png or .svg file.")
    ] = Path("comparison.png"),
    device: options.RunDevice = "auto",
    vram_budget: options.RunBudget = None,
    ram_budget: options.RunRam = None,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Score and time bundles on the same text, in one table and plot."""
    from ..pipeline.comparing import run

    report = run.compare(
        bundles,
        output,
        data=data or (),
        column=column or (),
        encoding=encoding,
        tokens=tokens,
        reference=reference,
        use_float=not no_float,
        rounds=rounds,
        threads=threads,
        devices=runtime.Devices(device=device, vram_budget=vram_budget, ram_budget=ram_budget),
    )
    (show.as_json if json else show_report)(report)


def show_report(report: dict[str, Any]) -> None:
    results = report["results"]
    settings = [_in_words(result["settings"]) for result in results]
    shared = [words for words in settings[0] if all(words in own for own in settings)]
    if shared:
        print(f"{'All have' if results[1:] else 'Settings'}: {', '.join(shared)}.\n")
    largest = max(result["kl"] for result in results)
    digits = 4 + (largest < 0.01) + (largest < 0.001)
    columns = {
        "#": [str(number) for number, _ in enumerate(results, 1)],
        "Bundle": [result["name"] for result in results],
        "Settings": [", ".join(words for words in own if words not in shared) for own in settings],
        "Size": [show_size(result["bytes"]) for result in results],
        "MB a token": [_megabytes(result["bytes_per_token"]) for result in results],
        "KL": [_estimate(one["kl"], one["kl_interval"], f".{digits}f") for one in results],
        "KL minus first": [
            _estimate(one["kl_difference"], one["kl_difference_interval"], f"+.{digits}f")
            for one in results
        ],
        "Top-1": [f"{result['top1_agreement']:.1%}" for result in results],
        "Decode tok/s": [_speed(result) for result in results],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    width = show.table_width(in_a_pipe=160)
    if "Settings" in columns:
        _fit_settings(columns, width)
    show.table(list(columns), zip(*columns.values(), strict=True), width)
    print("", *_notes(report), sep="\n")


def _fit_settings(columns: dict[str, list[str]], width: int) -> None:
    """They wrap in the room that the figures leave, or else are printed above the table."""
    others = ([heading, *cells] for heading, cells in columns.items() if heading != "Settings")
    room = width - sum(max(map(cell_len, cells)) + _GAP for cells in others)
    if room >= min(_NARROWEST_SETTINGS, max(map(len, ["Settings", *columns["Settings"]]))):
        columns["Settings"] = [textwrap.fill(own, room) for own in columns["Settings"]]
        return
    for number, name, own in zip(
        columns["#"], columns["Bundle"], columns.pop("Settings"), strict=True
    ):
        print(f"#{number} {name}{own and ': '}{own}")
    print()


def _in_words(settings: Settings) -> list[str]:
    from ..pipeline.comparing.entrants import printable

    words = [settings.model, settings.commit and f"commit {settings.commit[:7]}"]
    words += [settings.activation, settings.weights]
    words.append(f"{settings.narrowed} matrices narrowed" if settings.narrowed else None)
    if calibration := settings.calibration:
        text = "unrecorded text"
        if calibration.sources is not None:
            text = " + ".join(calibration.sources) or "built-in text"
        words += [f"traced on {text}", f"{calibration.tokens:,} tokens"]
        words.append(f"KL budget {calibration.max_kl:g}")
    else:
        words.append("calibration not recorded" if settings.calibrated else "not calibrated")
    if settings.calibrated:
        kinds = " + ".join(f"{count} {kind}" for kind, count in settings.selectors.items())
        words.append(f"{kinds} FFNs")
    words.append(f"head shortlist {settings.shortlist:,}" if settings.shortlist else None)
    words.append(f"{settings.coarse} coarse projections" if settings.coarse else None)
    words.append(f"{settings.kv} KV cache" if settings.kv != "f16" else None)
    words.append("format version 1" if settings.version == 1 else None)
    return [printable(each) for each in words if each]


def _megabytes(size: float) -> str:
    return f"{size / 1e6:,.{1 if size >= 1e7 else 3}f}"


def _estimate(value: float | None, interval: tuple[float, float] | None, format: str) -> str:
    if value is None:
        return ""
    margin = f" ±{interval[1] - value:{format.removeprefix('+')}}" if interval else ""
    return f"{value:{format}}{margin}"


def _speed(result: Result) -> str:
    if not result["decode_range"]:
        return ""
    middle, (least, most) = result["decode_tokens_per_second"], result["decode_range"]
    digits = (middle < 10) + (middle < 100)
    return f"{middle:.{digits}f} ({least:.{digits}f}-{most:.{digits}f})"


def _notes(report: dict[str, Any]) -> list[str]:
    results = report["results"]
    text = " and ".join(report["data"]) or "built-in text that is never calibrated on"
    notes, groups = [], _rows_by(results, "baseline")
    for first, rows in groups.items():
        result, opening = results[first], f"For {rows}, " * (len(groups) > 1)
        source = f"the float model {result['reference']}"
        if result["kl_from"] == "dense":
            source = f"{result['reference']} run dense, not from the float model"
        notes.append(
            f"{opening}KL is from {source}, on {result['tokens']:,} positions of {text} "
            f"({show.text_label(result['text_fingerprint'])})."
        )
    if any(result["kl_from"] == "dense" for result in results):
        notes.append(
            "A dense run hides that bundle's own rounding, and so favours it. "
            "For the whole loss, give --reference MODEL."
        )
    if len(groups) > 1:
        notes.append(
            "These are different models. Each KL says what a bundle loses of its own model, not "
            "which model is better, and each difference is from the first of that model."
        )
    if any(result["kl_interval"] for result in results):
        paired = " A difference is paired, window by window." * (len(results) > len(groups))
        notes.append(f"± is a 95% interval.{paired}")
    if not all(result["kl_interval"] for result in results):
        notes.append("An interval needs four windows of text or more.")
    seen = _rows_by(results, "calibrated_on_text")
    if True in seen:
        notes.append(f"This text was used to calibrate {seen[True]}, which flatters the KL.")
    if None in seen:
        notes.append(f"It is not recorded whether this text was used to calibrate {seen[None]}.")
    if report["rounds"]:
        notes.append(
            f"Speeds are medians (least-most) on {report['processor']}. "
            f"Rounds: {report['rounds']}. Threads: {report['threads']}."
        )
        places = _rows_by(results, "notice")
        notes += [f"{rows}: " * (len(places) > 1) + notice for notice, rows in places.items()]
    return notes + [f"Wrote {report['plot']}"] * bool(report["plot"])


def _rows_by(results: list[Result], key: str) -> dict[Any, str]:
    """Each value of `key`, and the rows that have it."""
    return {
        value: ", ".join(f"#{number}" for number, one in enumerate(results, 1) if one[key] == value)
        for value in (result[key] for result in results)
    }
