"""Granite 4 without Mamba layers. Every layer has a shared MLP, beside any experts."""

from ....runtime.system.errors import HotcoldError
from .experts import fused, spelled
from .family import Config, Description
from .granite import like_granite
from .granite_moe import SHARED_MLP, with_granite_experts

_MAMBA_SIZES = ("n_heads", "n_groups", "d_state", "d_head", "d_conv", "expand", "chunk_size")


def granite_hybrid(config: Config) -> Description:
    _refuse_mamba(config)
    config.require("normalization_function", "rmsnorm")
    config.assume(shared_intermediate_size=1024)
    rotates = config.get("position_embedding_type", None) == "rope"
    positions = {} if rotates else {"rotary": None}
    if not config.get("num_local_experts", 8):
        config.ignore("intermediate_size", "num_experts_per_tok", "router_aux_loss_coef")
        dense = like_granite(config, neurons_key="shared_intermediate_size", **positions)
        return spelled(dense, fused(*SHARED_MLP), dense.spec.ffn_parts)
    width = config.get("shared_intermediate_size")
    shared, left_over = divmod(width, config.get("intermediate_size"))
    if left_over:  # it is run as whole experts that take every token
        config.refuse("shared_intermediate_size", width)
    return with_granite_experts(config, like_granite(config, **positions), shared)


def _refuse_mamba(config: Config) -> None:
    kinds = config.get("layer_types|layers_block_type", ["mamba"])
    if set(kinds) - {"attention", "full_attention"}:
        raise HotcoldError(
            "This model has Mamba layers, which hotcold does not support. Choose a Granite whose "
            "layer_types are all attention, such as ibm-granite/granite-4.0-350m."
        )
    config.ignore(*(f"mamba_{name}" for name in (*_MAMBA_SIZES, "conv_bias", "proj_bias")))
    config.ignore("time_step_limit")


FAMILIES = {"granitemoehybrid": granite_hybrid}
