"""Comparing next-token distributions, position by position, through the runtime."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from ...data.traces import Sample
from ...runtime.generate.sampling import log_softmax
from ...runtime.model.batch import BATCH, Batch
from ...runtime.model.cache import Cache
from ...runtime.model.forward import Intercept, Model
from ..storage.staging import fingerprint
from .intervals import Interval, mean_interval, signed_interval


def text_fingerprint(samples: list[Sample]) -> str:
    """Two figures can be compared only if they share this. It covers which tokens are scored."""
    return fingerprint([(each.tokens, each.prompt, each.source) for each in samples])[:8]


def _prefill(
    model: Model, cache: Cache, sample: Sample, intercept: Intercept | None = None
) -> None:
    model.start(cache, sample.source)
    model.forward(Batch.prefill(cache, sample.inputs[: sample.prompt], logits=False), intercept)


def scored_logits(
    model: Model,
    cache: Cache,
    sample: Sample,
    dense: bool = False,
    intercept: Intercept | None = None,
) -> Iterator[np.ndarray]:
    """After the prompt's prefill, each remaining input is decoded on its own."""
    _prefill(model, cache, sample)
    for token in sample.inputs[sample.prompt :]:
        yield model.decode(cache, token, dense, intercept)


def scored_together(
    model: Model, samples: list[Sample], dense: bool = False, intercept: Intercept | None = None
) -> Iterator[tuple[int, int, np.ndarray]]:
    """The same logits, sooner, as (sample, scored position, logits): the tokens are known, so a
    batch of them is decoded at once."""
    cache = model.new_cache()
    for index, sample in enumerate(samples):
        _prefill(model, cache, sample, intercept)
        tokens = sample.inputs[sample.prompt :]
        # Cut at other places in each, since an operation counts the bytes of a batch's first row.
        cuts = range(1 + (7 * index + 8) % BATCH, len(tokens), BATCH)
        for first, stop in pairwise([0, *cuts, len(tokens)]) if tokens else ():
            batch = Batch.decode({cache: tokens[first:stop]}, dense)
            for row, logits in enumerate(model.forward(batch, intercept), first):
                yield index, row, logits


@dataclass
class Comparison:
    tokens: int = 0
    divergence: float = 0
    agreements: int = 0
    loss: float = 0
    reference_loss: float = 0
    by_sample: dict[int, list[float]] = field(default_factory=dict)  # each position's KL

    def add(self, reference: np.ndarray, logits: np.ndarray, target: int, sample: int = 0) -> None:
        p, q = log_softmax(reference), log_softmax(logits)
        self.tokens += 1
        self.divergence += (kl := float((np.exp(p) * (p - q)).sum()))
        self.by_sample.setdefault(sample, []).append(kl)
        self.agreements += int(p.argmax() == q.argmax())
        self.loss -= float(q[target])
        self.reference_loss -= float(p[target])

    @property
    def kl(self) -> float:
        return max(0.0, self.divergence / self.tokens)

    @property
    def kl_interval(self) -> Interval | None:
        samples = self.by_sample.values()
        return mean_interval(list(map(sum, samples)), list(map(len, samples)))

    def kl_over(self, other: "Comparison") -> tuple[float, Interval | None]:
        """On the same samples. Pairing them takes out how hard each one is for both."""
        sums = [sum(own) - sum(other.by_sample[index]) for index, own in self.by_sample.items()]
        counts = list(map(len, self.by_sample.values()))
        return sum(sums) / self.tokens, signed_interval(sums, counts)

    @property
    def top1_agreement(self) -> float:
        return self.agreements / self.tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(700, self.loss / self.tokens))

    @property
    def reference_perplexity(self) -> float:
        return math.exp(min(700, self.reference_loss / self.tokens))
