"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE."""

from typing import Any

from ...runtime.architecture import Experts
from .experts import with_experts
from .family import Config, Description
from .llama import like_llama

_FULL, _SLIDING = "full_attention", "sliding_attention"


def qwen2(config: Config) -> Description:
    return like_llama(config, default_context=32_768, windows=_windows(config), qkv_bias=True)


def qwen3(config: Config) -> Description:
    return _like_qwen3(config, default_head_size=128, windows=_windows(config))


def qwen3_moe(config: Config) -> Description:
    # Either of these would put layers without experts among the others.
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    config.ignore("intermediate_size", "max_window_layers")  # a window is on all layers or none
    window = config.nullable("sliding_window", 4096)
    windows = (window,) * config.layers() if config.get("use_sliding_window", 0) and window else ()
    experts = Experts(
        count=config.get("num_experts|num_local_experts", 128),
        routed=config.get("num_experts_per_tok", 8),
        weighting="normalized-softmax" if config.get("norm_topk_prob", False) else "softmax",
    )
    dense = _like_qwen3(config, neurons_key="moe_intermediate_size", windows=windows)
    matrices = ("gate_proj", "up_proj", "down_proj")
    return with_experts(config, dense, experts, block="mlp", matrices=matrices)


def _like_qwen3(config: Config, **options: Any) -> Description:
    bias = config.get("attention_bias", False)
    return like_llama(
        config, default_context=32_768, head_norms=True, qkv_bias=bias, output_bias=bias, **options
    )


def _windows(config: Config) -> tuple[int, ...]:
    window, first = config.nullable("sliding_window", 4096), config.get("max_window_layers", 28)
    layers = range(config.layers())
    kinds = config.get("layer_types", [_SLIDING if layer >= first else _FULL for layer in layers])
    if unknown := set(kinds) - {_FULL, _SLIDING}:
        config.refuse("layer_types", min(unknown))
    if not (config.get("use_sliding_window", False) and window):
        return ()
    return tuple(window if kind == _SLIDING else 0 for kind in kinds)
