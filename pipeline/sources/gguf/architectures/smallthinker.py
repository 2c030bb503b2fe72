"""SmallThinker. Where it has windows, every fourth layer has neither a window nor positions."""

from ..translation import Settings, Translation
from .common import NORMS, SIGMOID, SOFTMAX, like_llama, rename_in_layers, single_experts


def smallthinker(model: Translation) -> Settings:
    if (weighting := model.get("expert_gating_func", SIGMOID)) not in (SOFTMAX, SIGMOID):
        model.refuse("expert_gating_func")
    model.ignore("feed_forward_length")
    rename_in_layers(model, NORMS | {"ffn_gate_inp": "block_sparse_moe.primary_router"})
    single_experts(model, "block_sparse_moe", {name: name for name in ("gate", "up", "down")})
    config = like_llama(model, "smallthinker") | {
        "moe_num_primary_experts": model.get("expert_count"),
        "moe_num_active_primary_experts": model.get("expert_used_count"),
        "moe_ffn_hidden_size": model.same("expert_feed_forward_length"),
        "moe_primary_router_apply_softmax": weighting == SOFTMAX,
    }
    if window := model.get("attention.sliding_window", 0):
        layout = [int(layer % 4 != 0) for layer in model.layers]
        config |= {"sliding_window_size": window, "sliding_window_layout": layout}
        config |= {"rope_layout": layout}
    return config


ARCHITECTURES = {"smallthinker": smallthinker}
