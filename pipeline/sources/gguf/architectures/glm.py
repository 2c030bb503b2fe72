"""GLM-4.5 and its successors with plain attention."""

from ..translation import Settings, Translation
from .common import (
    POST_NORMS,
    biased_router,
    dense_ffn,
    like_llama,
    rename_in_layers,
    shared_expert,
    single_experts,
)


def glm4_moe(model: Translation) -> Settings:
    has: Settings = {"attention_bias": model.has("attn_q.bias") or model.has("attn_qkv.bias")}
    has["use_qk_norm"] = model.has("attn_q_norm.weight")
    rename_in_layers(model, shared_expert("mlp.shared_experts"))
    single_experts(model, "mlp")
    config = has | like_llama(model, "glm4_moe") | dense_ffn(model, POST_NORMS)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return {
        **config,
        **biased_router(model, "mlp.gate.e_score_correction_bias"),
        "n_routed_experts": model.get("expert_count"),
        "n_shared_experts": model.get("expert_shared_count"),
        "first_k_dense_replace": model.get("leading_dense_block_count", 0),
    }


ARCHITECTURES = {"glm4moe": glm4_moe}
