"""Gemma 2 and 3, and what Gemma 4 takes from them. Each block's result is normalised."""

from dataclasses import replace
from typing import Any

import msgspec

from ....runtime.model.blocks import RotarySpec
from .family import Config, Description, gains_from_zero
from .llama import like_llama
from .rope import rotary, rotary_of_kind
from .windows import FULL, SLIDING, every, layer_kinds, layer_windows

_SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}


def gemma2(config: Config) -> Description:
    config.assume(vocab_size=256_000, **_SIZES)
    config.ignore("sliding_window_size")  # stated twice
    model = like_gemma(
        config,
        rotary(config, config.get("head_dim"), 8192),
        config.nullable("final_logit_softcapping", 30.0),
        scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        score_cap=config.nullable("attn_logit_softcapping", 50.0) or 0,
    )
    windows = layer_windows(config, every(2, config), 4096)
    return gains_from_zero(model.changed("attention", window=windows))


def gemma3(config: Config) -> Description:
    config.assume(vocab_size=262_208, **_SIZES)
    config.require("attn_logit_softcapping", 0)
    size, context = config.get("head_dim"), config.get("max_position_embeddings", 131_072)
    thetas = {FULL: config.get("rope_theta", 1e6), SLIDING: config.get("rope_local_base_freq", 1e4)}
    ropes = {kind: rotary_of_kind(config, kind, size, theta) for kind, theta in thetas.items()}
    model = like_gemma(
        config,
        (ropes[FULL], context),
        config.get("final_logit_softcapping", 0),
        scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        head_norms=True,
    )
    kinds = layer_kinds(config, every(config.get("sliding_window_pattern", 6), config))
    windows, rotaries = layer_windows(config, kinds, 4096), [ropes[kind] for kind in kinds]
    return gains_from_zero(model.changed("attention", window=windows, rotary=rotaries))


def like_gemma(
    config: Config, rope: tuple[RotarySpec, int], logit_cap: float | None, **attention: Any
) -> Description:
    if (sees_ahead := config.get("use_bidirectional_attention", False)) not in (False, "vision"):
        config.refuse("use_bidirectional_attention", sees_ahead)
    config.assume(tie_word_embeddings=True)
    config.ignore("hidden_act")
    bias = config.get("attention_bias", False)
    model = like_llama(
        config,
        activation_key="hidden_activation",
        default_activation="gelu_pytorch_tanh",
        rope=rope,
        qkv_bias=bias,
        output_bias=bias,
        output_norm=True,
        names={
            "attention.output_norm": "layers.{}.post_attention_layernorm",
            "ffn.norm": "layers.{}.pre_feedforward_layernorm",
            "ffn.output_norm": "layers.{}.post_feedforward_layernorm",
        },
        **attention,
    ).changed("ffn", output_norm=True)
    scale = model.spec.hidden**0.5
    spec = msgspec.structs.replace(model.spec, embedding_scale=scale, logit_cap=logit_cap or 0)
    return replace(model, spec=spec, needs_bos=True)


FAMILIES = {"gemma2": gemma2, "gemma3_text": gemma3}
