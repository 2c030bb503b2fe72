"""The command that converts a model to ReLU."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .. import pipeline
from . import options, show


def finetune(
    model: options.Model,
    output: Annotated[Path, Option("-o", "--output", help="The folder for the new checkpoint.")],
    data: options.Data = None,
) -> None:
    """Convert a model to ReLU, or make a ReLU model sparser."""
    show.as_json(pipeline.finetune(model, output, data=data or ()))
