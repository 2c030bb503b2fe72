"""The float checkpoint's logits, which a bundle's total loss is measured against."""

from collections.abc import Iterator

import numpy as np
import torch

from ..data.traces import Sample
from ..runtime.errors import HotcoldError
from ..runtime.manifest import Manifest
from .checkpoint import Checkpoint
from .forward import FloatModel, choose_device, scored_rows
from .samples import in_shards


def open_reference(model: str, manifest: Manifest) -> Checkpoint:
    """Any checkpoint with the same tokens will do, such as the one before a fine-tune."""
    checkpoint = Checkpoint(model)
    if manifest.activation and checkpoint.config == manifest.source_config:
        checkpoint = Checkpoint(model, manifest.activation)
    ours, theirs = manifest.architecture, checkpoint.architecture
    if (ours.vocabulary, ours.has_encoder) != (theirs.vocabulary, theirs.has_encoder):
        raise HotcoldError(
            f"{model} does not predict the same tokens as this bundle. "
            f"Give --reference the model that it was made from ({manifest.model})."
        )
    return checkpoint


def float_logits(
    checkpoint: Checkpoint, samples: list[Sample], device: torch.device | None = None
) -> Iterator[np.ndarray]:
    """[scored positions, vocabulary] for each sample."""
    model = FloatModel(checkpoint, device or choose_device("auto"))
    for shard in in_shards(samples):
        states = model.final_states(shard)[scored_rows(shard)]
        for rows in states.split([sample.scored for sample in shard]):
            yield model.logits(rows).cpu().numpy()
