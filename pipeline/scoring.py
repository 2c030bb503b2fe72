"""Comparing next-token distributions, position by position, through the runtime."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from ..data.traces import Sample
from ..runtime.model.forward import Model, RunFeedForward, State
from ..runtime.sampling import log_softmax

SAMPLES_AT_ONCE = 3


def scored_logits(
    model: Model, state: State, sample: Sample, run_ffn: RunFeedForward
) -> Iterator[np.ndarray]:
    """After a dense prompt, each remaining input goes through `run_ffn` on its own."""
    model.begin(state, sample.inputs[: sample.prompt], sample.source)
    for token in sample.inputs[sample.prompt :]:
        yield model.step(state, token, run_ffn)


def scored_together(
    model: Model, samples: list[Sample], dense: bool = False
) -> Iterator[tuple[int, int, np.ndarray]]:
    """The same logits, sooner, as (sample, scored position, logits). For a model on the CPU."""
    states = [model.new_state() for _ in samples[:SAMPLES_AT_ONCE]]
    for first in range(0, len(samples), SAMPLES_AT_ONCE):
        batch = list(zip(range(first, len(samples)), samples[first:], states, strict=False))
        for _, sample, state in batch:
            model.begin(state, sample.inputs[: sample.prompt], sample.source)
        for row in count():
            if not (batch := [each for each in batch if row < each[1].scored]):
                break
            tokens = [sample.tokens[sample.prompt + row] for _, sample, _ in batch]
            found = model.step_batch([state for *_, state in batch], tokens, dense)
            yield from (
                (index, row, logits) for (index, *_), logits in zip(batch, found, strict=True)
            )


@dataclass
class Comparison:
    tokens: int = 0
    divergence: float = 0
    agreements: int = 0
    loss: float = 0
    reference_loss: float = 0

    def add(self, reference: np.ndarray, logits: np.ndarray, target: int) -> None:
        p, q = log_softmax(reference), log_softmax(logits)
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

    @property
    def perplexity(self) -> float:
        return math.exp(min(700, self.loss / self.tokens))

    @property
    def reference_perplexity(self) -> float:
        return math.exp(min(700, self.reference_loss / self.tokens))
