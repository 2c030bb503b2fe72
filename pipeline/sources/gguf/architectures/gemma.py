"""Gemma 2, 3 and 4."""

from ...families.windows import FULL, SLIDING
from ..lazy import Stacked, joined
from ..translation import Settings, Translation
from .common import (
    MLP,
    attention,
    blocks,
    experts_of,
    less_one,
    like_llama,
    rename_ends,
    rename_in_layers,
    sizes,
    windows,
)
from .rope import share_of

_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_ONLY_IN_4 = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
}
_STILL = 1e20  # a frequency divided by more than this does not turn


def gemma2(model: Translation) -> Settings:
    return {
        **_before_4(model, "gemma2", largest=46),
        **windows(model, period=2, default=4096),
        "attn_logit_softcapping": model.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": model.get("final_logit_softcapping", 30.0),
    }


def gemma3(model: Translation) -> Settings:
    config = _before_4(model, "gemma3_text", largest=62) | windows(model, period=6)
    config["rope_parameters"] = {FULL: config["rope_parameters"], SLIDING: _local_rope(model)}
    return config | model.stated(final_logit_softcapping="final_logit_softcapping")


def _before_4(model: Translation, model_type: str, largest: int) -> Settings:
    """No file has the scale of scores. It differs only in the 27B, which has `largest` layers."""
    config = like_llama(model, model_type, norm=less_one)
    rename_in_layers(model, _NORMS, less_one)
    rename_in_layers(model, MLP)
    even = config["hidden_size"] // config["num_attention_heads"]
    return config | {
        "intermediate_size": model.same("feed_forward_length"),
        "query_pre_attn_scalar": even if len(model.layers) == largest else config["head_dim"],
    }


def _local_rope(model: Translation) -> Settings:
    return {"rope_type": "default", "rope_theta": model.get("rope.freq_base_swa", 10_000.0)}


def gemma4(model: Translation) -> Settings:
    config = windows(model, period=6)
    slides = [kind == SLIDING for kind in config["layer_types"]]
    kv_heads = dict(zip(slides, model.by_layer("attention.head_count_kv"), strict=True))
    config |= sizes(model, "gemma4_text", kv_heads=kv_heads[any(slides)])
    size, shared = model.get("attention.key_length_swa"), model.get("attention.shared_kv_layers", 0)
    model.require("attention.value_length_swa", size)
    model.require("rope.dimension_count_swa", size)
    model.require("rope.dimension_count", config["head_dim"])
    rename_ends(model)
    for (block, layer), sliding in zip(blocks(model), slides, strict=True):
        own = {"num_key_value_heads": kv_heads[sliding]} | ({"head_dim": size} if sliding else {})
        attention(model, block, f"{layer}.self_attn", config | own)
        model.tensors[f"{layer}.layer_scalar"] = model.take(f"{block}.layer_output_scale.weight")
    rename_in_layers(model, _NORMS | MLP | _ONLY_IN_4)
    first_global, widths = slides.index(False), model.by_layer("feed_forward_length")
    if table := model.left.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    model.rename("per_layer_token_embd", "model.embed_tokens_per_layer")
    model.rename("per_layer_model_proj", "model.per_layer_model_projection")
    model.rename("per_layer_proj_norm", "model.per_layer_projection_norm")
    return {
        **config,
        **model.stated(final_logit_softcapping="final_logit_softcapping"),
        **(_experts(model) if model.get("expert_count", 0) else {}),
        "head_dim": size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": kv_heads[False],
        "attention_k_eq_v": f"model.layers.{first_global}.self_attn.v_proj.weight"
        not in model.tensors,
        "num_kv_shared_layers": shared,
        "rope_parameters": {FULL: _proportional_rope(model), SLIDING: _local_rope(model)},
        "rms_norm_eps": model.get("attention.layer_norm_rms_epsilon"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": model.get("embedding_length_per_layer_input", 0),
    }


def _proportional_rope(model: Translation) -> Settings:
    divisors = model.take("rope_freqs.weight")()
    turning = int((divisors < _STILL).sum())
    if not (divisors[:turning] == 1).all():
        raise ValueError("rope_freqs is not Gemma 4's")
    return {
        "rope_type": "proportional",
        "rope_theta": model.get("rope.freq_base"),
        "partial_rotary_factor": share_of(turning, len(divisors)),
    }


def _experts(model: Translation) -> Settings:
    for block, layer in blocks(model):
        experts = experts_of(model, block)
        both = list(map(joined, experts["gate"], experts["up"]))
        model.tensors |= {
            f"{layer}.experts.gate_up_proj": Stacked(both),
            f"{layer}.experts.down_proj": Stacked(experts["down"]),
            f"{layer}.router.scale": model.take(f"{block}.ffn_gate_inp.scale"),
            f"{layer}.router.per_expert_scale": model.take(f"{block}.ffn_down_exps.scale"),
        }
    return {
        "enable_moe_block": True,
        "num_experts": model.get("expert_count"),
        "top_k_experts": model.get("expert_used_count"),
        "moe_intermediate_size": model.same("expert_feed_forward_length"),
    }


ARCHITECTURES = {"gemma2": gemma2, "gemma3": gemma3, "gemma4": gemma4}
