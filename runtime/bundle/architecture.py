"""Version 1's description of a model: one flat record, for layers that are all alike.

It is frozen. Checkpoints' identities hash its encoding, and commands report it as `architecture`.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from ..model.blocks import (
    Activation,
    AttentionSpec,
    Count,
    CrossAttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    NormSpec,
    Positive,
    RotarySpec,
    Size,
    Weighting,
)
from ..model.spec import MOST_LAYERS, LayerSpec, ModelSpec
from ..system.files import Record

Depth = Annotated[int, Meta(ge=0, le=MOST_LAYERS)]


class Experts(Record, frozen=True, kw_only=True):
    count: Size
    routed: Size
    weighting: Weighting
    early: bool = False


class Architecture(Record, frozen=True, kw_only=True):
    vocabulary: Size
    hidden: Size
    layers: Depth
    encoder_layers: Depth = 0
    max_context: Size
    norm: Literal["rms", "layer"]
    norm_epsilon: Positive
    blocks: Literal["pre-norm", "parallel", "post-norm"] = "pre-norm"
    final_norm: bool = True
    positions: Literal["rotary", "learned", "relative"]
    rope_theta: Positive = 10_000.0
    rope_size: Size | None = None
    rope_stretch: tuple[Positive, ...] = ()
    rope_gain: Positive = 1.0
    unrotated_layers: tuple[Depth, ...] = ()
    max_distance: Size = 1
    heads: Size
    kv_heads: Size
    head_size: Size
    attention_scale: Positive
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False
    windows: tuple[Count, ...] = ()
    neurons: Size
    experts: Experts | None = None
    activation: Activation
    activation_threshold: Annotated[float, Meta(ge=0)] = 0.0
    gated: bool
    ffn_bias: bool = False
    tied_head: bool
    logit_scale: Positive = 1.0


def expand(flat: Architecture) -> ModelSpec:
    if len(flat.windows) not in (0, flat.layers):
        raise ValueError(f"{len(flat.windows)} attention windows for {flat.layers} layers")
    norm = NormSpec(kind=flat.norm, epsilon=flat.norm_epsilon)
    block: dict[str, Any] = {"hidden": flat.hidden, "norm": norm}
    block["post_norm"] = flat.blocks == "post-norm"
    shared = ("heads", "kv_heads", "head_size", "qkv_bias", "output_bias", "head_norms")
    heads: dict[str, Any] = {name: getattr(flat, name) for name in shared}
    heads |= block | {"scale": flat.attention_scale}
    rotary = None
    if flat.positions == "rotary":
        size, stretch = flat.rope_size or flat.head_size, flat.rope_stretch
        rotary = RotarySpec(size=size, theta=flat.rope_theta, stretch=stretch, gain=flat.rope_gain)
    reach = flat.max_distance if flat.positions == "relative" else 0
    attention = AttentionSpec(**heads, rotary=rotary, max_distance=reach)
    cross_attention = (CrossAttentionSpec(**heads),) if flat.encoder_layers else ()
    ffn = FeedForwardSpec(
        **block,
        neurons=flat.neurons,
        activation=flat.activation,
        activation_threshold=flat.activation_threshold,
        gated=flat.gated,
        bias=flat.ffn_bias,
        experts=ExpertsSpec(**msgspec.structs.asdict(flat.experts)) if flat.experts else None,
    )

    def decoder_layer(index: int) -> LayerSpec:
        window = flat.windows[index] if flat.windows else 0
        own = replace(
            attention, window=window, rotary=None if index in flat.unrotated_layers else rotary
        )
        return LayerSpec(blocks=(own, *cross_attention, ffn), parallel=flat.blocks == "parallel")

    return ModelSpec(
        vocabulary=flat.vocabulary,
        hidden=flat.hidden,
        max_context=flat.max_context,
        tied_head=flat.tied_head,
        logit_scale=flat.logit_scale,
        learned_positions=flat.positions == "learned",
        final_norm=norm if flat.final_norm else None,
        encoder=(LayerSpec(blocks=(replace(attention, causal=False), ffn)),) * flat.encoder_layers,
        decoder=tuple(map(decoder_layer, range(flat.layers))),
    )


def summarize(spec: ModelSpec) -> Architecture:
    """Where layers differ in more than window and RoPE: the first attention, the widest FFN."""
    attentions = [layer.attention for layer in spec.decoder]
    attention, ffn = next(filter(None, attentions)), max(spec.ffns, key=lambda ffn: ffn.neurons)
    rotary = next((each.rotary for each in attentions if each and each.rotary), None)
    windows = tuple(each.window if each else 0 for each in attentions)
    positions: dict[str, Any]
    if spec.learned_positions:
        positions = {"positions": "learned"}
    elif attention.max_distance:
        positions = {"positions": "relative", "max_distance": attention.max_distance}
    else:
        plain = tuple(i for i, each in enumerate(attentions) if not (each and each.rotary))
        positions = {"positions": "rotary", "unrotated_layers": plain}
    if rotary:
        positions |= {"rope_theta": rotary.theta, "rope_stretch": rotary.stretch}
        positions["rope_gain"] = rotary.gain
        positions["rope_size"] = None if rotary.size == attention.head_size else rotary.size
    experts, parallel = ffn.experts, spec.decoder[0].parallel
    return Architecture(
        vocabulary=spec.vocabulary,
        hidden=spec.hidden,
        layers=len(spec.decoder),
        encoder_layers=len(spec.encoder),
        max_context=spec.max_context,
        norm=attention.norm.kind,
        norm_epsilon=attention.norm.epsilon,
        blocks="parallel" if parallel else "post-norm" if attention.post_norm else "pre-norm",
        final_norm=spec.final_norm is not None,
        **positions,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        attention_scale=attention.scale,
        qkv_bias=attention.qkv_bias,
        output_bias=attention.output_bias,
        head_norms=attention.head_norms,
        windows=windows if any(windows) else (),
        neurons=ffn.neurons,
        experts=msgspec.convert(experts, Experts | None, from_attributes=True),
        activation=ffn.activation,
        activation_threshold=ffn.activation_threshold,
        gated=ffn.gated,
        ffn_bias=ffn.bias,
        tied_head=spec.tied_head,
        logit_scale=spec.logit_scale,
    )


def for_hashing(spec: ModelSpec, **stated: Any) -> Architecture | ModelSpec:
    """The flat record if that says all, with any fields that version 1 `stated` otherwise."""
    flat = summarize(spec)
    try:
        return replace(flat, **stated) if expand(flat) == spec else spec
    except ValueError:  # its first attention and its widest FFN do not make a model together
        return spec


def with_spec(fields: dict[str, Any]) -> dict[str, Any]:
    """A version 1 manifest's or work folder's fields, as version 2 has them."""
    spec = expand(msgspec.convert(fields.get("architecture"), Architecture))
    return fields | {"architecture": summarize(spec), "spec": spec}
