"""The float checkpoint's logits, which a bundle's total loss is measured against."""

from collections.abc import Iterator

import msgspec
import numpy as np
import psutil
import torch

from ...data.traces import Sample
from ...runtime.bundle.manifest import FloatComparison, Manifest
from ...runtime.bundle.reader import Bundle
from ...runtime.engine import load_model
from ...runtime.generate.runner import check_finite
from ...runtime.model.batch import Batch
from ...runtime.model.forward import Operation
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import progress
from ..calibration.samples import in_shards
from ..estimates import MOST_MAPPED, streams_experts
from ..float_model import LOGIT_ROWS, FloatModel, scored_rows
from ..sources.checkpoint import Checkpoint
from ..sources.local_paths import without_paths
from .against_dense import scoring_context
from .scoring import Comparison, scored_together, text_fingerprint


def open_reference(model: str, manifest: Manifest) -> Checkpoint:
    """Any checkpoint with the same tokens will do, such as the one before a fine-tune."""
    commit = manifest.commit if model == manifest.model and "/" in model else None
    checkpoint = Checkpoint(model, None, commit)
    as_stored = msgspec.json.decode(msgspec.json.encode(checkpoint.config))  # without infinities
    if manifest.activation and without_paths(as_stored) == without_paths(manifest.source_config):
        checkpoint = Checkpoint(model, manifest.activation, commit)
    ours, theirs = manifest.spec, checkpoint.spec
    if (ours.vocabulary, ours.has_encoder) != (theirs.vocabulary, theirs.has_encoder):
        raise HotcoldError(
            f"{model} does not predict the same tokens as this bundle. "
            f"Give --reference the model that it was made from ({manifest.model})."
        )
    return checkpoint


@torch.no_grad()
def float_logits(
    checkpoint: Checkpoint, samples: list[Sample], device: torch.device | str = "cpu"
) -> Iterator[np.ndarray]:
    """[scored positions, vocabulary] for each sample. On the CPU, it leaves VRAM to the runtime."""
    model = FloatModel(checkpoint, torch.device(device))
    for shard in in_shards(samples):
        states = model.final_states(shard)[scored_rows(shard)]
        for rows in states.split([sample.scored for sample in shard]):
            yield model.logits(rows).cpu().numpy()


class _Releasing:
    """Runs each operation, and lets go of the bundle's pages once many have been read."""

    def __init__(self, bundle: Bundle) -> None:
        self.files, self.process = bundle.mapped.values(), psutil.Process()
        self.now()

    def __call__(self, operation: Operation, batch: Batch) -> None:
        operation.run(batch)
        if self.process.memory_info().rss > self.limit:
            self.now()

    def now(self) -> None:
        for file in self.files:
            file.release()
        self.limit = self.process.memory_info().rss + MOST_MAPPED


def compare_with_float(
    written: Bundle, original: FloatModel, samples: list[Sample], states: torch.Tensor
) -> FloatComparison:
    """`states` are what the `original`'s head reads, at the samples' scored positions."""
    comparison, model = Comparison(), load_model(written, scoring_context(written))
    release = _Releasing(written) if any(map(streams_experts, written.spec.ffns)) else None
    expected = (
        row for lot in states.split(LOGIT_ROWS) for row in original.logits(lot).cpu().numpy()
    )
    with progress("Scoring against float", len(states)) as advance:
        for index, row, logits in scored_together(model, samples, intercept=release):
            target = samples[index].targets[row]
            comparison.add(next(expected), check_finite(logits, written), target, index)
            advance(1)
    return FloatComparison(
        kl=comparison.kl,
        top1_agreement=comparison.top1_agreement,
        tokens=comparison.tokens,
        kl_interval=comparison.kl_interval,
        text_fingerprint=text_fingerprint(samples),
    )
