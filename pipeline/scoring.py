"""Comparing next-token distributions, position by position, through the runtime."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..data.traces import Sample
from ..runtime.model import Model, RunFeedForward, State


def scored_logits(
    model: Model, state: State, sample: Sample, run_ffn: RunFeedForward
) -> Iterator[np.ndarray]:
    """After a dense prompt, each remaining input goes through `run_ffn` on its own."""
    model.begin(state, sample.inputs[: sample.prompt], sample.source)
    for token in sample.inputs[sample.prompt :]:
        yield model.step(state, token, run_ffn)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


@dataclass
class Comparison:
    tokens: int = 0
    divergence: float = 0
    agreements: int = 0
    loss: float = 0
    reference_loss: float = 0

    def add(self, reference: np.ndarray, logits: np.ndarray, target: int) -> None:
        p, q = _log_softmax(reference), _log_softmax(logits)
        self.tokens += 1
        self.divergence += float((np.exp(p) * (p - q)).sum())
        self.agreements += int(p.argmax() == q.argmax())
        self.loss -= float(q[target])
        self.reference_loss -= float(p[target])

    @property
    def kl(self) -> float:
        return max(0.0, self.divergence / self.tokens)

    @property
    def top1_agreement(self) -> float:
        return self.agreements / self.tokens
