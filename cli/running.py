"""The command that scores a bundle."""

from typing import Annotated

import msgspec
from typer import Option

from .. import pipeline
from ..runtime.system.errors import HotcoldError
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
