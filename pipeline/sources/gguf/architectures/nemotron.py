"""Nemotron-H and Nemotron 3, whose layers are one block each."""

from ..translation import Settings, Translation
from .common import attention, biased_router, blocks, rename_in_layers, single_experts, sizes
from .recurrent import mamba2

_STACK = "backbone.layers"
_LETTERS = {"ssm_in": "M", "attn_output": "*", "ffn_up": "-", "ffn_gate_inp": "E"}
_MODULES = {
    "attn_norm": "norm",
    "ffn_up": "mixer.up_proj",
    "ffn_down": "mixer.down_proj",
    "ffn_up_shexp": "mixer.shared_experts.up_proj",
    "ffn_down_shexp": "mixer.shared_experts.down_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}


def nemotron_h(model: Translation) -> Settings:
    model.ignore("rope.dimension_count", "rope.freq_base", "feed_forward_length")  # no positions
    pattern = "".join(_letter(model, block) for block, _ in blocks(model))
    heads, epsilon = model.get("ssm.time_step_rank"), model.get("attention.layer_norm_epsilon", 0)
    config = sizes(model, "nemotron_h") | {
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": model.get("attention.layer_norm_rms_epsilon", 0) or epsilon,
        "mamba_num_heads": heads,
        "mamba_head_dim": model.get("ssm.inner_size") // heads,
        "n_groups": model.get("ssm.group_count"),
        "ssm_state_size": model.get("ssm.state_size"),
        "conv_kernel": model.get("ssm.conv_kernel"),
        "use_conv_bias": model.has("ssm_conv1d.bias"),
        "use_bias": model.has("ssm_in.bias"),
        "mlp_bias": model.has("ffn_up.bias"),
    }
    if "-" in pattern:
        config["intermediate_size"] = model.left[f"blk.{pattern.index('-')}.ffn_up.weight"].shape[0]
    model.rename("token_embd", "backbone.embeddings")
    model.rename("output_norm", "backbone.norm_f")
    model.rename("output", "lm_head")
    rename_in_layers(model, _MODULES, stack=_STACK)
    for (block, layer), letter in zip(blocks(model, _STACK), pattern, strict=True):
        attention(model, block, f"{layer}.mixer", config, permuted=True)
        if letter == "M":
            mamba2(model, block, f"{layer}.mixer")
    return config | (_experts(model) if model.get("expert_count", 0) else {})


def _letter(model: Translation, block: str) -> str:
    for module, letter in _LETTERS.items():
        if f"{block}.{module}.weight" in model.left:
            return letter
    raise model.header.damaged(f"it lacks the tensors of {block}")


def _experts(model: Translation) -> Settings:
    model.ignore("expert_shared_count")  # which their width includes
    single_experts(model, "mixer", stack=_STACK)
    return {
        **biased_router(model, "mixer.gate.e_score_correction_bias", _STACK),
        **model.stated(moe_latent_size="moe_latent_size"),
        "n_routed_experts": model.get("expert_count"),
        "moe_shared_expert_intermediate_size": model.get("expert_shared_feed_forward_length"),
    }


ARCHITECTURES = {"nemotron_h": nemotron_h, "nemotron_h_moe": nemotron_h}
