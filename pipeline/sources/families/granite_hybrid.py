"""Granite 4: Mamba-2 or attention, then a shared MLP beside any experts."""

from ....runtime.model.mixers import Mamba2Spec
from .experts import fused, spelled, whole_experts
from .family import Config, Description
from .granite import like_granite
from .granite_moe import SHARED_MLP, with_granite_experts
from .recurrent import mamba2, with_mixers

_MAMBA_SIZES = ("n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand", "chunk_size")
_IS_MAMBA = {"mamba": True, "linear_attention": True, "attention": False, "full_attention": False}


def granite_hybrid(config: Config) -> Description:
    config.require("normalization_function", "rmsnorm")
    config.assume(shared_intermediate_size=1024)
    if not config.get("num_local_experts", 8):
        config.ignore("intermediate_size", "num_experts_per_tok", "router_aux_loss_coef")
        dense = _with_mamba(config, "shared_intermediate_size")
        return spelled(dense, fused(*SHARED_MLP), dense.spec.ffn_parts)
    shared = whole_experts(config, "shared_intermediate_size", "intermediate_size")
    return with_granite_experts(config, _with_mamba(config, "intermediate_size"), shared)


def _with_mamba(config: Config, neurons_key: str) -> Description:
    config.ignore(*(f"mamba_{name}" for name in (*_MAMBA_SIZES, "conv_bias", "proj_bias")))
    config.ignore("time_step_limit", "time_step_min", "time_step_max")
    kinds = config.get("layer_types|layers_block_type", ["mamba"] * config.layers())
    if unknown := set(kinds) - set(_IS_MAMBA):
        config.refuse("layer_types", min(unknown))
    mixes = [_IS_MAMBA[kind] for kind in kinds]
    positions = {} if config.get("position_embedding_type", None) == "rope" else {"rotary": None}
    model = like_granite(config, any(mixes), neurons_key=neurons_key, **positions)
    if not any(mixes):
        return model
    config.require("hidden_act", "silu")  # the convolutions' too
    attention, heads = model.spec.attentions[0], config.get("mamba_n_heads", 128)
    spec = Mamba2Spec(
        hidden=attention.hidden,
        norm=attention.norm,
        heads=heads,
        groups=config.get("mamba_n_groups", 1),
        key_size=config.get("mamba_d_state", 256),
        value_size=int(config.get("mamba_expand", 2) * attention.hidden) // heads,
        taps=config.get("mamba_d_conv", 4),
        convolution_bias=config.get("mamba_conv_bias", True),
        bias=config.get("mamba_proj_bias", False),
    )
    return with_mixers(model, mamba2(config, spec, "layers.{}.mamba"), mixes)


FAMILIES = {"granitemoehybrid": granite_hybrid}
