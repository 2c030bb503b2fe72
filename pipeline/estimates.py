"""The text and the disk space that preparing a model takes, from its spec alone."""

from math import ceil, prod
from typing import Any

import numpy as np

from ..predictors.prices import LARGEST_PREDICTOR
from ..runtime.model.blocks import FeedForwardSpec, Shapes
from ..runtime.model.formats import BLOCK, BLOCK_BYTES, UNEVEN_LEVELS, row_bytes
from ..runtime.model.precision import NOTHING_NARROWED, Mix, Weights, as_stored, default_weights
from ..runtime.model.shortcuts import Shortcuts, projections
from ..runtime.model.spec import HEAD, SHARED, ModelSpec
from ..runtime.placement.layout import stored_bytes
from ..runtime.system.errors import HotcoldError

FEWEST_TOKENS = 64
SCORED_TOKENS = 4096  # positions that `eval` and `bench` score
# Behind a bundle's own figure: positions in windows, or of an encoder-decoder's short outputs
_TESTED, _TESTED_OUTPUTS = 1536, 2048
TUNING_PROMPT = 3 / 32  # of a window. Each pass computes it, but only the rest is scored.
SENSITIVITY_TOKENS = 8192
FITTING_SHARDS = 64  # the most that a predictor is fitted on
LARGEST_HELD = 2**30  # bytes of float32: a layer's experts or a table beyond that is streamed
MOST_MAPPED = 15 * 10**8  # of such a model's bundle, while it is scored
_SHORTLISTS, _NARROWEST_COARSE = (256, 1024, 4096), 768
_FEWEST_TUNED = 1024  # positions, unless less text is asked for than any default has


def check_tokens(tokens: int | None) -> int | None:
    if tokens is not None and tokens < FEWEST_TOKENS:
        raise HotcoldError(
            f"{tokens} tokens are too few to trace. Ask for {FEWEST_TOKENS} or more."
        )
    return tokens


def streams_experts(ffn: FeedForwardSpec) -> bool:
    return bool(ffn.experts) and 4 * matrix_weights(ffn.rows(ffn.neurons)) > LARGEST_HELD


def streams_table(tokens: int, width: int) -> bool:
    return 4 * tokens * width > LARGEST_HELD


def selection_frequencies(neurons: int, mean: float) -> np.ndarray:
    """As in a sparse 7B: proportional to (rank + 300)^-0.8, and capped at 0.98."""
    law = (np.arange(neurons) + 300.0) ** -0.8
    for _ in range(50):
        law *= mean / np.minimum(law, 0.98).mean()
    return np.minimum(law, 0.98).astype(np.float32)


def default_tokens(spec: ModelSpec, on_gpu: bool = False, own_text: bool = False) -> int:
    """Predictors need many. Without them few will do, which counts where passes are slow."""
    if any(ffn.exact_zeros for ffn in spec.ffns):
        return 64_000 if on_gpu and own_text else 16_000
    return 4096 if spec.parameters >= 1e9 and not (on_gpu or spec.has_experts) else 12_288


def writes_replies(spec: ModelSpec) -> bool:
    """Whether it is small enough to answer the built-in prompts itself."""
    return spec.parameters < 400e6


def held_out_tokens(spec: ModelSpec, tokens: int) -> dict[str, int]:
    """Beside so many to fit on. Without an encoder, some are prompts and not scored."""
    tuned = min(SCORED_TOKENS, max(tokens // 8, _FEWEST_TUNED * (tokens >= 4 * _FEWEST_TUNED)))
    if spec.has_encoder:
        return {"test": _TESTED_OUTPUTS, "tune": tuned}
    return {"test": 2 * _TESTED, "tune": ceil(tuned / (1 - TUNING_PROMPT))}


def default_max_kl(spec: ModelSpec) -> float:
    return 0.01 if spec.exact_zeros else 0.05


def shortlists(spec: ModelSpec) -> list[int]:
    """The lengths worth trying for a screened head."""
    return [length for length in _SHORTLISTS if 8 * length <= spec.vocabulary]


def coarse_candidates(spec: ModelSpec) -> list[str]:
    """The projections that may get four-bit copies. Narrow ones mostly stay in the CPU's cache."""
    if default_weights(spec) != "q8_0" or spec.hidden < _NARROWEST_COARSE:
        return []
    return [f"{part}/{name}" for part in spec.decoder_parts for name in projections(spec, part)]


def is_calibrated(weights: Weights) -> bool:
    """Whether its quantisation is. At eight bits there is nothing to gain."""
    return weights in ("q4_0", "mixed", *UNEVEN_LEVELS)


def checkpoint_bytes(spec: ModelSpec, config: dict[str, Any]) -> int:
    sections = config, config.get("text_config") or {}
    stated = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return spec.parameters * (2 if "16" in str(next(filter(None, stated), "float32")) else 4)


def trace_bytes(spec: ModelSpec, tokens: int) -> int:
    def for_a_token(ffn: FeedForwardSpec) -> int:
        active = 2 * ffn.routed_neurons // 3 if ffn.exact_zeros else 0  # if a third of them are
        return 2 * ffn.hidden + active + (8 * ffn.experts.routed if ffn.experts else 0)

    return tokens * sum(map(for_a_token, spec.ffns))


def predictor_bytes(spec: ModelSpec, tokens: int) -> int:
    """Each FFN's three widths and a copy of the widest, as floats; and one FFN's examples."""
    example = max((4 * ffn.hidden + 2 * ffn.routed_neurons) * ffn.exact_zeros for ffn in spec.ffns)
    return 11 * sum(predictor_weights(ffn, ffn.neurons) for ffn in spec.ffns) + tokens * example


def sensitivity_bytes(spec: ModelSpec, tokens: int) -> int:
    """At its peak: the layers' inputs give way to their Hessians."""
    hessians = max(  # half of each, in float32
        sum(
            2 * shape[1] ** 2 for name, shape in layer.tensors().items() if name.endswith(".weight")
        )
        for layer in spec.decoder
    )
    inputs = 4 * min(tokens, SENSITIVITY_TOKENS) * spec.hidden
    return (len(spec.decoder) + 2) * max(hessians, inputs)


def work_bytes(spec: ModelSpec, tokens: int, weights: Weights) -> int:
    size = trace_bytes(spec, tokens) + predictor_bytes(spec, tokens)
    size += 4 * spec.hidden**2  # the head's Hessian
    size += 4 * _TESTED * spec.hidden * (4 + len(spec.ffns) * (not spec.has_encoder))  # references
    size += _screen_bytes(spec) + _coarse_bytes(spec, "q8_0")
    if weights in ("q8_0", "mxfp4"):  # only its head is calibrated, and kept
        size += spec.vocabulary * row_bytes(spec.hidden, "q8_0")
    if is_calibrated(weights):  # whose quantised matrices are kept, in two formats if mixed
        formats = NOTHING_NARROWED.formats if weights == "mixed" else [weights]
        quantized = spec.parameters * sum(BLOCK_BYTES[format] for format in formats) // BLOCK
        size += sensitivity_bytes(spec, tokens) + quantized
    return size


def bundle_bytes(spec: ModelSpec, weights: Weights, dense: bool = False) -> int:
    """At most."""
    stored = as_stored(spec, weights, Mix(frozenset({f"{SHARED}/{HEAD}"})))
    size = sum(stored_bytes(part, stored.tensors(part), weights) for part in stored.parts)
    if dense:
        return size
    size += _screen_bytes(spec) * (weights not in UNEVEN_LEVELS) + _coarse_bytes(spec, weights)
    return size + sum(predictor_weights(ffn, ffn.neurons) for ffn in spec.ffns)


def _coarse_bytes(spec: ModelSpec, weights: Weights) -> int:
    every = Shortcuts(coarse=coarse_candidates(spec)).at(weights)
    return sum(
        stored_bytes(part, every.tensors(spec, part), weights) for part in spec.decoder_parts
    )


def _screen_bytes(spec: ModelSpec) -> int:
    return spec.vocabulary * row_bytes(spec.hidden, "q3") if shortlists(spec) else 0


def matrix_weights(shapes: Shapes) -> int:
    return sum(prod(shape) for shape in shapes.values() if len(shape) == 2)


def predictor_weights(ffn: FeedForwardSpec, neurons: int) -> int:
    """The widest one's, with the rows of so many neurons."""
    widths = (ffn.hidden // fraction for fraction in (4, 8, 16) if ffn.exact_zeros)
    return next((w for w in widths if w * ffn.neurons <= LARGEST_PREDICTOR), 0) * (
        ffn.hidden + neurons
    )
