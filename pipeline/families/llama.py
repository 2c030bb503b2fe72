"""Llama, with SiLU or ReLU."""

from ...runtime.architecture import Architecture
from .family import Config, Description


def describe(config: Config) -> Description:
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    rope = config.get("rope_scaling", {}) | config.get("rope_parameters", {})
    rope_type = rope.pop("rope_type", rope.pop("type", "default"))
    theta = rope.pop("rope_theta", config.get("rope_theta", 10_000))
    if rope_type != "default" or rope:
        config.refuse("RoPE scaling", {"rope_type": rope_type} | rope)
    head_size = config.get("head_dim", hidden // heads)
    architecture = Architecture(
        vocabulary=config.get("vocab_size"),
        hidden=hidden,
        layers=config.get("num_hidden_layers"),
        max_context=config.get("max_position_embeddings", 2048),
        norm="rms",
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        positions="rotary",
        rope_theta=theta,
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=head_size,
        attention_scale=head_size**-0.5,
        attention_bias=config.get("attention_bias", False),
        neurons=config.get("intermediate_size"),
        activation=config.activation("hidden_act", "silu"),
        gated=True,
        ffn_bias=config.get("mlp_bias", False),
        tied_head=config.get("tie_word_embeddings", False),
    )
    config.get("max_sequence_length", None)  # left by early conversions; transformers ignores it
    return Description(
        architecture,
        names={
            "shared": {"embedding": "embed_tokens", "decoder.norm": "norm", "head": "lm_head"},
            "decoder": {
                "attention.norm": "layers.{}.input_layernorm",
                "attention.qkv": tuple(f"layers.{{}}.self_attn.{m}_proj" for m in "qkv"),
                "attention.output": "layers.{}.self_attn.o_proj",
                "ffn.norm": "layers.{}.post_attention_layernorm",
                "ffn.0.gate": "layers.{}.mlp.gate_proj",
                "ffn.0.up": "layers.{}.mlp.up_proj",
                "ffn.0.down": "layers.{}.mlp.down_proj",
            },
        },
        unused=r".*rotary_emb\.inv_freq",
    )
