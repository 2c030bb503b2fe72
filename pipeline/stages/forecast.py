"""The time that preparing a model takes on this CPU, from its spec alone."""

from functools import cache
from math import ceil
from timeit import repeat

import numpy as np
from threadpoolctl import ThreadpoolController

from ...runtime.jit.target import choose_threads
from ...runtime.model.formats import UNEVEN_LEVELS
from ...runtime.model.precision import Weights
from ...runtime.model.spec import ModelSpec
from ..calibration.samples import SHARD_TOKENS
from ..estimates import (
    SENSITIVITY_TOKENS,
    held_out_tokens,
    is_calibrated,
    matrix_weights,
    predictor_weights,
    shortlists,
)

# Typically: the tokens that selectors are ranked and counted on, and `train`'s passes over each
# held-out text. `bundle` makes one more over the second.
_RANKED_TOKENS, _TUNING_PASSES, _TESTING_PASSES = 10_000, 5, 3
# These were checked against the runs in docs/preparing.md and docs/measurements.md.
_MATRIX_SHARE = 0.6  # of torch's time
_READING, _ROUNDING = 50, 1500  # a weight, counted in multiplications. Rounding is GPTQ's.
_ENCODING_SECONDS, _DECODING_SECONDS = 10e-9, 2.5e-9  # a weight, which NumPy does on one core
_COPYING_SECONDS, _EVEN_SECONDS, _UNEVEN_SECONDS = 7e-9, 5e-9, 20e-9  # a weight, when dense
_DISK_BYTES_PER_SECOND = 2e9  # assumed
_TIMED_WIDTH, _TIMINGS = 384, 100  # about a millisecond each


def prepare_seconds(
    spec: ModelSpec, tokens: int, weights: Weights, uncached_bytes: int = 0
) -> dict[str, float]:
    """For each of "trace", "train" and "bundle", in that order. Solving takes next to none.

    `uncached_bytes` of the checkpoint come from the disk each time that it is read.
    """
    held_out, calibrated = held_out_tokens(spec, tokens), is_calibrated(weights)
    tune, test = (ceil(held_out[split] / SHARD_TOKENS) for split in ("tune", "test"))
    passes, shards = _TUNING_PASSES * tune + _TESTING_PASSES * test, ceil(tokens / SHARD_TOKENS)
    reads = {"trace": shards, "train": shards * spec.exact_zeros + passes + 3, "bundle": test + 2}
    reads[_calibrating_stage(weights)] += calibrated * 7 * min(shards, 2)
    rate = _MATRIX_SHARE * _multiplications_per_second()
    reading = _READING * spec.parameters / rate + uncached_bytes / _DISK_BYTES_PER_SECOND
    seconds = {
        stage: count / rate + reads[stage] * reading
        for stage, count in _multiplications(spec, tokens, weights).items()
    }
    seconds["train"] += spec.parameters * _DECODING_SECONDS * (passes + test) * (weights == "mixed")
    seconds["bundle"] += spec.parameters * _ENCODING_SECONDS * (not calibrated)
    return seconds


def dense_seconds(spec: ModelSpec, weights: Weights) -> float:
    """With no calibration. Only the quantising is shared among the cores."""
    quantizing = _UNEVEN_SECONDS if weights in UNEVEN_LEVELS else _EVEN_SECONDS
    return spec.parameters * (_COPYING_SECONDS + quantizing / choose_threads(None))


def _calibrating_stage(weights: Weights) -> str:
    """Tuning needs mixed weights at hand."""
    return "train" if weights == "mixed" else "bundle"


def _multiplications(spec: ModelSpec, tokens: int, weights: Weights) -> dict[str, float]:
    """In float, for each stage."""
    held_out, head = held_out_tokens(spec, tokens), spec.vocabulary * spec.hidden
    checked = _TUNING_PASSES * held_out["tune"] + _TESTING_PASSES * held_out["test"]
    rounding, screened = spec.hidden / 2 + _ROUNDING, bool(shortlists(spec))
    forward = float(sum(matrix_weights(layer.tensors()) for layer in spec.encoder))
    fitting = calibrating = 0.0
    for layer in spec.decoder:
        used = sum(block.read_bytes(matrix_weights, 0) for block in layer.blocks)
        forward += used
        if is_calibrated(weights):  # in two formats, if mixed
            calibrating += (1 + (weights == "mixed")) * rounding * matrix_weights(layer.tensors())
            calibrating += 3.3 * min(tokens, SENSITIVITY_TOKENS) * used
        if ffn := layer.ffn:
            fitting += 2 * min(tokens, _RANKED_TOKENS) * ffn.hidden * ffn.routed_neurons
        if ffn and ffn.exact_zeros:  # an SVD, then six epochs forwards and backwards at each width
            fitting += 2.5 * ffn.neurons * ffn.hidden**2
            fitting += tokens * (32 * predictor_weights(ffn, ffn.routed_neurons) + used)
    # Half the tokens are scored: by the float head, by the one being tried, and by its screen.
    scoring = forward + head * (2 + screened) / 2
    counts = {
        "trace": tokens * forward,
        "train": fitting + checked * scoring + screened * rounding * head,
        "bundle": held_out["test"] * scoring + rounding * head,
    }
    counts[_calibrating_stage(weights)] += calibrating
    return counts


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
