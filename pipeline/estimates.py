"""The disk space and the work that preparing a model takes, from its architecture alone."""

from math import prod
from typing import Any

import numpy as np

from ..runtime.architecture import Architecture
from ..runtime.errors import HotcoldError
from ..runtime.manifest import HEAD, Weights, as_stored
from ..runtime.model.formats import row_bytes
from ..runtime.placement import stored_bytes

FEWEST_TOKENS = 64
SCORED_TOKENS = 4096  # positions behind a quality figure
SENSITIVITY_TOKENS = 8192
FITTING_SHARDS = 64  # the most that a predictor is fitted on
_RANKED_TOKENS, _TUNING_PASSES = 10_000, 5  # typically


def check_tokens(tokens: int | None) -> int | None:
    if tokens is not None and tokens < FEWEST_TOKENS:
        raise HotcoldError(
            f"{tokens} tokens are too few to trace. Ask for {FEWEST_TOKENS} or more."
        )
    return tokens


def selection_frequencies(neurons: int, mean: float) -> np.ndarray:
    """As in a sparse 7B: proportional to (rank + 300)^-0.8, and capped at 0.98."""
    law = (np.arange(neurons) + 300.0) ** -0.8
    for _ in range(50):
        law *= mean / np.minimum(law, 0.98).mean()
    return np.minimum(law, 0.98).astype(np.float32)


def default_tokens(model: Architecture, on_gpu: bool = False, own_text: bool = False) -> int:
    """Predictors need many. Without them few will do, which counts where passes are slow."""
    if model.exact_zeros:
        return 64_000 if on_gpu and own_text else 16_000
    return 4096 if model.parameters >= 1e9 and not (on_gpu or model.experts) else 12_288


def default_max_kl(model: Architecture) -> float:
    return 0.01 if model.exact_zeros else 0.05


def is_calibrated(weights: Weights) -> bool:
    """Whether its rounding is. At eight bits there is nothing to gain."""
    return weights in ("q4_0", "mixed")


def checkpoint_bytes(model: Architecture, config: dict[str, Any]) -> int:
    stated = config.get("dtype") or config.get("torch_dtype") or "float32"
    return model.parameters * (2 if "16" in str(stated) else 4)


def trace_bytes(model: Architecture, tokens: int) -> int:
    active = 2 * model.routed_neurons // 3 if model.exact_zeros else 0  # if a third of them fire
    routes = 8 * model.experts.routed if model.experts else 0
    return model.layers * tokens * (2 * model.hidden + active + routes)


def predictor_bytes(model: Architecture, tokens: int) -> int:
    """Each layer's three widths and a copy of the widest, as floats; and one layer's examples."""
    examples = tokens * (4 * model.hidden + 2 * model.routed_neurons) * model.exact_zeros
    return 4 * model.layers * _predictor_weights(model, model.neurons) * 11 // 4 + examples


def sensitivity_bytes(model: Architecture, tokens: int) -> int:
    """At its peak: the layers' inputs give way to their moments."""
    moments = 2 * (3 * model.hidden**2 + (model.heads * model.head_size) ** 2)
    return (model.layers + 2) * max(moments, 4 * min(tokens, SENSITIVITY_TOKENS) * model.hidden)


def work_bytes(model: Architecture, tokens: int, weights: Weights) -> int:
    size = trace_bytes(model, tokens) + predictor_bytes(model, tokens)
    size += 4 * model.hidden**2  # the head's moment
    if weights == "q8_0":  # only its head is rounded with care, and kept
        size += model.vocabulary * row_bytes(model.hidden, weights)
    if is_calibrated(weights):  # whose rounded matrices are kept, in two formats if mixed
        rounded = model.parameters * (31 if weights == "mixed" else 18) // 32
        size += sensitivity_bytes(model, tokens) + rounded
    return size


def bundle_bytes(model: Architecture, weights: Weights, dense: bool = False) -> int:
    """At most."""
    stored = as_stored(model, {f"shared/{HEAD}"} if weights == "mixed" else ())
    size = sum(stored_bytes(part, stored.shapes(part), weights) for part in stored.parts)
    return size + (0 if dense else model.layers * _predictor_weights(model, model.neurons))


def multiplications(model: Architecture, tokens: int, weights: Weights) -> float:
    """In float, over all the stages."""
    shapes = model.shapes(model.decoder_parts[0]).values()
    layer = sum(prod(shape) for shape in shapes if len(shape) == 2)
    layer -= (model.parameters - model.active_parameters) // model.layers
    tuning, testing = (2 * min(SCORED_TOKENS, tokens // share) for share in (8, 3))
    total: float = (tokens + _TUNING_PASSES * tuning + testing) * model.active_parameters
    total += 2 * min(tokens, _RANKED_TOKENS) * model.layers * model.hidden * model.routed_neurons
    if is_calibrated(weights):
        total += 3.3 * min(tokens, SENSITIVITY_TOKENS) * model.layers * layer
        total += 2 * model.hidden * model.parameters
    if model.exact_zeros:  # six epochs, forwards and backwards, for each width
        total += (
            tokens * model.layers * (32 * _predictor_weights(model, model.routed_neurons) + layer)
        )
    return total


def _predictor_weights(model: Architecture, neurons: int) -> int:
    return model.hidden // 4 * (model.hidden + neurons) if model.exact_zeros else 0
