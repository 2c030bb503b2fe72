"""The time that preparing a model takes on this CPU, from its spec alone."""

from dataclasses import dataclass
from functools import cache
from math import ceil
from timeit import repeat

import numpy as np
from threadpoolctl import ThreadpoolController

from ...runtime.jit.target import SHORTS_BEAT_FLOATS, choose_threads
from ...runtime.model.blocks import FeedForwardSpec
from ...runtime.model.formats import UNEVEN_LEVELS
from ...runtime.model.precision import Weights
from ...runtime.model.spec import LayerSpec, ModelSpec
from ..calibration.samples import SHARD_TOKENS
from ..estimates import (
    SENSITIVITY_TOKENS,
    coarse_candidates,
    held_out_tokens,
    is_calibrated,
    matrix_weights,
    predictor_weights,
    shortlists,
    writes_replies,
)

# Costs are in float multiplications, and are fitted to the runs in docs/measurements.md.
_ROUGH = 0.7 if SHORTS_BEAT_FLOATS else 1.0  # a multiplication in the stages' products
_AROUND = 4700  # all but a layer's products, for a token and a unit of the hidden size
_LOGIT, _RANKING, _READING = 500, 9000, 90  # a logit; a neuron of a ranked token; a weight
_ROUNDING, _NEAREST = 1400, 1300  # a weight: by GPTQ, beside its products; to nearest
_PROMPTED, _DECODED = 1.0, 1.3  # a weight in the runtime, for a token
_SOURCE_TOKENS, _TUNING_PASSES = 1.3, 2  # typical: an encoder's tokens for each output; passes
_STARTING_SECONDS = 15  # importing and compiling
_COPYING_SECONDS, _EVEN_SECONDS, _UNEVEN_SECONDS = 7e-9, 5e-9, 20e-9  # a weight, when dense
_DISK_BYTES_PER_SECOND = 2e9  # assumed
_TIMED_WIDTH, _TIMINGS = 384, 100  # about a millisecond each


@dataclass
class _Cost:
    multiplications: float = 0
    readings: float = 0  # of the whole checkpoint

    def add(self, multiplications: float, readings: float = 0) -> None:
        self.multiplications += multiplications
        self.readings += readings

    def add_passes(self, count: float, tokens: int, each: float) -> None:
        self.add(count * tokens * each, count * ceil(tokens / SHARD_TOKENS))


def prepare_seconds(
    spec: ModelSpec, tokens: int, weights: Weights, uncached_bytes: int = 0
) -> dict[str, float]:
    """For each of "trace", "train" and "bundle", in that order. Solving takes next to none.

    `uncached_bytes` of the checkpoint come from the disk each time that it is read.
    """
    rate = _multiplications_per_second()
    reading = _READING * spec.parameters / rate + uncached_bytes / _DISK_BYTES_PER_SECOND
    seconds = {
        stage: cost.multiplications / rate + cost.readings * reading
        for stage, cost in _costs(spec, tokens, weights).items()
    }
    return seconds | {"trace": seconds["trace"] + _STARTING_SECONDS}


def dense_seconds(spec: ModelSpec, weights: Weights) -> float:
    """With no calibration. Only the quantising is shared among the cores."""
    quantizing = _UNEVEN_SECONDS if weights in UNEVEN_LEVELS else _EVEN_SECONDS
    return spec.parameters * (_COPYING_SECONDS + quantizing / choose_threads(None))


def _costs(spec: ModelSpec, tokens: int, weights: Weights) -> dict[str, _Cost]:
    trace, train, bundle = _Cost(), _Cost(), _Cost()
    tune, test = (held_out_tokens(spec, tokens)[split] for split in ("tune", "test"))
    head, screened = spec.vocabulary * spec.hidden, bool(shortlists(spec))
    decoding, encoding = sum(map(_used, spec.decoder)), sum(map(_used, spec.encoder))
    around = _AROUND * spec.hidden
    decoder = _ROUGH * decoding + around * len(spec.decoder) * (1 + spec.has_encoder / 2)
    encoder = _SOURCE_TOKENS * (_ROUGH * encoding + around * len(spec.encoder))
    logits = _ROUGH * head + _LOGIT * spec.vocabulary
    rounding = spec.hidden / 2 + _ROUNDING

    written = tokens + tune + test if spec.has_encoder else tokens / 4 * writes_replies(spec)
    if written:
        trace.add(_NEAREST * spec.parameters + written * (encoder + _DECODED * (decoding + head)))
    trace.add_passes(1, tokens, decoder)

    train.add(sum(_fitting(ffn, tokens) for ffn in spec.ffns), 3)
    train.add(screened * (rounding * head + 3 * tune * logits))
    prompts_reused = 1 if spec.has_encoder else 0.6
    for count, split, share in (_TUNING_PASSES, tune, 1), (1.5, test, prompts_reused):
        train.add_passes(1, split, encoder + decoder)
        train.add_passes(count, split, (decoder + (2 + screened) * logits) * share)
    if coarse_candidates(spec):
        train.add(2048 * (encoder + 4 * decoder + 2 * logits) + rounding * decoding / 2, 2)
    if is_calibrated(weights):
        measuring = train if weights == "mixed" else bundle  # tuning needs the sensitivities
        measuring.add_passes(2.4, min(tokens, SENSITIVITY_TOKENS), decoder + logits)

    bundle.add(rounding * head, 2)
    bundle.add(spec.parameters * (rounding if is_calibrated(weights) else _NEAREST))
    bundle.add(test * (_PROMPTED * _SOURCE_TOKENS * encoding + _DECODED * decoding + logits))
    return {"trace": trace, "train": train, "bundle": bundle}


def _used(layer: LayerSpec) -> int:
    """The weights that a token is multiplied by."""
    return sum(block.read_bytes(matrix_weights, 0) for block in layer.blocks)


def _fitting(ffn: FeedForwardSpec, tokens: int) -> float:
    """Ranking its selectors and counting their choices; and any predictors' SVD and training."""
    gates = _ROUGH * ffn.hidden * (1 + ffn.gated)  # for a neuron and a token
    ranked, counted = (2048, 8192) if ffn.exact_zeros or ffn.experts else (512, 1024)
    checks = 2.5 if ffn.experts else 1  # a mixture has more selectors to rank
    cost = min(ranked, tokens // 2) * (gates + checks * _RANKING) + min(counted, tokens) * (
        gates + _RANKING / 8
    )
    if not ffn.exact_zeros:
        return cost * ffn.routed_neurons
    cost += tokens * (gates + _RANKING / 2)
    training = 13 * tokens * predictor_weights(ffn, ffn.routed_neurons)
    return (
        cost * ffn.routed_neurons + training + (2 * ffn.neurons + 10 * ffn.hidden) * ffn.hidden**2
    )


@cache
def _multiplications_per_second() -> float:
    """One thread's rate, times the threads that torch would use.

    Load hardly changes it: a product is shorter than the turn that the system gives a thread, so
    the quickest was never interrupted. Windows counts CPU time too coarsely to go by that.
    """
    matrix = np.ones((_TIMED_WIDTH, _TIMED_WIDTH), np.float32)
    product, blas = np.empty_like(matrix), ThreadpoolController().select(user_api="blas")
    allowed = [library["num_threads"] for library in blas.info()]  # by OMP_NUM_THREADS, for one
    with blas.limit(limits=1):
        seconds = repeat(lambda: np.matmul(matrix, matrix, product), number=1, repeat=_TIMINGS)
    return min([choose_threads(None), *allowed]) * _TIMED_WIDTH**3 / min(seconds)
