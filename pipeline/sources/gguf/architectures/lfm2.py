"""LFM2 and its mixtures."""

from ...families.windows import FULL
from ..translation import Settings, Translation
from .common import biased_router, blocks, like_llama, rename_in_layers, single_experts
from .recurrent import depthwise

_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
_MODULES = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
} | {f"ffn_{ours}": f"feed_forward.{theirs}" for ours, theirs in _MATRICES.items()}


def lfm2(model: Translation) -> Settings:
    return _like_lfm2(model, "lfm2") | {"block_auto_adjust_ff_dim": False}


def lfm2_moe(model: Translation) -> Settings:
    biased = model.has("exp_probs_b.bias")
    single_experts(model, "feed_forward", _MATRICES)
    return {
        **_like_lfm2(model, "lfm2_moe"),
        **biased_router(model, "feed_forward.expert_bias", normalized=True),
        "num_experts": model.get("expert_count"),
        "num_dense_layers": model.get("leading_dense_block_count", 0),
        "use_expert_bias": biased,
    }


def _like_lfm2(model: Translation, model_type: str) -> Settings:
    kinds = []
    for block, layer in blocks(model):
        if taps := model.left.pop(f"{block}.shortconv.conv.weight", None):
            model.tensors[f"{layer}.conv.conv.weight"] = depthwise(taps)
        kinds.append("conv" if taps else FULL)
    rename_in_layers(model, _MODULES)
    for name in ("token_embd_norm", "output_norm"):  # the last norm, by either name
        model.rename(name, "model.embedding_norm")
    config = like_llama(model, model_type, output="out_proj")
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": kinds,
        "conv_L_cache": model.get("shortconv.l_cache"),
        "intermediate_size": model.same("feed_forward_length"),
    }


ARCHITECTURES = {"lfm2": lfm2, "lfm2moe": lfm2_moe}
