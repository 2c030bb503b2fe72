"""The commands that make a bundle."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import pipeline
from ..runtime.placement.budget import Budget
from . import options, show


def plan(
    model: options.Model,
    tokens: options.Tokens = None,
    activation: options.Activation = None,
    revision: options.Revision = None,
    vram_budget: options.VramBudgets = None,
    ram_budget: options.RamBudget = None,
    hardware: options.Hardware = None,
    weights: options.Formats = None,
    context: options.Context = None,
    slots: options.Slots = 1,
    kv: options.Kv = "f16",
    json: options.Json = False,
) -> None:
    """From the config alone: is the model supported, what will it take, and what will it gain?"""
    from ..pipeline.stages.planning import plans

    given: list[str | None] = [*vram_budget] if vram_budget else [None]
    budgets = [Budget.parse(vram, ram_budget, hardware, context, slots, kv) for vram in given]
    found = plans(model, budgets, weights or [], tokens, activation, revision)
    if json:
        return show.as_json({"plans": found} if len(found) > 1 else found[0])
    show.outlook(found)


def prepare(
    model: options.Model,
    output: options.Output,
    work: Annotated[
        Path | None, Option("-w", "--work", help="Where to keep the stages. Default: BUNDLE.work")
    ] = None,
    data: options.Data = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    tokens: options.Tokens = None,
    activation: options.Activation = None,
    revision: options.Revision = None,
    max_kl: options.MaxKl = None,
    dense: Annotated[
        bool, Option("--dense", help="Skip calibration, and compute every neuron.")
    ] = False,
    vram_budget: options.VramBudget = None,
    ram_budget: options.RamBudget = None,
    hardware: options.Hardware = None,
    weights: options.Weights = None,
    context: options.Context = None,
    slots: options.Slots = 1,
    kv: options.Kv = "f16",
    objective: options.Objective = "time",
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Make a bundle from a checkpoint: trace, train, solve and bundle."""
    result = pipeline.prepare(
        model,
        output,
        work=work,
        data=data or (),
        column=column or (),
        encoding=encoding,
        tokens=tokens,
        activation=activation,
        revision=revision,
        max_kl=max_kl,
        dense=dense,
        vram_budget=vram_budget,
        ram_budget=ram_budget,
        hardware=hardware,
        weights=weights,
        context=context,
        slots=slots,
        kv=kv,
        objective=objective,
        device=device,
    )
    if json:
        stages = {"trace": result.traced, "train": result.trained, "solve": result.placement}
        folders = {"bundle": str(result.bundle), "work": result.work and str(result.work)}
        return show.as_json(folders | stages | {"against_float": result.manifest.against_float})
    show.prepared(result)


def trace(
    model: options.Model,
    work: Annotated[Path, Option("-w", "--work", help="The folder to keep the stages in.")],
    data: options.Data = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    tokens: options.Tokens = None,
    activation: options.Activation = None,
    revision: options.Revision = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Record which neurons fire on calibration text."""
    result = pipeline.trace(
        model,
        work,
        data=data or (),
        column=column or (),
        encoding=encoding,
        tokens=tokens,
        activation=activation,
        revision=revision,
        device=device,
    )
    if os.environ.get("RANK", "0") == "0":  # under a launcher, only the first process reports
        (show.as_json if json else show.traced)(result)


def train(
    work: options.WorkFolder,
    max_kl: options.MaxKl = None,
    mixed: Annotated[
        bool | None,
        Option(help="Spend some of it on fewer bits. Default: from 1B, without a ReLU."),
    ] = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Fit each layer's predictor and thresholds to a quality budget."""
    result = pipeline.train(work, max_kl=max_kl, mixed=mixed, device=device)
    (show.as_json if json else show.trained)(result)


def solve(
    folder: Annotated[
        Path,
        Argument(
            metavar="WORK|BUNDLE", parser=options.folder, help="Where to store the placement."
        ),
    ],
    vram_budget: options.VramBudgets = None,
    ram_budget: options.RamBudget = None,
    hardware: options.Hardware = None,
    weights: options.Formats = None,
    context: options.Context = None,
    slots: options.Slots = 1,
    kv: options.Kv = "f16",
    objective: options.Objective = "time",
    json: options.Json = False,
) -> None:
    """Decide what goes in VRAM, for the least time per token."""
    budgets: list[str | None] = [*vram_budget] if vram_budget else [None]
    formats = weights or []
    if len(budgets) > 1 or len(formats) > 1:
        from ..pipeline.stages.solving import compare

        parsed = [Budget.parse(vram, ram_budget, hardware, context, slots, kv) for vram in budgets]
        plans = compare(folder, parsed, formats, objective)
        if json:
            return show.as_json({"plans": plans})
        show.comparison(plans)
        return print("Nothing was stored. Give one budget and one format to keep a placement.")
    plan = pipeline.solve(
        folder,
        vram_budget=budgets[0],
        ram_budget=ram_budget,
        hardware=hardware,
        weights=formats[0] if formats else None,
        context=context,
        slots=slots,
        kv=kv,
        objective=objective,
    )
    (show.as_json if json else show.placement)(plan)


def bundle(
    work: options.WorkFolder,
    output: options.Output,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Write the self-contained bundle, and measure its KL from the float model."""
    manifest = pipeline.bundle(work, output, device=device)
    if json:
        facts = {"bundle": str(output), "weights": manifest.weights}
        return show.as_json(facts | {"against_float": manifest.against_float})
    show.bundled(manifest, output)


def refresh(
    bundle: options.BundleFolder,
    model: Annotated[
        str | None,
        Argument(help="Its checkpoint or GGUF file. Default: the one it was made from."),
    ] = None,
    revision: options.Revision = None,
    json: options.Json = False,
) -> None:
    """Take a bundle's tokenizer, chat template and sampling settings from its checkpoint again."""
    from ..pipeline.stages.refreshing import refresh

    changed = refresh(bundle, model, revision=revision)
    if json:
        return show.as_json({"bundle": str(bundle), "changed": changed})
    print(f"Replaced in {bundle}: {', '.join(changed)}." if changed else f"{bundle} is up to date.")
