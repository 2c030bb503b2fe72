"""What selecting neurons costs in quality and saves in reading, measured in the runtime."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.sources import Sources, checked_sources, read_source
from ..data.traces import Sample, read_samples
from ..runtime.backend import FeedForward
from ..runtime.bundle import Bundle
from ..runtime.devices import Devices, load
from ..runtime.engine import check_finite, load_model
from ..runtime.errors import HotcoldError
from ..runtime.model import Model, State, run_dense, run_sparse
from ..runtime.progress import notify, progress
from .samples import (
    SCORED_TOKENS,
    WINDOW,
    Author,
    encode_document,
    interleave,
    passages,
    tasks,
    windows,
)
from .scoring import Comparison, scored_logits
from .work import Work


@dataclass(frozen=True)
class Evaluation:
    tokens: int
    perplexity: float
    dense_perplexity: float
    kl: float
    top1_agreement: float
    recall: float
    ffn_bytes_share: float


def evaluate(
    bundle: str | Path,
    data: Sources,
    *,
    tokens: int = SCORED_TOKENS,
    threads: int | None = None,
    devices: Devices | None = None,
) -> Evaluation:
    """Score `tokens` positions from the start of `data`, sparse against the same bundle dense."""
    sources = checked_sources(data)
    if not sources:
        raise HotcoldError("There is no text to score. Give --data a file, folder or hub dataset.")
    if tokens < 1:
        raise HotcoldError(f"Cannot score {tokens} tokens. Ask for 1 or more.")
    opened = Bundle(bundle)
    tokenizer, context = opened.tokenizer, scoring_context(opened)
    slots = 3 if opened.architecture.has_encoder else 2  # dense, sparse, and writing outputs
    loaded = load(opened, context, threads, devices or Devices(), slots)
    model = loaded.model
    notify(loaded.notice)
    streams = [passages(read_source(source)) for source in sources]
    if opened.architecture.has_encoder:
        inputs = interleave(tasks(tokenizer, stream, context) for stream in streams)
        samples = Author(model, tokenizer, context).answers(inputs)
    else:
        encoded = [(encode_document(tokenizer, text) for text in stream) for stream in streams]
        samples = interleave(windows(tokenizer, documents, context) for documents in encoded)
    result = compare_with_dense(opened, model, samples, tokens)
    if result.tokens < tokens:
        notify(f"The text gives {result.tokens:,} of the {tokens:,} positions wanted.")
    return result


def evaluate_held_out(bundle: Path, work: Path) -> Evaluation:
    """On the calibration samples that neither fitting nor tuning has seen."""
    opened, samples = Bundle(bundle), read_samples(Work(work).trace_folder, "test")
    model = load_model(opened, scoring_context(opened))
    return compare_with_dense(opened, model, iter(samples), sum(s.scored for s in samples))


def scoring_context(bundle: Bundle) -> int:
    return min(WINDOW, bundle.architecture.max_context)


def compare_with_dense(
    bundle: Bundle, model: Model, samples: Iterator[Sample], tokens: int
) -> Evaluation:
    comparison, states = Comparison(), (model.new_state(), model.new_state())
    probe = _Probe(bundle, model, states[1])
    with progress("Scoring sparse against dense", tokens) as advance:
        while comparison.tokens < tokens and (sample := next(samples, None)):
            dense = scored_logits(model, states[0], sample, run_dense)
            sparse = scored_logits(model, states[1], sample, probe.run)
            targets = sample.targets[: tokens - comparison.tokens]
            for target, reference, logits in zip(targets, dense, sparse, strict=False):
                comparison.add(
                    check_finite(reference, bundle), check_finite(logits, bundle), target
                )
                advance(1)
    if not comparison.tokens:
        raise HotcoldError("The text is too short to score. Give a paragraph at least.")
    return Evaluation(
        tokens=comparison.tokens,
        perplexity=math.exp(min(700, comparison.loss / comparison.tokens)),
        dense_perplexity=math.exp(min(700, comparison.reference_loss / comparison.tokens)),
        kl=comparison.kl,
        top1_agreement=comparison.top1_agreement,
        recall=probe.computed / probe.firing if probe.firing else 1.0,
        ffn_bytes_share=probe.read_bytes / probe.dense_bytes,
    )


class _Probe:
    """Runs an FFN sparsely, after a dense run on the same input shows what should have fired."""

    def __init__(self, bundle: Bundle, model: Model, state: State) -> None:
        self.bundle, self.backend, self.state = bundle, model.backend, state
        self.firing = self.computed = 0.0
        self.read_bytes = self.dense_bytes = 0

    def run(self, index: int, ffn: FeedForward) -> None:
        hidden = self.backend.read()
        ffn.dense()
        # Without a ReLU every neuron fires a little, so recall weighs each by its magnitude.
        truth = np.abs(ffn.activity().activations)
        truth = np.sign(truth) if self.bundle.architecture.exact_zeros else truth
        self.backend.load(hidden, self.state.length)
        run_sparse(index, ffn)
        activity = ffn.activity()
        self.firing += float(truth.sum())
        self.computed += float((truth * activity.kept).sum())
        weights = self.bundle.weights.decoder[index].ffn
        self.read_bytes += weights.bytes_read(
            int(activity.selected.sum()), int(activity.kept.sum())
        )
        self.dense_bytes += weights.dense_bytes
