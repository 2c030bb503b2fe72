"""The finetune stage: check what is asked, and fill the output folder safely."""

from collections.abc import Sequence
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.state import is_initialized

from ...data.sources import Source, Sources, checked_sources
from ...runtime.model.spec import ModelSpec
from ...runtime.placement.budget import show_size
from ...runtime.system.errors import HotcoldError
from ...runtime.system.files import read_json, user_path, write_json
from ...runtime.system.progress import notify
from ..float_model import choose_device
from ..sources.checkpoint import Checkpoint
from ..sources.download import read_config
from ..stages.processes import PATIENCE, leave_group_at_exit
from ..storage.checksums import is_damaged, seal
from ..storage.staging import check_ours, claim, drop_unfinished, fingerprint, staged
from . import budget
from .layouts import check_convertible
from .phases import Conversion
from .recipe import KIND, RECORD, Converted, Recipe, Training, choose_activation
from .text import draw

_MINUTES, _SPARSITY, _END_TO_END = 40.0, 0.8, 0.3
_LEARNING_RATE, _L1 = 7e-4, 0.05


def finetune(
    model: str | Path,
    output: str | Path,
    *,
    data: Sources = (),
    column: str | Sequence[str] = (),
    encoding: str | None = None,
    revision: str | None = None,
    activation: str | None = None,
    sparsity: float | None = None,
    tokens: int | None = None,
    minutes: float | None = None,
    end_to_end: float | None = None,
    learning_rate: float | None = None,
    l1: float | None = None,
    batch: int = 1,
    accumulate: int = 1,
    gradient_checkpointing: bool = False,
    save_minutes: float = 5,
    device: str = "auto",
) -> Converted | None:
    """Convert `model` into the folder `output`. Only the main process gets the record."""
    folder, sources = user_path(output), checked_sources(data, column, encoding)
    training = Training(
        learning_rate=_LEARNING_RATE if learning_rate is None else learning_rate,
        l1=_L1 if l1 is None else l1,
        batch=batch,
        accumulate=accumulate,
    )
    accelerator, chosen_device = _start_processes(device)
    check_convertible(read_config(str(model), revision))  # refuse before any weights arrive
    checkpoint = Checkpoint(str(model), revision=revision)
    _check_apart(folder, checkpoint.folder)
    spec = checkpoint.spec
    _check_memory(spec, chosen_device)
    recipe = Recipe(
        activation=choose_activation(activation, spec.ffns[0]),
        sparsity=_SPARSITY if sparsity is None and not spec.exact_zeros else sparsity,
        tokens=tokens,
        minutes=_MINUTES if tokens is None and minutes is None else minutes,
        end_to_end=_choose_share(end_to_end, spec, chosen_device),
    )
    conversion = Conversion(
        checkpoint=checkpoint,
        recipe=recipe,
        training=training,
        accelerator=accelerator,
        device=chosen_device,
        recompute=gradient_checkpointing,
        save_seconds=60 * save_minutes,
    )
    try:
        if accelerator.is_main_process:
            return _fill(folder, conversion, sources, checkpoint.name)
        conversion.assist()
        return None
    except torch.OutOfMemoryError:
        raise HotcoldError(
            "The GPU ran out of memory. Run this again with --gradient-checkpointing or a smaller "
            "--batch to go on, or with --end-to-end 0."
        ) from None


def _fill(folder: Path, conversion: Conversion, sources: list[Source], name: str) -> Converted:
    check_ours(folder, KIND, RECORD)
    opening = draw(sources, 0, quiet=True)  # it is read again, to be used
    wanted = fingerprint(conversion.checkpoint.identity, conversion.recipe, opening)
    with claim(folder, KIND, RECORD):
        if (folder / RECORD).is_file():
            conversion.call_others(None)
            return _finished(folder, wanted, conversion.training)
        with staged(folder, wanted, RECORD, sealed=True) as partial:
            record = conversion.lead(partial, sources, name, wanted)
            seal(*partial.glob("*.safetensors"))
            write_json(partial / RECORD, record)
    return record


def _start_processes(name: str) -> tuple[Accelerator, torch.device]:
    device = choose_device(name)
    accelerator = Accelerator(
        cpu=device.type == "cpu" and not is_initialized(),  # it cannot change within a process
        mixed_precision="no",  # the phases cast for themselves, to what the device has
        gradient_accumulation_steps=1,
        kwargs_handlers=[InitProcessGroupKwargs(timeout=PATIENCE)],
    )
    if accelerator.num_processes == 1:
        return accelerator, device
    leave_group_at_exit(accelerator.state)
    return accelerator, accelerator.device


def _check_memory(spec: ModelSpec, device: torch.device) -> None:
    needed, present = budget.fitting_bytes(spec), budget.memory_of(device)
    if needed > present:
        raise HotcoldError(
            f"Converting one layer takes about {show_size(needed)}, of {show_size(present)} here. "
            "Use a --device or a machine with more memory."
        )


def _choose_share(asked: float | None, spec: ModelSpec, device: torch.device) -> float:
    needed, present = budget.training_bytes(spec), budget.memory_of(device)
    cause = f"End-to-end training takes about {show_size(needed)}, of {show_size(present)} here"
    if asked and needed > present:
        raise HotcoldError(f"{cause}. Give --end-to-end 0 to convert a layer at a time only.")
    if asked is not None:
        return asked
    if budget.fits_whole(spec, device):
        return _END_TO_END
    notify(f"{cause}, so it is left out.")
    return 0.0


def _check_apart(output: Path, source: Path) -> None:
    ours, theirs = output.resolve(), source.resolve()
    if ours.is_relative_to(theirs) or theirs.is_relative_to(ours):
        raise HotcoldError(
            f"{output} would overlap the source model in {source}. Name another folder with -o."
        )


def _finished(folder: Path, fingerprint: str, training: Training) -> Converted:
    remedy = "Delete it, or name another folder."
    record = read_json(folder / RECORD, Converted, 1, remedy)
    if (record.fingerprint, record.training) != (fingerprint, training):
        raise HotcoldError(f"{folder} holds a conversion made in another way. {remedy}")
    for path in filter(is_damaged, sorted(folder.glob("*.safetensors"))):
        raise HotcoldError(f"{path} is damaged (its checksum differs). Convert into a new folder.")
    drop_unfinished(folder)
    notify("The conversion is up to date.")
    return record
