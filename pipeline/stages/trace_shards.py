"""Running the float model over a trace's samples, and writing what its FFNs do."""

from collections.abc import Container
from functools import partial, reduce
from pathlib import Path

import numpy as np
import torch

from ...data import traces
from ...data.traces import Sample, sums_file
from ...predictors.ffn import FeedForward, Inputs
from ...predictors.products import gram
from ...runtime.model.spec import HEAD, ModelSpec
from ...runtime.system.progress import progress
from ...runtime.system.tensor_files import write_tensors
from ..calibration.samples import in_shards
from ..float_model import AfterLayer, FloatModel, positions_of, rough_products
from ..quantizing.sensitivity import KeepInput
from ..storage.checksums import is_whole, seal
from ..workdir import HEAD_HESSIAN, Traced, read_arrays


def shard_files(folder: Path, layers: int, shard: int) -> list[Path]:
    own = [traces.shard_path(folder, layer, shard) for layer in range(layers)]
    return own + [folder / HEAD_HESSIAN] * (shard == 0)


def read_shards(folder: Path) -> list[list[Sample]]:
    return list(in_shards(traces.read_samples(folder, "fit")))


def trace_missing(
    model: FloatModel,
    folder: Path,
    process: int = 0,
    processes: int = 1,
    keep: KeepInput | None = None,
) -> None:
    """Whatever is not whole, of this process's shards."""
    layers, own = len(model.spec.ffns), range(process, len(read_shards(folder)), processes)
    files = {i: [*shard_files(folder, layers, i), sums_file(folder, i)] for i in own}
    trace_files(model, folder, {i: [p for p in files[i] if not is_whole(p)] for i in own}, keep)


def trace_files(
    model: FloatModel, folder: Path, wanted: dict[int, list[Path]], keep: KeepInput | None = None
) -> None:
    """Write these files of each shard, and leave the others as they are."""
    shards, layers = read_shards(folder), len(model.spec.decoder)

    def after_layer(shard: int, layer: int, hidden: torch.Tensor) -> None:
        if keep:
            keep(shard, layer + 1, hidden)
        advance(1)

    with (
        progress("Tracing", max(1, len(wanted)) * layers) as advance,
        rough_products(model.spec),
    ):
        for index, files in wanted.items():
            if not files:
                advance(layers)
                continue
            first = sum(map(len, shards[:index]))
            after = partial(after_layer, index)
            _trace_shard(model, folder, index, first, shards[index], files, after)


def summarize(spec: ModelSpec, folder: Path, fingerprint: str) -> Traced:
    """Write the statistics, from every shard's sums."""
    shards = read_shards(folder)
    lengths = [len(sample.inputs) for shard in shards for sample in shard]
    sums = (read_arrays(sums_file(folder, shard))["sums"] for shard in range(len(shards)))
    padded = reduce(np.add, sums, np.zeros(1)) / (sum(lengths) - len(lengths))
    means = [rows[:, : ffn.neurons] for rows, ffn in zip(padded, spec.ffns, strict=True)]
    traces.write_statistics(folder, means)
    seal(folder / traces.STATISTICS)
    active = [float(rows[0].mean()) for rows in means]
    return Traced(fingerprint=fingerprint, tokens=sum(lengths), shards=len(shards), firing=active)


def _trace_shard(
    model: FloatModel,
    folder: Path,
    shard: int,
    first_sample: int,
    samples: list[Sample],
    wanted: Container[Path],
    after_layer: AfterLayer,
) -> None:
    """The sums behind the statistics leave out position 0, which is always dense."""
    positions = positions_of([sample.inputs for sample in samples])
    numbers = first_sample + (positions == 0).cumsum(0) - 1
    sums = torch.zeros(len(model.spec.ffns), 3, max(ffn.neurons for ffn in model.spec.ffns))

    def record(layer: int, ffn: FeedForward, inputs: Inputs) -> torch.Tensor:
        outputs, active = [], []
        chunks = ffn.chunks(inputs), positions.split(ffn.rows_at_once)
        for (x, routing), where in zip(*chunks, strict=True):
            activations = ffn.activations(x, routing)
            outputs.append(ffn.down(activations, routing))
            if ffn.spec.exact_zeros:
                active.append((activations != 0).cpu())
            sizes = activations.abs_()
            sizes.index_fill_(0, (where == 0).nonzero()[:, 0].to(sizes.device), 0)
            powers = torch.sign, torch.positive, torch.square
            totals = torch.stack([routing.total(power(sizes)) for power in powers])
            sums[layer, :, : ffn.spec.neurons] += totals.cpu()
        if (path := traces.shard_path(folder, layer, shard)) in wanted:
            routes = inputs.routing.experts.cpu().numpy(), inputs.routing.weights.cpu().numpy()
            traces.write_shard(
                path,
                numbers.numpy(),
                positions.numpy(),
                inputs.residuals.cpu().numpy(),
                torch.cat(active).numpy() if ffn.spec.exact_zeros else None,
                routes if ffn.spec.experts else None,
            )
            seal(path)
        return torch.cat(outputs)

    states = model.final_states(samples, record, after_layer)
    if (path := folder / HEAD_HESSIAN) in wanted:  # the head is quantised with this
        write_tensors(path, {HEAD: gram(states).cpu().numpy()})
        seal(path)
    if (path := sums_file(folder, shard)) in wanted:
        write_tensors(path, {"sums": sums.numpy()})
        seal(path)
