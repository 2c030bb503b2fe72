"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE, and the text towers of Qwen3-VL."""

from dataclasses import replace
from typing import Any

from ....runtime.model.blocks import DOWN, ExpertsSpec
from .experts import with_experts
from .family import Config, Convert, Description
from .llama import like_llama
from .windows import FULL, SLIDING, layer_kinds


def qwen2(config: Config) -> Description:
    return like_llama(config, default_context=32_768, qkv_bias=True).with_windows(_windows(config))


def qwen3(config: Config) -> Description:
    return _like_qwen3(config, default_head_size=128).with_windows(_windows(config))


def qwen3_moe(config: Config) -> Description:
    config.ignore("max_window_layers")  # a window is on all layers or none
    window = config.nullable("sliding_window", 4096)
    window = window if config.get("use_sliding_window", False) and window else 0
    experts = ExpertsSpec(
        count=config.get("num_experts|num_local_experts", 128),
        routed=config.get("num_experts_per_tok", 8),
        weighting="normalized-softmax" if config.get("norm_topk_prob", False) else "softmax",
    )
    layers, step = range(config.layers()), config.get("decoder_sparse_step", 1)
    listed = config.get("mlp_only_layers", [])
    plain = {layer for layer in layers if layer in listed or (layer + 1) % step}
    wide, narrow = config.get("intermediate_size", 6144), config.get("moe_intermediate_size")
    dense = _like_qwen3(config, neurons_key="moe_intermediate_size", window=window)
    dense = dense.changed("ffn", neurons=[wide if layer in plain else narrow for layer in layers])
    return with_experts(config, dense, experts, plain=plain)


def qwen3_vl(config: Config) -> Description:
    _as_text(config)
    return _like_qwen3(config, default_head_size=128)


def qwen3_vl_moe(config: Config) -> Description:
    """Its fused experts are published transposed, and transformers may save them either way."""
    _as_text(config)
    config.override(norm_topk_prob=True)
    single = qwen3_moe(config)
    (stacked,), hidden = single.other_spellings, single.spec.hidden
    width = config.get("moe_intermediate_size")
    if hidden in (width, 2 * width):  # then nothing would show which way
        config.refuse("moe_intermediate_size", width)

    def upright(convert: Convert, hidden_axis: int) -> Convert:
        return lambda stored: convert(stored if stored.shape[hidden_axis] == hidden else stored.mT)

    convert = {n: upright(c, 1 if n.endswith(DOWN) else 2) for n, c in stacked.convert.items()}
    return replace(stacked, convert=convert, other_spellings=(single,))


def _as_text(config: Config) -> None:
    config.assume(rope_theta=500_000)
    config.ignore("mrope_section", "mrope_interleaved")  # for text it is plain RoPE


def _like_qwen3(config: Config, **options: Any) -> Description:
    bias = config.get("attention_bias", False)
    return like_llama(
        config, default_context=32_768, head_norms=True, qkv_bias=bias, output_bias=bias, **options
    )


def _windows(config: Config) -> tuple[int, ...]:
    window, first = config.nullable("sliding_window", 4096), config.get("max_window_layers", 28)
    layers = range(config.layers())
    kinds = layer_kinds(config, [SLIDING if layer >= first else FULL for layer in layers])
    if not (config.get("use_sliding_window", False) and window):
        return ()
    return tuple(window if kind == SLIDING else 0 for kind in kinds)


FAMILIES = {
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_vl_text": qwen3_vl,
    "qwen3_vl_moe_text": qwen3_vl_moe,
}
