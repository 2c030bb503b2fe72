"""The trace stage: record what each FFN is given, and which of its neurons fire."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path

import numpy as np
import torch

from ..data import traces
from ..data.sources import Sources, checked_sources
from ..data.traces import Sample
from ..predictors.ffn import ROWS_AT_ONCE, FeedForward, Inputs
from ..runtime.errors import HotcoldError
from ..runtime.files import write_json
from ..runtime.manifest import CHAT_TEMPLATE, HEAD
from ..runtime.progress import notify, progress
from ..runtime.tensor_files import write_tensors
from .calibration import draw_documents, make_splits
from .checkpoint import Checkpoint
from .encoding import dense_model
from .estimates import check_tokens, default_tokens, trace_bytes
from .forward import FloatModel, choose_device, positions_of, rough_products
from .free_space import check_disk
from .processes import Processes
from .samples import WINDOW, Author, in_shards
from .staging import check_ours, claim, drop_unfinished, fingerprint, staged
from .work import HEAD_MOMENT, KIND, STAGE, WORK, Origin, Traced, Work, read_arrays, read_stage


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
    check_tokens(tokens)
    folder, processes = Path(work).expanduser(), Processes(choose_device(device))
    check_ours(folder, KIND, WORK)
    checkpoint = Checkpoint(str(model), activation)
    on_gpu = processes.device.type != "cpu"
    tokens = tokens or default_tokens(checkpoint.architecture, on_gpu, bool(sources))
    float_model = FloatModel(checkpoint, processes.device)
    if not processes.is_main:
        return _help(float_model, folder, processes)
    drawn, found = draw_documents(sources, tokens), checkpoint.architecture
    if "relu" in Path(model).name.lower() and not (found.exact_zeros or activation):
        notify(f"Its config makes this a {found.activation} model. If not, give --activation relu.")

    with claim(folder, KIND, WORK), torch.no_grad():
        opened = _open_work(folder, checkpoint)
        wanted = fingerprint(checkpoint.identity, opened.origin.text, drawn, tokens)
        if (done := read_stage(opened.trace_folder, Traced)) and done.fingerprint == wanted:
            drop_unfinished(opened.trace_folder)
            notify("The trace is up to date.")
            processes.from_main(None)
            return processes.from_main(done)
        with staged(opened.trace_folder, wanted, STAGE) as partial:
            check_disk({partial: trace_bytes(found, tokens)})

            def author() -> Author:
                context = min(WINDOW, found.max_context)
                dense = dense_model(checkpoint, "q8_0", partial / ".dense", context)
                return Author(dense, opened.tokenizer, context)

            if not (partial / traces.SAMPLES).is_file():
                splits = make_splits(found, opened.tokenizer, drawn, not sources, tokens, author)
                traces.write_samples(partial, splits)
            processes.from_main(partial.relative_to(folder))
            _trace_own_shards(float_model, partial, processes)
            done = _summarize(partial, wanted)
            write_json(partial / STAGE, done)
        return processes.from_main(done)


def _help(model: FloatModel, work: Path, processes: Processes) -> Traced:
    if partial := processes.from_main():
        if not (work / partial / traces.SAMPLES).is_file():
            raise HotcoldError(
                f"Process {processes.index} does not see what the first one wrote in {work}. "
                "Put the work folder on a disk that all the machines share."
            )
        _trace_own_shards(model, work / partial, processes)
    return processes.from_main()


def _open_work(folder: Path, checkpoint: Checkpoint) -> Work:
    if (folder / "trace" / STAGE).is_file():  # else there is no finished work to protect
        Work(folder).check_model(checkpoint)
    else:
        (folder / CHAT_TEMPLATE).unlink(missing_ok=True)
    origin = Origin(
        model=checkpoint.name,
        location=checkpoint.location,  # it may have moved since last time
        activation=checkpoint.activation,
        identity=checkpoint.identity,
        architecture=checkpoint.architecture,
        text=checkpoint.export_tokenizer(folder),
    )
    write_json(folder / WORK, origin)
    return Work(folder)


def _sums_path(folder: Path, shard: int) -> Path:
    """Written last, so it marks a whole shard."""
    return folder / f".sums-{shard}.safetensors"


def _trace_own_shards(model: FloatModel, folder: Path, processes: Processes) -> None:
    shards, layers = list(in_shards(traces.read_samples(folder, "fit"))), model.architecture.layers
    own = range(processes.index, len(shards), processes.count)
    with (
        progress("Tracing", max(1, len(own)) * layers) as advance,
        rough_products(model.architecture),
    ):
        for index in own:
            if _sums_path(folder, index).is_file():
                advance(layers)
                continue
            first = sum(map(len, shards[:index]))
            sums = _trace_shard(model, folder, index, first, shards[index], lambda: advance(1))
            write_tensors(_sums_path(folder, index), {"sums": sums})
    processes.wait()


def _summarize(folder: Path, fingerprint: str) -> Traced:
    samples = traces.read_samples(folder, "fit")
    shards, tokens = len(list(in_shards(samples))), sum(len(sample.inputs) for sample in samples)
    sums = (read_arrays(_sums_path(folder, shard))["sums"] for shard in range(shards))
    means = reduce(np.add, sums, np.zeros(1)) / (tokens - len(samples))
    traces.write_statistics(folder, means)
    firing = means[:, 0].mean(1).tolist()
    return Traced(fingerprint=fingerprint, tokens=tokens, shards=shards, firing=firing)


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

    def record(layer: int, ffn: FeedForward, inputs: Inputs) -> torch.Tensor:
        outputs, firing = [], []
        chunks = ffn.chunks(inputs), positions.split(ROWS_AT_ONCE)
        for (x, routing), where in zip(*chunks, strict=True):
            activations = ffn.activations(x, routing)
            outputs.append(ffn.down(activations, routing))
            firing.append((activations != 0).cpu())
            sizes = activations.abs()
            sizes[where == 0] = 0
            powers = sizes.sign(), sizes, sizes.square()
            sums[layer] += torch.stack([routing.total(power) for power in powers]).cpu()
        active = torch.cat(firing).numpy() if ffn.model.exact_zeros else None
        routes = inputs.routing.experts.cpu().numpy(), inputs.routing.weights.cpu().numpy()
        traces.write_shard(
            traces.shard_path(folder, layer, shard),
            numbers.numpy(),
            positions.numpy(),
            inputs.residuals.cpu().numpy(),
            active,
            routes if ffn.model.experts else None,
        )
        return torch.cat(outputs)

    states = model.final_states(samples, record, after_layer)
    if shard == 0:  # the head's rounding is calibrated on this
        write_tensors(folder / HEAD_MOMENT, {HEAD: (states.T @ states).cpu().numpy()})
    return sums.numpy()
