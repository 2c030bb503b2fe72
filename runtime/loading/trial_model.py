"""The small synthetic model on which a GPU is compared with the CPU, and the pass that it makes.

A sound GPU differs by rounding, so nothing here may turn on a close decision: a neuron is selected
only if its gate is positive, and a token's embedding says plainly which expert it avoids.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from ..model.arranging import arrange
from ..model.batch import Batch
from ..model.blocks import (
    GATE,
    ROUTER,
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    NormSpec,
    RotarySpec,
)
from ..model.formats import Format, encode
from ..model.forward import Model
from ..model.mixers import Mamba2Spec
from ..model.selector import FEATURES, SCORES, Selector
from ..model.spec import EMBEDDING, SHARED, LayerSpec, ModelSpec
from ..model.weights import Matrix, ModelWeights, Tensors
from ..placement.layout import Layout

CONTEXT, SEQUENCES, NEURONS = 256, 3, 192
_HIDDEN, _VOCABULARY, _EXPERTS = 128, 96, 3
_PROMPTS = (200, 7, 1)  # the first is longer than a chunk of the plain path
_NORM = NormSpec(kind="rms", epsilon=1e-5)


def _layer(
    heads: int, head_size: int, window: int = 0, experts: ExpertsSpec | None = None
) -> LayerSpec:
    attention = AttentionSpec(
        hidden=_HIDDEN,
        norm=_NORM,
        heads=heads,
        kv_heads=1,
        head_size=head_size,
        scale=1.5 * head_size**-0.5,  # so that a few positions stand out, and their keys matter
        window=window,
        head_norms=bool(window),
        rotary=RotarySpec(size=head_size),
    )
    ffn = FeedForwardSpec(
        hidden=_HIDDEN, norm=_NORM, neurons=NEURONS, activation="relu", gated=True, experts=experts
    )
    return LayerSpec(blocks=(attention, ffn))


_MIXER = Mamba2Spec(
    hidden=_HIDDEN, norm=_NORM, taps=4, heads=2, groups=1, key_size=16, value_size=32
)
_SPEC = ModelSpec(
    vocabulary=_VOCABULARY,
    hidden=_HIDDEN,
    max_context=CONTEXT,
    tied_head=False,
    final_norm=_NORM,
    decoder=(
        _layer(2, 128),
        _layer(2, 64, window=40),
        _layer(
            1, 64, experts=ExpertsSpec(count=_EXPERTS, routed=2, weighting="normalized-softmax")
        ),
        LayerSpec(blocks=(_MIXER,)),
    ),
)
_SELECTORS = [Selector(kind="predicted", width=NEURONS)] * 2 + [Selector(kind="dense")]
# For each part, of its FFN and of its other matrices.
_FORMATS: dict[str, tuple[Format, Format]] = {
    SHARED: ("q8_0", "q8_0"),
    "decoder.0": ("nl4", "q4_0"),
    "decoder.1": ("q4_0", "nl4"),
    "decoder.2": ("q8_0", "f16"),
    "decoder.3": ("q8_0", "q8_0"),
}


def layout() -> Layout:
    return replace(Layout.dense(_SPEC), selectors=_SELECTORS)


@lru_cache
def weights(quantized: bool) -> ModelWeights:
    """In several formats with an 8-bit cache, or else all in float16."""
    random, parts = np.random.default_rng(0), dict[str, Tensors]()
    for part in _SPEC.parts:
        formats = _FORMATS[part] if quantized else ("f16", "f16")
        values = {name: _values(name, shape, random) for name, shape in _SPEC.tensors(part).items()}
        if part in _SPEC.ffn_parts[:2]:
            values |= _predictor(values[GATE])
        parts[part] = {
            name: _stored(name, own, formats[not name.startswith("ffn.")])
            for name, own in values.items()
        }
    return arrange(_SPEC.with_kv("q8_0" if quantized else "f16"), parts, _SELECTORS)


def _values(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    values = random.standard_normal(shape, np.float32)
    if name == EMBEDDING:
        values[np.arange(_VOCABULARY), np.arange(_VOCABULARY) % _EXPERTS] = -16
        return values
    if name == ROUTER:
        return np.eye(_EXPERTS, _HIDDEN, dtype=np.float32)
    if name == "mixer.convolution":
        return values / 2
    return values / shape[1] ** 0.5 if name.endswith(".weight") else 1 + 0.1 * values


def _predictor(gate: np.ndarray) -> dict[str, np.ndarray]:
    """Its scores are the gates, but it never selects a third of the neurons."""
    return {
        f"{FEATURES}.weight": gate,
        f"{SCORES}.weight": np.eye(NEURONS, dtype=np.float32),
        f"{SCORES}.bias": np.where(np.arange(NEURONS) % 3, -0.01, -100).astype(np.float32),
    }


def _stored(name: str, values: np.ndarray, format: Format) -> Matrix | np.ndarray:
    if not name.endswith(".weight"):
        return values
    if name.startswith(SCORES) and format != "f16":
        format = "q8_0"  # which has an exact zero
    return Matrix(encode(values, format), format, values.shape[1])


def run(model: Model) -> dict[str, np.ndarray]:
    """The logits of each stage, by what it is."""
    random = np.random.default_rng(1)

    def tokens(count: int) -> list[int]:
        return random.integers(_VOCABULARY, size=count).tolist()

    caches, logits = [model.new_cache() for _ in range(SEQUENCES)], {}
    for cache, length in zip(caches, _PROMPTS, strict=True):
        logits[f"a prompt of {length}"] = model.prefill(cache, tokens(length))[None].copy()
    steps = [model.decode(caches[0], token).copy() for token in tokens(4)]
    logits["decoding"] = np.array(steps)
    batches = {
        "a batch": ({cache: tokens(1) for cache in caches}, False),
        "a dense batch with a draft": ({caches[0]: tokens(2), caches[1]: tokens(1)}, True),
    }
    for name, (appended, dense) in batches.items():
        logits[name] = model.forward(Batch.decode(appended, dense)).copy()
    return logits
