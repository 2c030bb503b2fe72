"""Phi-3 and Phi-4: Llama, with its matrices fused."""

from .experts import fused, spelled
from .family import Config, Description
from .llama import like_llama


def phi3(config: Config) -> Description:
    config.assume(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    config.require("attention_bias", False)
    config.require("mlp_bias", False)
    config.require("lm_head_bias", False)
    config.ignore("full_attn_mod", "interpolate_factor")  # Phi-4-mini's, which nothing reads
    for name in ("rope_parameters", "rope_scaling"):
        rope = config.get(name, {})
        older = {
            key: "longrope" for key in ("type", "rope_type") if rope.get(key) in ("su", "yarn")
        }
        config.override(**{name: rope | older})
    model = like_llama(
        config,
        default_context=4096,
        rotary_share=1,
        window=config.get("sliding_window", 0),
        names={"attention.qkv": "layers.{}.self_attn.qkv_proj"},
    )
    matrices = fused(["mlp.gate_up_proj.weight"], ["mlp.down_proj.weight"])
    return spelled(model, matrices, model.spec.ffn_parts)


FAMILIES = {"phi3": phi3}
