"""The command that converts a model to ReLU."""

import ctypes
import platform
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .. import pipeline
from . import options, show

if TYPE_CHECKING:
    from ..pipeline.finetuning.recipe import Converted


def finetune(
    model: options.Model,
    output: Annotated[Path, Option("-o", "--output", help="The folder for the new checkpoint.")],
    data: Annotated[
        list[str] | None,
        Option(help="A file, folder or hub dataset; repeat for several. Built-in text is added."),
    ] = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    revision: options.Revision = None,
    activation: Annotated[
        str | None,
        Option(help="relu, drelu, fatrelu or fatrelu:0.05. Default: relu, or a ReLU model's own."),
    ] = None,
    sparsity: Annotated[
        float | None,
        Option(help="The share of zeros to reach. Default: 0.8, or half a ReLU model's firing."),
    ] = None,
    minutes: Annotated[float | None, Option(help="The budget in time. Default: 40.")] = None,
    tokens: Annotated[int | None, Option(help="The budget in tokens, in place of time.")] = None,
    end_to_end: Annotated[
        float | None,
        Option(help="The budget's share for end-to-end training. Default: 0.3 if memory allows."),
    ] = None,
    learning_rate: Annotated[
        float | None, Option(help="End to end, as a share of a typical weight. Default: 0.0007.")
    ] = None,
    l1: Annotated[
        float | None,
        Option("--l1", help="What the penalty on activations rises to. Default: 0.05."),
    ] = None,
    batch: Annotated[int, Option(help="Windows that a process runs at once, end to end.")] = 1,
    accumulate: Annotated[int, Option(help="Batches in each step.")] = 1,
    gradient_checkpointing: Annotated[
        bool, Option("--gradient-checkpointing", help="Recompute activations, to save memory.")
    ] = False,
    save_minutes: Annotated[float, Option(help="Between checkpoints and reports, end to end.")] = 5,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Convert a model to ReLU, or make a ReLU model sparser."""
    _keep_freed_memory()
    record = pipeline.finetune(
        model,
        output,
        data=data or (),
        column=column or (),
        encoding=encoding,
        revision=revision,
        activation=activation,
        sparsity=sparsity,
        tokens=tokens,
        minutes=minutes,
        end_to_end=end_to_end,
        learning_rate=learning_rate,
        l1=l1,
        batch=batch,
        accumulate=accumulate,
        gradient_checkpointing=gradient_checkpointing,
        save_minutes=save_minutes,
        device=device,
    )
    if record:  # of several processes, only the main one has it
        show.as_json(record) if json else _show(record, output)


def _keep_freed_memory() -> None:
    """glibc would return each step's large tensors to the system, and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**28)


def _show(record: "Converted", folder: Path) -> None:
    rows = (
        (
            score.source,
            f"{score.tokens:,}",
            f"{score.sparsity:.1%}",
            f"{score.perplexity:.2f}",
            f"{score.original_perplexity:.2f}",
            f"{score.kl:.3f}",
            score.text_fingerprint or "not recorded",
        )
        for score in record.held_out
    )
    headings = ("Held-out text", "Tokens", "Zeros", "Perplexity", "Original's", "KL", "Fingerprint")
    show.table(headings, rows)
    print(
        f"Wrote {folder}: {record.model} with {record.recipe.activation.name}, in "
        f"{record.seconds / 60:.1f} minutes. Next: hotcold prepare {folder} -o BUNDLE"
    )
