"""Falcon and ReluFalcon, also under their first names, RefinedWeb and RefinedWebModel."""

from ....runtime.model.blocks import AttentionSpec, FeedForwardSpec, NormSpec
from ....runtime.model.spec import ModelSpec
from .family import Config, Description, alike, even_heads, ungroup_qkv
from .rope import rotary


def falcon(config: Config) -> Description:
    hidden, heads = config.get("hidden_size|n_embed"), config.get("num_attention_heads|n_head")
    config.require("alibi", False)
    config.ignore("num_key_value_heads")  # transformers derives it from the settings below
    first_40b = config.get("model_type") == "RefinedWeb" or bool(config.get("n_head_kv", 0))
    grouped = config.get("new_decoder_architecture", first_40b)
    groups = config.get("num_kv_heads|n_head_kv", heads)
    ungrouped_heads = 1 if config.get("multi_query", True) else heads
    parallel, bias = config.get("parallel_attn", True), config.get("bias", False)
    norms = config.get("num_ln_in_parallel_attn", 2 if grouped else 1)
    if grouped and not parallel:
        config.refuse("parallel_attn", parallel)
    if norms not in (1, 2 if grouped else 1):
        config.refuse("num_ln_in_parallel_attn", norms)
    norm = NormSpec(kind="layer", epsilon=config.get("layer_norm_epsilon", 1e-5))
    rope, context = rotary(config, hidden // heads, 2048)
    shape = even_heads(hidden, heads)
    shape["kv_heads"] = groups if grouped else ungrouped_heads
    attention = AttentionSpec(
        hidden=hidden, norm=norm, **shape, rotary=rope, qkv_bias=bias, output_bias=bias
    )
    ffn = FeedForwardSpec(
        hidden=hidden,
        norm=norm,
        neurons=config.get("ffn_hidden_size", config.get("ff_factor", 4) * hidden),
        bias=bias,
        **config.activation("activation|hidden_act", "gelu", gated=False),
    )
    depth = config.layers("num_hidden_layers|n_layer")
    spec = ModelSpec(
        vocabulary=config.get("vocab_size"),
        hidden=hidden,
        max_context=context,
        tied_head=config.get("tie_word_embeddings", True),
        final_norm=norm,
        decoder=alike(depth, attention, ffn, parallel=bool(parallel)),
    )
    one_norm = "input_layernorm", "input_layernorm" if parallel else "post_attention_layernorm"
    attention_norm, ffn_norm = ("ln_attn", "ln_mlp") if norms == 2 else one_norm
    return Description(
        spec,
        names={
            "shared": {"embedding": "word_embeddings", "decoder.norm": "ln_f", "head": "lm_head"},
            "decoder": {
                "attention.norm": f"h.{{}}.{attention_norm}",
                "attention.qkv": "h.{}.self_attention.query_key_value",
                "attention.output": "h.{}.self_attention.dense",
                "ffn.norm": f"h.{{}}.{ffn_norm}",
                "ffn.0.gate": "h.{}.mlp.dense_h_to_4h",
                "ffn.0.down": "h.{}.mlp.dense_4h_to_h",
            },
        },
        convert=ungroup_qkv(attention),
        stock_type="falcon",
    )


FAMILIES = dict.fromkeys(("falcon", "RefinedWeb", "RefinedWebModel"), falcon)
