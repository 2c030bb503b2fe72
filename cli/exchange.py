"""The commands that write and read PowerInfer's files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import pipeline
from . import options, show


def export(
    work: Annotated[
        Path,
        Argument(
            metavar="WORK|BUNDLE",
            parser=options.folder,
            help="A traced work folder, or the bundle beside it.",
        ),
    ],
    output: Annotated[Path, Option("-o", "--output", help="The folder to write the files to.")],
    format: Annotated[str, Option(help="Only powerinfer.")] = "powerinfer",
    weights: Annotated[
        str | None, Option(help="f16 or q4_0. Default: f16 under 1B parameters, else q4_0.")
    ] = None,
    recall: Annotated[
        float, Option(help="The share of firing neurons that each predictor must find.")
    ] = 0.97,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Write a model for PowerInfer: its GGUF file, predictors and activation counts."""
    result = pipeline.export(
        work, output, format=format, weights=weights, recall=recall, device=device
    )
    if json:
        return show.as_json(result)
    print(f"Wrote {output / result.file} ({result.weights}), with its activation folder.")
    print(
        f"On held-out text its predictors select {result.selected:.1%} of the neurons and find "
        f"{result.recall:.1%} of those that fire. That costs a KL of {result.kl:.4f}, in float "
        f"({show.text_label(result.text_fingerprint)})."
    )


def import_model(
    model: Annotated[
        str, Argument(help="A .powerinfer.gguf or its folder; with --predictors, a checkpoint.")
    ],
    output: options.Output,
    predictors: Annotated[Path | None, Option(help="The folder of model_N.pt files.")] = None,
    counts: Annotated[
        Path | None,
        Option(help="The folder of activation_N.pt files. Default: `activation` beside the rest."),
    ] = None,
    activation: options.Activation = None,
    revision: options.Revision = None,
    threshold: Annotated[
        float | None, Option(help="On the predictors' scores. Default: the files' own, or 0.")
    ] = None,
    vram_budget: options.VramBudget = None,
    ram_budget: options.RamBudget = None,
    hardware: options.Hardware = None,
    weights: Annotated[
        str | None, Option(help="f16, q8_0 or q4_0. Default: as in the file, or as `prepare`.")
    ] = None,
    context: options.Context = None,
    slots: options.Slots = 1,
    json: options.Json = False,
) -> None:
    """Make a bundle from PowerInfer's published files, with no tracing."""
    result = pipeline.import_model(
        model,
        output,
        predictors=predictors,
        counts=counts,
        activation=activation,
        revision=revision,
        threshold=threshold,
        vram_budget=vram_budget,
        ram_budget=ram_budget,
        hardware=hardware,
        weights=weights,
        context=context,
        slots=slots,
    )
    if json:
        return show.as_json({"bundle": str(output), "solve": result.placement})
    show.placement(result.placement)
    print()
    show.bundled(result.manifest, output)
    print(f"Its quality is not measured yet: hotcold eval {output} --data TEXT")
