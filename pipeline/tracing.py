"""The trace stage: record what each FFN is given, and which of its neurons fire."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from ..data import traces
from ..data.sources import Sources, checked_sources
from ..data.traces import Sample
from ..predictors.ffn import ROWS_AT_ONCE, FeedForward
from ..runtime.errors import HotcoldError
from ..runtime.files import write_json
from ..runtime.manifest import CHAT_TEMPLATE
from ..runtime.progress import notify, progress
from ..runtime.tensor_files import write_tensors
from .calibration import FEWEST_TOKENS, draw_documents, make_splits
from .checkpoint import Checkpoint
from .encoding import dense_model
from .forward import FloatModel, choose_device, positions_of
from .samples import WINDOW, Author, take
from .staging import check_ours, claim, drop_unfinished, fingerprint, staged
from .work import KIND, STAGE, WORK, Origin, Traced, Work, read_arrays, read_stage

CPU_TOKENS, GPU_TOKENS = 16_000, 64_000
SHARD_TOKENS = 4096  # go through all the layers together; the unit of memory and of resuming


def trace(
    model: str | Path,
    work: str | Path,
    *,
    data: Sources = (),
    tokens: int | None = None,
    activation: str | None = None,
    device: str = "auto",
) -> Traced:
    """Trace `model` (a hub name or a folder) on `data` into the folder `work`.

    `activation` replaces the one in its config.
    """
    sources = checked_sources(data)
    if tokens is not None and tokens < FEWEST_TOKENS:
        raise HotcoldError(
            f"{tokens} tokens are too few to trace. Ask for {FEWEST_TOKENS} or more."
        )
    folder, chosen_device = Path(work).expanduser(), choose_device(device)
    check_ours(folder, KIND, WORK)
    tokens = tokens or (CPU_TOKENS if chosen_device.type == "cpu" or not sources else GPU_TOKENS)
    drawn = draw_documents(sources, tokens)
    checkpoint = Checkpoint(str(model), activation)
    found = checkpoint.architecture
    if "relu" in Path(model).name.lower() and not (found.exact_zeros or activation):
        notify(f"Its config makes this a {found.activation} model. If not, give --activation relu.")

    with claim(folder, KIND, WORK), torch.no_grad():
        opened = _open_work(folder, str(model), checkpoint)
        wanted = fingerprint(checkpoint.identity, opened.origin.text, drawn, tokens)
        if (done := read_stage(opened.trace_folder, Traced)) and done.fingerprint == wanted:
            drop_unfinished(opened.trace_folder)
            notify("The trace is up to date.")
            return done
        with staged(opened.trace_folder, wanted, STAGE) as partial:

            def author() -> Author:
                context = min(WINDOW, checkpoint.architecture.max_context)
                dense = dense_model(checkpoint, "q8_0", partial / ".dense", context)
                return Author(dense, opened.tokenizer, context)

            if not (partial / traces.SAMPLES).is_file():
                arguments = (opened.architecture, opened.tokenizer, drawn, not sources, tokens)
                traces.write_samples(partial, make_splits(*arguments, author))
            done = _trace_samples(FloatModel(checkpoint, chosen_device), partial, wanted)
            write_json(partial / STAGE, done)
        return done


def _open_work(folder: Path, model: str, checkpoint: Checkpoint) -> Work:
    if (folder / "trace" / STAGE).is_file():  # else there is no finished work to protect
        Work(folder).check_model(checkpoint)
    else:
        (folder / CHAT_TEMPLATE).unlink(missing_ok=True)
    local = Path(model).expanduser().resolve() == checkpoint.folder
    origin = Origin(
        model=checkpoint.folder.name if local else model,
        location=str(checkpoint.folder) if local else model,  # it may have moved since last time
        activation=checkpoint.activation,
        identity=checkpoint.identity,
        architecture=checkpoint.architecture,
        text=checkpoint.export_tokenizer(folder),
    )
    write_json(folder / WORK, origin)
    return Work(folder)


def _shards(samples: list[Sample]) -> Iterator[list[Sample]]:
    remaining = iter(samples)
    while shard := take(remaining, SHARD_TOKENS, lambda sample: len(sample.inputs)):
        yield shard


def _trace_samples(model: FloatModel, folder: Path, fingerprint: str) -> Traced:
    samples, layers = traces.read_samples(folder, "fit"), model.architecture.layers
    shards, first = list(_shards(samples)), 0
    sums = np.zeros((layers, 3, model.architecture.neurons))
    with progress("Tracing", len(shards) * layers) as advance:
        for index, shard in enumerate(shards):
            path = folder / f".sums-{index}.safetensors"  # written last, so it marks a whole shard
            if path.is_file():
                advance(layers)
            else:
                found = _trace_shard(model, folder, index, first, shard, lambda: advance(1))
                write_tensors(path, {"sums": found})
            sums += read_arrays(path)["sums"]
            first += len(shard)
    tokens = sum(len(sample.inputs) for sample in samples)
    means = sums / (tokens - len(samples))
    traces.write_statistics(folder, means)
    firing = means[:, 0].mean(1).tolist()
    return Traced(fingerprint=fingerprint, tokens=tokens, shards=len(shards), firing=firing)


def _trace_shard(
    model: FloatModel,
    folder: Path,
    shard: int,
    first_sample: int,
    samples: list[Sample],
    after_layer: Callable[[], None],
) -> np.ndarray:
    """Returns the sums behind the statistics. They leave out position 0, which is always dense."""
    positions = positions_of([sample.inputs for sample in samples])
    numbers = first_sample + (positions == 0).cumsum(0) - 1
    sums = torch.zeros(model.architecture.layers, 3, model.architecture.neurons)

    def record(layer: int, ffn: FeedForward, residuals: torch.Tensor) -> torch.Tensor:
        outputs, firing = [], []
        chunks = ffn.normalize(residuals).split(ROWS_AT_ONCE), positions.split(ROWS_AT_ONCE)
        for x, where in zip(*chunks, strict=True):
            activations = ffn.activations(x)
            outputs.append(ffn.down(activations))
            firing.append((activations != 0).cpu())
            sizes = activations[where > 0].abs()
            sums[layer] += torch.stack(
                [sizes.sign().sum(0), sizes.sum(0), sizes.square().sum(0)]
            ).cpu()
        active = torch.cat(firing).numpy() if ffn.model.exact_zeros else None
        path = traces.shard_path(folder, layer, shard)
        traces.write_shard(
            path, numbers.numpy(), positions.numpy(), residuals.cpu().numpy(), active
        )
        return torch.cat(outputs)

    model.final_states(samples, record, after_layer)
    return sums.numpy()
