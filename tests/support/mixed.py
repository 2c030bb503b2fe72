"""A tiny random model whose layers differ in every way that a spec allows."""

import numpy as np
from hotcold.runtime.model.arranging import arrange
from hotcold.runtime.model.blocks import (
    ROUTER,
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    NormSpec,
    RotarySpec,
)
from hotcold.runtime.model.formats import encode
from hotcold.runtime.model.selector import (
    CONTRIBUTION_THRESHOLDS,
    ROUTING_THRESHOLDS,
    THRESHOLDS,
    Selector,
)
from hotcold.runtime.model.shortcuts import NO_SHORTCUTS, Shortcuts
from hotcold.runtime.model.spec import LayerSpec, ModelSpec
from hotcold.runtime.model.weights import Matrix

HIDDEN = 64
RMS, LAYER = NormSpec(kind="rms", epsilon=1e-5), NormSpec(kind="layer", epsilon=1e-4)


def attention(heads, kv_heads, head_size, norm=RMS, **more):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    return AttentionSpec(hidden=HIDDEN, norm=norm, scale=head_size**-0.5, **sizes, **more)


def ffn(neurons, activation, gated=True, norm=RMS, **more):
    return FeedForwardSpec(
        hidden=HIDDEN, norm=norm, neurons=neurons, activation=activation, gated=gated, **more
    )


def layer(*blocks, parallel=False):
    return LayerSpec(blocks=blocks, parallel=parallel)


SPEC = ModelSpec(
    vocabulary=96,
    hidden=HIDDEN,
    max_context=1024,
    tied_head=False,
    embedding_scale=3.0,
    logit_scale=0.5,
    final_norm=RMS,
    decoder=(
        layer(attention(4, 2, 16, rotary=RotarySpec(size=16)), ffn(96, "silu")),
        layer(
            attention(3, 1, 32, window=5, rotary=RotarySpec(size=8, theta=50), head_norms=True),
            ffn(
                6 * 32,
                "relu",
                experts=ExpertsSpec(count=6, routed=3, shared=1, weighting="normalized-softmax"),
            ),
        ),
        layer(attention(2, 2, 16, LAYER, window=40, qkv_bias=True, output_bias=True)),
        layer(ffn(160, "relu", gated=False, norm=LAYER, bias=True)),
        layer(attention(8, 4, 16), ffn(32, "gelu_tanh"), parallel=True),
        layer(
            attention(2, 1, 16, post_norm=True),
            ffn(4 * 64, "relu2", experts=ExpertsSpec(count=4, routed=1, weighting="softmax")),
        ),
    ),
)
SELECTORS = (
    Selector(kind="contribution"),
    Selector(kind="predicted", width=32),
    Selector(kind="predicted", width=64),
    Selector(kind="dense"),
    Selector(kind="contribution"),
)
_PROJECTIONS = (
    "0/attention.qkv",
    "1/attention.output",
    "2/attention.qkv",
    "2/attention.output",
    "4/attention.output",
    "5/attention.qkv",
)
SHORTCUTS = Shortcuts(
    shortlist=12, screen_scale=4.0, coarse=[f"decoder.{name}" for name in _PROJECTIONS]
)


def mixed_parts(format="f16", seed=0, shortcuts=NO_SHORTCUTS):
    rng = np.random.default_rng(seed)

    def tensor(name, shape):
        values = rng.standard_normal(shape).astype(np.float32)
        if name.endswith(".weight"):
            return Matrix(encode(values / shape[1] ** 0.5, format), format, shape[1])
        if name in (THRESHOLDS, CONTRIBUTION_THRESHOLDS):
            return 0.05 * abs(values)
        if name == ROUTING_THRESHOLDS:
            return np.linspace(0.3, 0.99, *shape, dtype=np.float32)
        return values if name == ROUTER else name.endswith(".gain") + 0.2 * values

    shapes = {part: SPEC.tensors(part) for part in SPEC.parts}
    for part, selector in zip(SPEC.ffn_parts, SELECTORS, strict=True):
        neurons = SPEC.ffn(part).neurons
        shapes[part] |= selector.thresholds(neurons) | selector.predictor(HIDDEN, neurons)
        shapes[part] |= selector.routing(SPEC.ffn(part))
    parts = {part: {n: tensor(n, size) for n, size in own.items()} for part, own in shapes.items()}
    for part, tensors in parts.items():
        tensors |= {n: tensor(n, size) for n, size in shortcuts.tensors(SPEC, part).items()}
    return parts


def mixed_model(format="f16", seed=0, shortcuts=NO_SHORTCUTS):
    """Its `ModelWeights`. The shortcuts' copies are random too, so using the wrong one shows."""
    return arrange(SPEC, mixed_parts(format, seed, shortcuts), SELECTORS, shortcuts)
