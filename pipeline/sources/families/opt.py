"""OPT. The 350m size is post-norm, and has narrower embeddings that are projected."""

from ....runtime.model.blocks import AttentionSpec, FeedForwardSpec, NormSpec
from ....runtime.model.spec import ModelSpec
from .family import Config, Convert, Description, Names, alike, even_heads


def opt(config: Config) -> Description:
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    pre_norm, bias = config.get("do_layer_norm_before", True), config.get("enable_bias", True)
    projected = config.get("word_embed_proj_dim", hidden) != hidden
    tied = config.get("tie_word_embeddings", True)
    config.require("layer_norm_elementwise_affine", True)
    norm = NormSpec(kind="layer", epsilon=1e-5)
    block = {"hidden": hidden, "norm": norm, "post_norm": not pre_norm}
    attention = AttentionSpec(**block, **even_heads(hidden, heads), qkv_bias=bias, output_bias=bias)
    ffn = FeedForwardSpec(
        **block,
        neurons=config.get("ffn_dim"),
        bias=bias,
        **config.activation("activation_function", "relu", gated=False),
    )
    spec = ModelSpec(
        vocabulary=config.get("vocab_size"),
        hidden=hidden,
        max_context=config.get("max_position_embeddings", 2048),
        tied_head=tied and not projected,
        learned_positions=True,
        final_norm=norm if pre_norm and not config.get("_remove_final_layer_norm", False) else None,
        decoder=alike(config.layers(), attention, ffn),
    )
    shared: Names = {
        "embedding": "decoder.embed_tokens",
        "positions": "decoder.embed_positions",
        "decoder.norm": "decoder.final_layer_norm",
        "head": "lm_head",
    }
    convert: dict[str, Convert] = {"positions": lambda table: table[2:]}  # position 0 is row 2
    if projected:
        shared["embedding"] = ("decoder.embed_tokens", "decoder.project_in")
        shared["head"] = ("decoder.embed_tokens" if tied else "lm_head", "decoder.project_out")
        convert["embedding.weight"] = lambda table, projection: table @ projection.T
        convert["head.weight"] = lambda table, projection: table @ projection
    layer, norm_name = "decoder.layers.{}", "norm" if pre_norm else "post_norm"
    return Description(
        spec,
        names={
            "shared": shared,
            "decoder": {
                f"attention.{norm_name}": f"{layer}.self_attn_layer_norm",
                "attention.qkv": tuple(f"{layer}.self_attn.{m}_proj" for m in "qkv"),
                "attention.output": f"{layer}.self_attn.out_proj",
                f"ffn.{norm_name}": f"{layer}.final_layer_norm",
                "ffn.0.gate": f"{layer}.fc1",
                "ffn.0.down": f"{layer}.fc2",
            },
        },
        convert=convert,
        unused=r"decoder\.version",
        embedding_copies=("lm_head.weight",) if tied and projected else (),
    )


FAMILIES = {"opt": opt}
