"""SmallThinker: ReLU-gated experts, routed before attention."""

from dataclasses import replace

from ....runtime.model.blocks import ExpertsSpec
from .experts import with_experts
from .family import Config, Description
from .llama import like_llama


def smallthinker(config: Config) -> Description:
    _refuse_unreleased_features(config)
    config.ignore("model_name")
    config.assume(rope_theta=1e6, tie_word_embeddings=True)
    layers, window = config.layers(), config.get("sliding_window_size", 4096)
    windowed = config.get("sliding_window_layout", [0] * layers)
    rotary = config.get("rope_layout", [1] * layers)
    if len(rotary) != layers:
        raise ValueError(f"rope_layout has {len(rotary)} entries for {layers} layers")
    dense = like_llama(
        config,
        default_activation="relu",
        default_context=131_072,
        default_head_size=128,
        neurons_key="moe_ffn_hidden_size",
    ).with_windows([window if flag else 0 for flag in windowed] if any(windowed) else ())
    rope = dense.spec.attentions[0].rotary
    dense = dense.changed("attention", rotary=[rope if flag else None for flag in rotary])
    if rope and not any(rotary):
        stretch, gain = tuple(map(float, rope.stretch)), float(rope.gain)
        dense.stated.update(rope_theta=float(rope.theta), rope_stretch=stretch, rope_gain=gain)
    softmax = config.get("moe_primary_router_apply_softmax", False)
    experts = ExpertsSpec(
        count=config.get("moe_num_primary_experts"),
        routed=config.get("moe_num_active_primary_experts"),
        weighting="normalized-softmax" if softmax else "normalized-sigmoid",
        early=True,
    )
    return with_experts(
        config,
        replace(dense, stock_type="qwen2"),
        experts,
        block="block_sparse_moe",
        matrices=("gate", "up", "down"),
        router="primary_router",
    )


def _refuse_unreleased_features(config: Config) -> None:
    """Its config class has switches for more than the published models use."""
    config.require("moe_enable_early_router", True)
    config.require("norm_topk_prob", True)
    config.require("moe_layer_layout", [1] * config.layers())
    config.require("moe_shared_primary_experts", 0)
    config.require("moe_enable_secondary_experts", False)
    config.require("use_qk_norm", False)
    config.ignore("dense_ffn_hidden_size", "moe_num_secondary_experts", "moe_secondary_expert_size")


FAMILIES = {"smallthinker": smallthinker}
