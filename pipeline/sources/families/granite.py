"""Granite: Llama, with constants on its embeddings, attention scores, branches and logits."""

from dataclasses import replace
from typing import Any

import msgspec

from ....runtime.model.blocks import DOWN, Positive
from .family import Config, Description
from .llama import like_llama

_BRANCH_ENDS = ("attention.output.weight", "attention.output.bias", DOWN, "ffn.0.down.bias")
_MIXER_ENDS = ("mixer.output.weight", "mixer.output.bias")


def granite(config: Config) -> Description:
    return like_granite(config, ffn_bias=config.get("mlp_bias", False))


def like_granite(config: Config, has_mixers: bool = False, **options: Any) -> Description:
    bias, scale = config.get("attention_bias", False), config.get("attention_multiplier", 1)
    llama = like_llama(config, qkv_bias=bias, output_bias=bias, scale=scale, **options)
    spec = msgspec.structs.replace(
        llama.spec,
        embedding_scale=config.get("embedding_multiplier", 1),
        logit_scale=1 / config.get("logits_scaling", 1),
    )
    residual = msgspec.convert(config.get("residual_multiplier", 1), Positive)
    ends = _BRANCH_ENDS + _MIXER_ENDS * has_mixers
    return replace(llama, spec=spec, scales=dict.fromkeys(ends, residual))


FAMILIES = {"granite": granite}
