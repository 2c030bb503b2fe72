"""The float model's results on the held-out text, which are computed once for a trace."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...data import traces
from ...data.traces import Sample
from ...predictors.products import rough
from ...runtime.system.progress import progress
from ...runtime.system.tensor_files import write_tensors
from ..calibration.samples import in_shards
from ..float_model import FloatModel, scored_rows
from ..storage.checksums import is_whole, seal
from ..storage.staging import fingerprint
from ..workdir import Work, filling, read_arrays


@dataclass(frozen=True)
class Reference:
    """For one shard."""

    samples: list[Sample]
    states: Tensor  # what the head reads, at the scored positions
    memory: Tensor | None = None  # the encoder's output


def references(work: Work, model: FloatModel, split: str) -> list[Reference]:
    """Never through bfloat16, since a bundle's own figure is against these."""
    samples, found = traces.read_samples(work.trace_folder, split), []
    with filling(work.folder / "references" / split, fingerprint(samples)) as folder:
        shards = {folder / f"{i}.safetensors": own for i, own in enumerate(in_shards(samples))}
        for path, shard in shards.items():
            if not is_whole(path):
                with rough(bfloat16=False):
                    write_tensors(path, _compute(model, shard))
                seal(path)
            arrays = read_arrays(path).items()
            found.append(
                Reference(shard, **{n: torch.from_numpy(a).to(model.device) for n, a in arrays})
            )
    return found


def _compute(model: FloatModel, shard: list[Sample]) -> dict[str, np.ndarray]:
    with progress("Running the float model", len(model.spec.decoder)) as advance:
        memory = model.encode(shard)
        states = model.final_states(shard, after_layer=lambda *_: advance(1), memory=memory)
    tensors = {"states": states[scored_rows(shard)], "memory": memory}
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
