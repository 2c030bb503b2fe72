"""Qwen2 (and 2.5), Qwen3 and Qwen3-MoE. The text towers of their VL models are the same."""

from ..translation import Settings, Translation
from .common import NORMS, dense_ffn, like_llama, rename_in_layers, single_experts
from .llama import biases


def qwen2(model: Translation) -> Settings:
    return like_llama(model, "qwen2") | dense_ffn(model)


def qwen3(model: Translation) -> Settings:
    return biases(model) | like_llama(model, "qwen3") | dense_ffn(model)


def qwen3_moe(model: Translation) -> Settings:
    rename_in_layers(model, NORMS)
    return biases(model) | like_llama(model, "qwen3_moe") | qwen_experts(model)


def qwen_experts(model: Translation) -> Settings:
    model.ignore("feed_forward_length")  # of layers without experts, which no file has
    single_experts(model, "mlp")
    return {
        "num_experts": model.get("expert_count"),
        "num_experts_per_tok": model.get("expert_used_count"),
        "moe_intermediate_size": model.get("expert_feed_forward_length"),
        "norm_topk_prob": True,  # which the file does not record, and llama.cpp always does
    }


ARCHITECTURES = {
    "qwen2": qwen2,
    "qwen2vl": qwen2,
    "qwen3": qwen3,
    "qwen3moe": qwen3_moe,
    "qwen3vl": qwen3,
    "qwen3vlmoe": qwen3_moe,
}
