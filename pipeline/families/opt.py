"""OPT, in its pre-norm form."""

from ...runtime.architecture import Architecture
from .family import Config, Description


def describe(config: Config) -> Description:
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    config.require("do_layer_norm_before", True)
    config.require("word_embed_proj_dim", hidden)
    config.require("_remove_final_layer_norm", False)
    config.require("layer_norm_elementwise_affine", True)
    architecture = Architecture(
        vocabulary=config.get("vocab_size"),
        hidden=hidden,
        layers=config.get("num_hidden_layers"),
        max_context=config.get("max_position_embeddings", 2048),
        norm="layer",
        norm_epsilon=1e-5,
        positions="learned",
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        attention_scale=(hidden // heads) ** -0.5,
        attention_bias=config.get("enable_bias", True),
        neurons=config.get("ffn_dim"),
        activation=config.activation("activation_function", "relu"),
        gated=False,
        ffn_bias=config.get("enable_bias", True),
        tied_head=config.get("tie_word_embeddings", True),
    )
    layer = "decoder.layers.{}"
    return Description(
        architecture,
        names={
            "shared": {
                "embedding": "decoder.embed_tokens",
                "positions": "decoder.embed_positions",
                "decoder.norm": "decoder.final_layer_norm",
                "head": "lm_head",
            },
            "decoder": {
                "attention.norm": f"{layer}.self_attn_layer_norm",
                "attention.qkv": tuple(f"{layer}.self_attn.{m}_proj" for m in "qkv"),
                "attention.output": f"{layer}.self_attn.out_proj",
                "ffn.norm": f"{layer}.final_layer_norm",
                "ffn.0.gate": f"{layer}.fc1",
                "ffn.0.down": f"{layer}.fc2",
            },
        },
        convert={"positions": lambda table: table[2:]},  # position 0 is row 2
    )
