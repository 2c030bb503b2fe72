"""The time and the memory that preparing a model takes, from its spec alone."""

import time
from functools import cache
from math import ceil

import numpy as np

from ...runtime.jit.target import choose_threads
from ...runtime.model.blocks import FeedForwardSpec
from ...runtime.model.formats import UNEVEN_LEVELS
from ...runtime.model.mixers import LAYER_TABLE
from ...runtime.model.precision import Weights
from ...runtime.model.spec import EMBEDDING, HEAD, SHARED, ModelSpec
from ...runtime.placement.layout import stored_bytes
from ..calibration.samples import SHARD_TOKENS
from ..estimates import (
    MOST_MAPPED,
    SENSITIVITY_TOKENS,
    held_out_tokens,
    is_calibrated,
    matrix_weights,
    predictor_weights,
    shortlists,
    streams_experts,
    streams_table,
)

# Typically: the tokens that selectors are ranked and counted on, and the passes over each text
_RANKED_TOKENS, _TUNING_PASSES, _TESTING_PASSES = 10_000, 5, 4
# These were checked against the runs in docs/preparing.md and docs/measurements.md.
_MATRIX_SHARE = 0.6  # of torch's time
_READING, _ROUNDING = 50, 1500  # a weight, counted in multiplications. Rounding is GPTQ's.
_ENCODING_SECONDS, _DECODING_SECONDS = 10e-9, 2.5e-9  # a weight, which NumPy does on one core
_COPYING_SECONDS, _EVEN_SECONDS, _UNEVEN_SECONDS = 7e-9, 5e-9, 20e-9  # a weight, when dense
_LIBRARY_BYTES, _RANKING_TABLES = 7 * 10**8, 26
_DISK_BYTES_PER_SECOND = 2e9  # assumed


def prepare_seconds(spec: ModelSpec, tokens: int, weights: Weights, uncached_bytes: int) -> float:
    """`uncached_bytes` of the checkpoint come from the disk each time that it is read."""
    held_out, calibrated = held_out_tokens(spec, tokens), is_calibrated(weights)
    tune, test = (ceil(held_out[split] / SHARD_TOKENS) for split in ("tune", "test"))
    passes = _TUNING_PASSES * tune + _TESTING_PASSES * test
    shards = ceil(tokens / SHARD_TOKENS)
    reads = shards * (1 + spec.exact_zeros) + passes + 5 + calibrated * 7 * min(shards, 2)
    in_torch = _multiplications(spec, tokens, weights) + reads * _READING * spec.parameters
    seconds = in_torch / _multiplications_per_second() / _MATRIX_SHARE
    seconds += spec.parameters * _ENCODING_SECONDS * (not calibrated)
    seconds += spec.parameters * _DECODING_SECONDS * passes * (weights == "mixed")
    return seconds + reads * uncached_bytes / _DISK_BYTES_PER_SECOND


def dense_seconds(spec: ModelSpec, weights: Weights) -> float:
    """With no calibration. Only the quantising is shared among the cores."""
    quantizing = _UNEVEN_SECONDS if weights in UNEVEN_LEVELS else _EVEN_SECONDS
    return spec.parameters * (_COPYING_SECONDS + quantizing / choose_threads(None))


def _multiplications(spec: ModelSpec, tokens: int, weights: Weights) -> float:
    """In float, over all the stages."""
    held_out, head = held_out_tokens(spec, tokens), spec.vocabulary * spec.hidden
    checked = _TUNING_PASSES * held_out["tune"] + _TESTING_PASSES * held_out["test"]
    rounding, screened = spec.hidden / 2 + _ROUNDING, bool(shortlists(spec))
    # Half the tokens are scored: by the float head, by the one being tried, and by its screen.
    total = head * (checked / 2 * (2 + screened) + rounding * (1 + screened))
    total += (tokens + checked) * sum(matrix_weights(layer.tensors()) for layer in spec.encoder)
    for layer in spec.decoder:
        used = sum(block.read_bytes(matrix_weights, 0) for block in layer.blocks)
        total += (tokens + checked) * used
        if is_calibrated(weights):  # in two formats, if mixed
            total += (1 + (weights == "mixed")) * rounding * matrix_weights(layer.tensors())
            total += 3.3 * min(tokens, SENSITIVITY_TOKENS) * used
        if ffn := layer.ffn:
            total += 2 * min(tokens, _RANKED_TOKENS) * ffn.hidden * ffn.routed_neurons
        if ffn and ffn.exact_zeros:  # an SVD, then six epochs forwards and backwards at each width
            total += 2.5 * ffn.neurons * ffn.hidden**2
            total += tokens * (32 * predictor_weights(ffn, ffn.routed_neurons) + used)
    return total


@cache
def _multiplications_per_second() -> float:
    matrix, seconds = np.ones((1536, 1536), np.float32), []
    for _ in range(4):
        start = time.perf_counter()
        matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return len(matrix) ** 3 / min(seconds)


def memory_bytes(spec: ModelSpec, weights: Weights) -> int:
    """At the peak. The system may take back a bundle's pages, so a small model's do not count."""
    head = 4 * spec.vocabulary * spec.hidden * (not streams_table(spec.vocabulary, spec.hidden))
    copies = bool(shortlists(spec)) + (weights == "mixed")
    shared, logits = _held_bytes(spec, SHARED), 3 * 4 * 512 * spec.vocabulary
    peaks = [shared + stored_bytes(SHARED, spec.tensors(SHARED), weights) + copies * head]
    for part in {spec.layer(part): part for part in spec.decoder_parts}.values():
        ffn, held = spec.layer(part).ffn, _held_bytes(spec, part)
        stored = stored_bytes(part, spec.tensors(part), weights)
        states = 8 * 4 * SHARD_TOKENS * spec.hidden
        peaks += [shared + copies * head + max(held + states, logits), held + 3 * stored // 2]
        if ffn:
            peaks.append(held + _fitting_bytes(ffn))
        if ffn and streams_experts(ffn):
            peaks.append(shared + logits // 2 + MOST_MAPPED + stored // 2)
    return _LIBRARY_BYTES + max(peaks)


def _held_bytes(spec: ModelSpec, part: str) -> int:
    """Of what is not streamed."""
    shapes, ffn = spec.tensors(part), None if part == SHARED else spec.layer(part).ffn
    streamed = set(ffn.rows(0)) if ffn and streams_experts(ffn) else set()
    streamed |= {
        n for n in shapes.keys() & {EMBEDDING, HEAD, LAYER_TABLE} if streams_table(*shapes[n])
    }
    return 4 * matrix_weights({name: shapes[name] for name in shapes.keys() - streamed})


def _fitting_bytes(ffn: FeedForwardSpec) -> int:
    """Tables of tokens by neurons; or some of them, beside a predictor and its optimiser."""
    table, predictor = 4 * 2048 * ffn.routed_neurons, 4 * predictor_weights(ffn, ffn.neurons)
    return max(_RANKING_TABLES * table, _RANKING_TABLES // 3 * table + 6 * predictor)
