"""Llama, which is also Mistral's and Mixtral's architecture, and its near relatives."""

from ..translation import Settings, Translation
from .common import dense_ffn, like_llama, single_experts


def llama(model: Translation) -> Settings:
    if not model.get("expert_count", 0):
        return plain(model, "llama")
    single_experts(model, "block_sparse_moe", {"gate": "w1", "up": "w3", "down": "w2"})
    return {
        **like_llama(model, "mixtral", permuted=True),
        **dense_ffn(model),
        "num_local_experts": model.get("expert_count"),
        "num_experts_per_tok": model.get("expert_used_count"),
    }


def arcee(model: Translation) -> Settings:
    return plain(model, "arcee") | {"hidden_act": "relu2"}


def smollm3(model: Translation) -> Settings:
    usual = [(layer + 1) % 4 for layer in model.layers]
    rotates = model.by_layer("attention.rope_pattern", usual)
    return plain(model, "smollm3") | {"no_rope_layers": [int(bool(each)) for each in rotates]}


def mistral3(model: Translation) -> Settings:
    """Mistral Small 3 is a plain Llama. Ministral 3 scales its queries by their position."""
    if not (growth := model.get("attention.temperature_scale", 0)):
        return llama(model)
    config = plain(model, "ministral3")
    period = model.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": growth,
        "original_max_position_embeddings": period,
    }
    return config


def plain(model: Translation, model_type: str) -> Settings:
    return biases(model) | like_llama(model, model_type, permuted=True) | dense_ffn(model)


def biases(model: Translation) -> Settings:
    """Only the tensors tell."""
    stated = {"attention_bias": model.has("attn_output.bias"), "mlp_bias": model.has("ffn_up.bias")}
    return {name: True for name, has in stated.items() if has}


ARCHITECTURES = {"llama": llama, "arcee": arcee, "smollm3": smollm3, "mistral3": mistral3}
