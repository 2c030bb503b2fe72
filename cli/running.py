"""The commands that use a bundle."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Option

from .. import pipeline
from ..runtime.bundle.reader import Bundle
from ..runtime.placement.explaining import describe
from ..runtime.system.errors import HotcoldError
from ..runtime.system.progress import notify
from . import options, show


def evaluate(
    bundle: options.BundleFolder,
    data: Annotated[
        list[str] | None, Option(help="A file, folder or hub dataset; repeat to mix.")
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    tokens: Annotated[int, Option(help="How many positions to score.")] = 4096,
    reference: options.Reference = None,
    questions: Annotated[
        int | None,
        Option(min=2, help="Also compare the answers to so many sums and look-ups, such as 200."),
    ] = None,
    device: options.RunDevice = "auto",
    vram_budget: options.RunBudget = None,
    ram_budget: options.RunRam = None,
    hardware: options.RunHardware = None,
    reset_gpu_index: options.ResetIndex = False,
    disable_gpu_index: options.DisableIndex = False,
    kv: options.RunKv = None,
    adapt: options.Adapt = "on",
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Measure the sparse path's quality against the same bundle dense, and any reference."""
    devices = options.devices(
        device, vram_budget, ram_budget, hardware, reset_gpu_index, disable_gpu_index, kv, adapt
    )
    if not data and not questions:
        raise HotcoldError("There is nothing to score. Give --data some text, or --questions 200.")
    if not data and reference:
        raise HotcoldError("--reference is scored on text. Give --data too.")
    report = {}
    if data:
        result = pipeline.evaluate(
            bundle,
            data,
            column=column or (),
            encoding=encoding,
            tokens=tokens,
            reference=reference,
            threads=threads,
            devices=devices,
        )
        report = msgspec.to_builtins(result)
        if not json:
            show.evaluation(result)
    if questions:
        answers = pipeline.evaluate_answers(bundle, questions, threads=threads, devices=devices)
        report["questions"] = answers
        if not json:
            print(end="\n" if data else "")
            show.answers(answers)
    if json:
        show.as_json(report)


def inspect(
    bundle: options.BundleFolder,
    verify: Annotated[bool, Option("--verify", help="Check every file's hash.")] = False,
    json: options.Json = False,
) -> None:
    """Describe a bundle: its model, selectors, quality and placement."""
    opened = Bundle(bundle)
    manifest, layout = opened.manifest, opened.layout
    plan = describe(layout, opened.placement)
    if verify:
        opened.verify()
        notify("Every file matches its hash.")
    shares = {
        "selected": layout.selected,
        "kept": layout.kept,
        "summed": layout.summed or layout.kept,
    }
    layers = [
        {"selector": selector} | {name: float(own[index].mean()) for name, own in shares.items()}
        for index, selector in enumerate(layout.selectors)
    ]
    if json:
        facts = {"model": manifest.model, "version": manifest.version, "bytes": opened.bytes}
        stated = {"commit": manifest.commit, "sampling": manifest.sampling}
        model = {"architecture": manifest.architecture, "spec": opened.spec}
        details = {
            "layers": layers,
            "shortcuts": manifest.shortcuts,
            "against_float": manifest.against_float,
        }
        return show.as_json(facts | stated | model | details | plan)
    show.bundled(manifest, bundle)
    show.layers(opened.spec, layers, manifest.shortcuts)
    print()
    show.placement(plan)


def report(
    bundle: options.BundleFolder,
    output: Annotated[
        Path | None, Option("-o", "--output", help="The page to write. Default: BUNDLE.html")
    ] = None,
    vram_budget: Annotated[
        str | None,
        Option(help="Show the placement for this. Default: 90% of --hardware, or as solved."),
    ] = None,
    ram_budget: Annotated[str | None, Option(help="Default: as solved.")] = None,
    hardware: Annotated[
        str | None, Option(help="A profile or file to estimate by. Default: as solved.")
    ] = None,
    context: Annotated[int | None, Option("-c", "--context", help="Default: as solved.")] = None,
    slots: Annotated[int | None, Option(min=1, help="Default: as solved.")] = None,
    json: options.Json = False,
) -> None:
    """Write one HTML page: is this model worth it, and how much VRAM does it need?"""
    result = pipeline.report(
        bundle,
        output,
        vram_budget=vram_budget,
        ram_budget=ram_budget,
        hardware=hardware,
        context=context,
        slots=slots,
    )
    if json:
        return show.as_json(result)
    print(*result["verdict"], f"Wrote {result['page']}", sep="\n")
