"""The float model's results on the held-out text, which are computed once for a trace."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ...data import traces
from ...data.traces import Sample
from ...predictors.ffn import FeedForward, Inputs
from ...predictors.products import rough
from ...runtime.system.progress import progress
from ...runtime.system.tensor_files import write_tensors
from ..calibration.samples import in_shards
from ..float_model import FloatModel, dense_output, scored_rows
from ..storage.checksums import is_whole, seal
from ..storage.staging import fingerprint
from ..workdir import Work, filling, read_arrays


@dataclass(frozen=True)
class Reference:
    """For one shard."""

    model: FloatModel
    samples: list[Sample]
    folder: Path
    shard: int

    @cached_property
    def scored(self) -> Tensor:
        return scored_rows(self.samples).to(self.model.device)

    @cached_property
    def states(self) -> Tensor:
        """What the head reads, at the scored positions."""
        return self._read("states")

    @cached_property
    def memory(self) -> Tensor | None:
        return self._read("memory") if self.model.spec.has_encoder else None

    def prompt_outputs(self, ffn: int) -> Tensor:
        """What an FFN adds at the other positions, where nothing is skipped."""
        return self._read(f"ffn-{ffn}")

    def mend(self) -> None:
        spec = self.model.spec
        names = [
            "states",
            *["memory"] * spec.has_encoder,
            *(f"ffn-{i}" for i in range(len(spec.ffns))),
        ]
        if is_whole(*map(self._path, names)):
            return

        def run(index: int, ffn: FeedForward, inputs: Inputs) -> Tensor:
            self._write(f"ffn-{index}", (output := dense_output(ffn, inputs))[~self.scored])
            return output

        # Never through bfloat16, since a bundle's own figure is against these.
        with (
            rough(bfloat16=False),
            progress("Running the float model", len(spec.decoder)) as advance,
        ):
            if (memory := self.model.encode(self.samples)) is not None:
                self._write("memory", memory)
            states = self.model.final_states(self.samples, run, lambda *_: advance(1), memory)
        self._write("states", states[self.scored])

    def _path(self, name: str) -> Path:
        return self.folder / f"{self.shard}-{name}.safetensors"

    def _write(self, name: str, rows: Tensor) -> None:
        write_tensors(self._path(name), {"rows": rows.cpu().numpy()})
        seal(self._path(name))

    def _read(self, name: str) -> Tensor:
        return torch.from_numpy(read_arrays(self._path(name))["rows"]).to(self.model.device)


def references(work: Work, model: FloatModel, split: str) -> list[Reference]:
    samples, folder = traces.read_samples(work.trace_folder, split), work.reference_folder / split
    shards = list(enumerate(in_shards(samples)))
    with filling(folder, fingerprint(work.origin.identity, samples)) as partial:
        for index, shard in shards:
            Reference(model, shard, partial, index).mend()
    return [Reference(model, shard, folder, index) for index, shard in shards]
