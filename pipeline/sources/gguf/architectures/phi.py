"""Phi-3 and Phi-4, whose matrices are fused in the file as in the checkpoint."""

from ..translation import Settings, Translation
from .common import NORMS, like_llama, rename_in_layers

_MODULES = {
    "attn_qkv": "self_attn.qkv_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}


def phi3(model: Translation) -> Settings:
    rename_in_layers(model, NORMS | _MODULES)
    config = like_llama(model, "phi3")
    original = config["rope_parameters"].get("original_max_position_embeddings")
    return config | {
        "intermediate_size": model.same("feed_forward_length"),
        "original_max_position_embeddings": original or config["max_position_embeddings"],
        "sliding_window": model.get("attention.sliding_window", 0) or None,
    }


ARCHITECTURES = {"phi3": phi3}
