"""Llama 1 to 3, ReluLLaMA and ProSparse, and what other families take from them."""

from dataclasses import replace
from typing import Any

from ....runtime.model.blocks import AttentionSpec, FeedForwardSpec, NormSpec, RotarySpec
from ....runtime.model.spec import ModelSpec
from .family import Config, Description, Names, alike
from .rope import rotary


def llama(config: Config) -> Description:
    config.ignore("max_sequence_length")  # left by early conversions; transformers ignores it
    return like_llama(config, **optional_biases(config))


def prosparse(config: Config) -> Description:
    return replace(llama(config), needs_bos=True, stock_type="llama")


def optional_biases(config: Config) -> dict[str, Any]:
    attention = config.get("attention_bias", False)
    return {
        "qkv_bias": attention,
        "output_bias": attention,
        "ffn_bias": config.get("mlp_bias", False),
    }


def like_llama(
    config: Config,
    *,
    gated: bool = True,
    activation_key: str = "hidden_act",
    default_activation: str = "silu",
    default_context: int = 2048,
    default_head_size: int | None = None,
    rotary_share: float | None = None,
    rope: tuple[RotarySpec, int] | None = None,
    neurons_key: str = "intermediate_size",
    names: Names | None = None,
    norm: NormSpec | None = None,
    ffn_bias: bool = False,
    **attention_fields: Any,
) -> Description:
    """`names` are a layer's modules that are called otherwise. `rope` is as from `rotary`."""
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    head_size = config.get("head_dim", default_head_size or hidden // heads)
    epsilon = config.get("rms_norm_eps", 1e-6)
    norm = norm or NormSpec(kind="rms", epsilon=epsilon)
    rotation, context = rope or rotary(config, head_size, default_context, rotary_share)
    attention = AttentionSpec(
        hidden=hidden,
        norm=norm,
        heads=heads,
        kv_heads=config.get("num_key_value_heads", heads),
        head_size=head_size,
        **{"scale": head_size**-0.5, "rotary": rotation} | attention_fields,
    )
    ffn = FeedForwardSpec(
        hidden=hidden,
        norm=norm,
        neurons=config.get(neurons_key),
        bias=ffn_bias,
        **config.activation(activation_key, default_activation, gated),
    )
    spec = ModelSpec(
        vocabulary=config.get("vocab_size"),
        hidden=hidden,
        max_context=context,
        tied_head=config.get("tie_word_embeddings", False),
        final_norm=norm,
        decoder=alike(config.layers(), attention, ffn),
    )
    layer: Names = {
        "attention.norm": "layers.{}.input_layernorm",
        "attention.qkv": tuple(f"layers.{{}}.self_attn.{m}_proj" for m in "qkv"),
        "attention.query_norm": "layers.{}.self_attn.q_norm",
        "attention.key_norm": "layers.{}.self_attn.k_norm",
        "attention.output": "layers.{}.self_attn.o_proj",
        "ffn.norm": "layers.{}.post_attention_layernorm",
        "ffn.0.gate": "layers.{}.mlp.gate_proj" if gated else "layers.{}.mlp.up_proj",
        "ffn.0.up": "layers.{}.mlp.up_proj",
        "ffn.0.down": "layers.{}.mlp.down_proj",
    }
    return Description(
        spec,
        names={
            "shared": {"embedding": "embed_tokens", "decoder.norm": "norm", "head": "lm_head"},
            "decoder": layer | (names or {}),
        },
        # Some sparse checkpoints carry their authors' predictors.
        unused=r".*\.predictor\..*",
    )


FAMILIES = {"llama": llama, "sparsellama": prosparse}
