"""Mistral, Ministral and Mixtral, and their dReLU forms Bamboo and TurboSparse."""

from dataclasses import replace

from ....runtime.model.blocks import ExpertsSpec
from .experts import with_experts
from .family import Config, Description
from .llama import like_llama
from .windows import SLIDING, layer_windows


def mistral(config: Config) -> Description:
    windows = layer_windows(config, [SLIDING] * config.layers(), 4096)
    return like_llama(config, default_context=131_072).changed("attention", window=windows)


def ministral3(config: Config) -> Description:
    rope = Config(config.get("rope_parameters|rope_scaling"))
    config.ignore("llama_4_scaling_beta")
    config.assume(rms_norm_eps=1e-5, num_key_value_heads=8)
    return like_llama(
        config,
        default_context=262_144,
        default_head_size=128,
        window=config.get("sliding_window", 0),
        score_growth=rope.get("llama_4_scaling_beta"),
        growth_period=rope.get("original_max_position_embeddings"),
    )


def mixtral(config: Config) -> Description:
    config.assume(sliding_window=0, rope_theta=1e6, rms_norm_eps=1e-5)
    experts = ExpertsSpec(
        count=config.get("num_local_experts|num_experts", 8),
        routed=config.get("num_experts_per_tok", 2),
        weighting="normalized-softmax",
    )
    return with_experts(
        config, mistral(config), experts, block="block_sparse_moe", matrices=("w1", "w3", "w2")
    )


def bamboo(config: Config) -> Description:
    return replace(_drelu(config, mistral(config)), needs_bos=True, stock_type="mistral")


def turbosparse_mixtral(config: Config) -> Description:
    return replace(_drelu(config, mixtral(config)), needs_bos=True, stock_type="mixtral")


def _drelu(config: Config, description: Description) -> Description:
    """The config says `relu`. Only the model type tells that up is rectified too."""
    if config.given_activation:
        return description
    if (activation := config.get("hidden_act")) not in ("relu", "drelu"):
        config.refuse("hidden_act", activation)
    return description.changed("ffn", activation="drelu")


FAMILIES = {
    "mistral": mistral,
    "ministral": mistral,
    "ministral3": ministral3,
    "mixtral": mixtral,
    "bamboo": bamboo,
    "turbosparsemixtral": turbosparse_mixtral,
}
