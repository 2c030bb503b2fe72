"""Arcee, Nemotron (and Minitron) and Persimmon: a squared ReLU, and no up matrix."""

from dataclasses import replace
from functools import partial

from ....runtime.model.blocks import NormSpec
from .family import Config, Description, gains_from_zero, ungroup_qkv
from .llama import like_llama, optional_biases

_squared = partial(like_llama, gated=False, default_activation="relu2", default_context=4096)


def arcee(config: Config) -> Description:
    config.assume(rms_norm_eps=1e-5)
    return _squared(config, **optional_biases(config))


def nemotron(config: Config) -> Description:
    description = _squared(
        config,
        default_head_size=config.get("kv_channels", None),
        rotary_share=0.5,
        norm=NormSpec(kind="layer", epsilon=config.get("norm_eps|layer_norm_eps", 1e-5)),
        **optional_biases(config),
    )
    return gains_from_zero(description)


def persimmon(config: Config) -> Description:
    description = _squared(
        config,
        default_context=16_384,
        rotary_share=0.5,
        norm=NormSpec(kind="layer", epsilon=config.get("layer_norm_eps", 1e-5)),
        head_norms=config.get("qk_layernorm", True),
        qkv_bias=True,
        output_bias=True,
        ffn_bias=True,
        names={
            "attention.qkv": "layers.{}.self_attn.query_key_value",
            "attention.query_norm": "layers.{}.self_attn.q_layernorm",
            "attention.key_norm": "layers.{}.self_attn.k_layernorm",
            "attention.output": "layers.{}.self_attn.dense",
            "ffn.0.gate": "layers.{}.mlp.dense_h_to_4h",
            "ffn.0.down": "layers.{}.mlp.dense_4h_to_h",
        },
    )
    description.names["shared"]["decoder.norm"] = "final_layernorm"
    return replace(description, convert=ungroup_qkv(description.spec.attentions[0]))


FAMILIES = {"arcee": arcee, "nemotron": nemotron, "persimmon": persimmon}
