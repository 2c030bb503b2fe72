"""Mistral and Mixtral, and their dReLU forms Bamboo and TurboSparse."""

from dataclasses import replace
from typing import Any

from ...runtime.architecture import Experts
from .experts import with_experts
from .family import Config, Description, Fields
from .llama import like_llama


def describe(config: Config, **changes: Any) -> Description:
    window = config.nullable("sliding_window", 4096)
    windows = (window,) * config.layers() if window else ()
    return like_llama(config, default_context=131_072, windows=windows, **changes)


def mixtral(config: Config, **changes: Any) -> Description:
    config.assume(sliding_window=0, rope_theta=1e6, rms_norm_eps=1e-5)
    experts = Experts(
        count=config.get("num_local_experts|num_experts", 8),
        routed=config.get("num_experts_per_tok", 2),
        weighting="normalized-softmax",
    )
    dense = describe(config, **changes)
    return with_experts(
        config, dense, experts, block="block_sparse_moe", matrices=("w1", "w3", "w2")
    )


def bamboo(config: Config) -> Description:
    return replace(describe(config, **_drelu(config)), needs_bos=True, stock_type="mistral")


def turbosparse_mixtral(config: Config) -> Description:
    return replace(mixtral(config, **_drelu(config)), needs_bos=True, stock_type="mixtral")


def _drelu(config: Config) -> Fields:
    """The config says `relu`. Only the model type tells that up is rectified too."""
    if config.given_activation:
        return {}
    if (activation := config.get("hidden_act")) not in ("relu", "drelu"):
        config.refuse("hidden_act", activation)
    return {"activation": "drelu"}
