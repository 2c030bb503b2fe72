"""Blocks, and the surroundings of blocks, that are made of a device's operations on rows.

An FFN or attention always adds its result to the hidden states. Where a model wants that result
alone, they are set aside and replaced by the block's input, which is taken away again afterwards.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .backend import Device, Mixer, Rows, Run
from .batch import Batch
from .weights import (
    AttentionWeights,
    FeedForwardWeights,
    Linear,
    MixerWeights,
    MlpWeights,
    Norm,
    TokenInputWeights,
)


@dataclass
class Steps:
    """Operations of one device, to be run in order."""

    device: Device
    runs: list[Run] = field(default_factory=list)
    bytes: int = 0  # of the matrices that they read

    def __call__(self, batch: Batch) -> None:
        for run in self.runs:
            run(batch)

    def normalize(self, norm: Norm | None, source: Rows, target: Rows | None = None) -> None:
        if norm or target:
            self.runs.append(self.device.normalize(norm, source, target or source))

    def copy(self, source: Rows, target: Rows) -> None:
        self.normalize(None, source, target)

    def project(
        self, linear: Linear, source: Rows, buffer: str, norm: Norm | None = None, add: bool = False
    ) -> Rows:
        target = Rows(buffer, linear.matrix.rows)
        self.runs.append(self.device.project(norm, linear, source, target, add))
        self.bytes += linear.bytes
        return target

    def add(self, source: Rows, target: Rows, factor: float = 1) -> None:
        self.runs.append(self.device.add(source, target, factor))


def mixer_steps(device: Device, weights: MixerWeights, mixer: Mixer) -> Steps:
    steps, spec = Steps(device), weights.spec
    steps.project(weights.input, Rows("hidden", spec.hidden), "first", weights.norm)
    steps.runs.append(mixer.mix)
    steps.project(weights.output, Rows("second", spec.inner), "hidden", add=True)
    steps.bytes += spec.state_bytes(1)
    return steps


def token_input_steps(
    device: Device, weights: TokenInputWeights, embed: Callable[[Batch], np.ndarray]
) -> Steps:
    steps, spec = Steps(device), weights.spec
    hidden, wide = Rows("hidden", spec.hidden), Rows("saved", spec.hidden)
    steps.runs.append(device.upload(embed, wide))
    token = steps.project(weights.embedding, wide, "second")
    steps.normalize(weights.embedding_norm, token)
    listed = Rows("first", spec.size)
    steps.runs.append(device.upload(lambda b: weights.table.floats(np.asarray(b.tokens)), listed))
    steps.add(listed, token)
    gates = steps.project(weights.gate, hidden, "first", weights.norm)
    steps.runs.append(device.activate(spec.activation, gates, token))
    steps.normalize(weights.output_norm, steps.project(weights.output, gates, wide.buffer))
    steps.add(wide, hidden)
    return steps


def around(
    device: Device, weights: AttentionWeights | FeedForwardWeights
) -> tuple[Steps, Steps, Steps]:
    """What comes before a block's router, before the rest of it, and after it."""
    opening, entering, leaving = Steps(device), Steps(device), Steps(device)
    if not (frame := weights.frame):
        return opening, entering, leaving
    hidden, saved = (Rows(name, weights.spec.width) for name in ("hidden", "saved"))
    own, entered = (Rows(name, weights.spec.hidden) for name in ("hidden", "entered"))
    opening.copy(hidden, saved)
    opening.normalize(frame.norm, hidden)
    if frame.latent:
        entering.copy(entering.project(frame.latent[0], hidden, entered.buffer), own)
    else:
        entering.copy(hidden, entered)

    leaving.add(entered, own, -1)
    if frame.latent:
        leaving.copy(leaving.project(frame.latent[1], own, "first"), hidden)
    leaving.normalize(frame.output_norm, hidden)
    if frame.beside:
        leaving.add(_mlp(leaving, frame.beside, saved), hidden)
        leaving.normalize(frame.sum_norm, hidden)
    leaving.add(saved, hidden)
    return opening, entering, leaving


def _mlp(steps: Steps, weights: MlpWeights, source: Rows) -> Rows:
    gates = steps.project(weights.gate, source, "first", weights.norm)
    ups = steps.project(weights.up, source, "second", weights.norm) if weights.up else None
    steps.runs.append(steps.device.activate(weights.spec.activation, gates, ups))
    steps.normalize(weights.output_norm, result := steps.project(weights.output, gates, "second"))
    return result
