"""What selecting neurons costs in quality and saves in reading, measured in the runtime."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...data.builtin import SCORING_TEXT
from ...data.sources import Source, Sources, checked_sources, read_source
from ...data.traces import Sample, read_samples
from ...runtime.bundle.reader import Bundle
from ...runtime.engine import load_model
from ...runtime.generate.runner import check_finite
from ...runtime.loading.building import load
from ...runtime.loading.placements import Devices
from ...runtime.model.backend import FeedForward
from ...runtime.model.batch import Batch
from ...runtime.model.forward import Model, Operation
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify, progress
from ..calibration.samples import (
    WINDOW,
    Author,
    encode_document,
    interleave,
    passages,
    take,
    tasks,
    windows,
)
from ..estimates import SCORED_TOKENS
from ..workdir import Work
from .intervals import Interval
from .scoring import Comparison, scored_logits, text_fingerprint


@dataclass(frozen=True)
class Evaluation:
    tokens: int
    perplexity: float
    dense_perplexity: float
    kl: float
    top1_agreement: float
    recall: float
    ffn_bytes_share: float
    # From a reference, the float checkpoint:
    reference_perplexity: float | None = None
    total_kl: float | None = None
    quantization_kl: float | None = None  # the bundle's, dense
    sparsity_kl: float | None = None  # what the sparse path adds to that
    total_top1_agreement: float | None = None
    # At 95%, if the text has enough windows:
    kl_interval: Interval | None = None
    total_kl_interval: Interval | None = None
    # Of weights and of the KV cache:
    bytes_per_token: float = 0
    dense_bytes_per_token: float = 0
    text_fingerprint: str | None = None


def evaluate(
    bundle: str | Path,
    data: Sources,
    *,
    column: str | Sequence[str] = (),
    encoding: str | None = None,
    tokens: int = SCORED_TOKENS,
    reference: str | Path | None = None,
    threads: int | None = None,
    devices: Devices | None = None,
) -> Evaluation:
    """Score `tokens` positions from the start of `data`, sparse against the same bundle dense.

    With a `reference` checkpoint, both are scored against that too.
    """
    sources = checked_sources(data, column, encoding)
    if not sources:
        raise HotcoldError("There is no text to score. Give --data a file, folder or hub dataset.")
    if tokens < 1:
        raise HotcoldError(f"Cannot score {tokens} tokens. Ask for 1 or more.")
    opened = Bundle(bundle)
    if reference is not None:
        from .against_float import float_logits, open_reference  # imports torch

        checkpoint = open_reference(str(reference), opened.manifest)
    slots = 3 if opened.spec.has_encoder else 2  # dense, sparse, and writing outputs
    # Two passes are compared neuron by neuron, so none may change places between them.
    fixed = replace(devices or Devices(), adapt=False)
    loaded = load(opened, scoring_context(opened), threads, fixed, slots)
    model = loaded.model
    notify(loaded.notice)
    samples = scoring_samples(opened, model, sources, tokens)
    references = None if reference is None else float_logits(checkpoint, samples)
    result = compare_with_dense(opened, model, samples, references)
    if result.tokens < tokens:
        notify(f"The text gives {result.tokens:,} of the {tokens:,} positions wanted.")
    return result


def evaluate_held_out(bundle: Path, work: Path, tokens: int = SCORED_TOKENS) -> Evaluation:
    """On so many positions of the samples that neither fitting nor tuning has seen."""
    opened, held_out = Bundle(bundle), read_samples(Work(work).trace_folder, "test")
    samples = take(iter(held_out), tokens, lambda sample: sample.scored)
    model = load_model(opened, scoring_context(opened))
    return compare_with_dense(opened, model, samples)


def scoring_context(bundle: Bundle) -> int:
    return min(WINDOW, bundle.spec.max_context)


def scoring_samples(
    bundle: Bundle, model: Model, sources: Sequence[Source], tokens: int
) -> list[Sample]:
    """From the start of the sources, with `tokens` scored positions if they have that many."""
    tokenizer, context = bundle.tokenizer, scoring_context(bundle)
    streams = [passages(read_source(each, quiet=each is SCORING_TEXT)) for each in sources]
    if bundle.spec.has_encoder:
        inputs = interleave(tasks(tokenizer, stream, context) for stream in streams)
        found = Author(model, tokenizer, context).answers(inputs)
    else:
        encoded = [(encode_document(tokenizer, text) for text in stream) for stream in streams]
        found = interleave(windows(tokenizer, documents, context) for documents in encoded)
    if not (samples := take(found, tokens, lambda sample: sample.scored)):
        raise HotcoldError("The text is too short to score. Give a paragraph at least.")
    last, excess = samples[-1], sum(sample.scored for sample in samples) - tokens
    return [*samples[:-1], replace(last, tokens=last.tokens[: len(last.tokens) - max(0, excess)])]


def compare_with_dense(
    bundle: Bundle,
    model: Model,
    samples: list[Sample],
    references: Iterable[np.ndarray] | None = None,
) -> Evaluation:
    dense_cache, sparse_cache = model.new_cache(), model.new_cache()
    probe, floats = _Probe(model), iter(references or ())
    sparsity, quantization, total = Comparison(), Comparison(), Comparison()
    with progress("Scoring sparse against dense", sum(s.scored for s in samples)) as advance:
        for index, sample in enumerate(samples):
            expected = next(floats, None)
            paths = (
                scored_logits(model, dense_cache, sample, dense=True, intercept=probe.count),
                scored_logits(model, sparse_cache, sample, intercept=probe.intercept),
            )
            for row, (target, dense, sparse) in enumerate(zip(sample.targets, *paths, strict=True)):
                sparsity.add(
                    check_finite(dense, bundle), check_finite(sparse, bundle), target, index
                )
                if expected is not None:
                    quantization.add(expected[row], dense, target)
                    total.add(expected[row], sparse, target, index)
                advance(1)
    result = Evaluation(
        tokens=sparsity.tokens,
        perplexity=sparsity.perplexity,
        dense_perplexity=sparsity.reference_perplexity,
        kl=sparsity.kl,
        top1_agreement=sparsity.top1_agreement,
        recall=probe.computed / probe.active if probe.active else 1.0,
        ffn_bytes_share=probe.ffn_bytes["sparse"] / probe.ffn_bytes["dense"],
        kl_interval=sparsity.kl_interval,
        bytes_per_token=probe.bytes["sparse"] / sparsity.tokens,
        dense_bytes_per_token=probe.bytes["dense"] / sparsity.tokens,
        text_fingerprint=text_fingerprint(samples),
    )
    if not total.tokens:
        return result
    return replace(
        result,
        reference_perplexity=total.reference_perplexity,
        total_kl=total.kl,
        quantization_kl=quantization.kl,
        sparsity_kl=total.kl - quantization.kl,
        total_top1_agreement=total.top1_agreement,
        total_kl_interval=total.kl_interval,
    )


class _Probe:
    """Before an FFN runs sparsely, a dense run on the same input shows which neurons are active."""

    def __init__(self, model: Model) -> None:
        self.backend, self.ffns = model.backend, model.weights.ffns
        self.active = self.computed = 0.0
        self.bytes, self.ffn_bytes = Counter[str](), Counter[str]()  # by mode

    def count(self, operation: Operation, batch: Batch) -> None:
        operation.run(batch)
        self.bytes[batch.mode] += (read := operation.read(batch))
        self.ffn_bytes[batch.mode] += read if operation.ffn else 0

    def intercept(self, operation: Operation, batch: Batch) -> None:
        ffn, weights = operation.ffn, self.ffns[operation.index]
        if operation.kind == "router":
            self.routed_from = self.backend.read()
        if ffn and operation.kind == ("predictor" if weights.predictor else "ffn"):
            hidden, dense = self.backend.read(), replace(batch, mode="dense")
            drops_experts = weights.router is not None and weights.router.thresholds is not None
            if drops_experts:
                self._route(ffn, dense, hidden)
            ffn.compute(dense)
            # Without a ReLU every neuron is a little active, so recall weighs it by its magnitude.
            sizes = np.abs(ffn.activity(dense, 0).activations)
            self.truth = np.sign(sizes) if weights.spec.exact_zeros else sizes
            if drops_experts:
                self._route(ffn, batch, hidden)
            self.backend.load(batch, hidden)
        self.count(operation, batch)
        if ffn and operation.kind == "ffn":
            summed = ffn.activity(batch, 0).summed(weights)
            self.active += float(self.truth.sum())
            self.computed += float((self.truth * summed).sum())

    def _route(self, ffn: FeedForward, batch: Batch, hidden: np.ndarray) -> None:
        self.backend.load(batch, self.routed_from)
        ffn.route(batch)
        self.backend.load(batch, hidden)
