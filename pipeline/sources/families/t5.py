"""T5: an encoder and a decoder, with ReLU or (v1.1 and Flan) a gated GELU."""

import math
from functools import partial
from typing import TYPE_CHECKING

from ....runtime.model.blocks import AttentionSpec, CrossAttentionSpec, FeedForwardSpec, NormSpec
from ....runtime.model.spec import ModelSpec
from .family import Config, Description, Fields, Names, alike

if TYPE_CHECKING:
    from torch import Tensor


def t5(config: Config) -> Description:
    projection = config.get("feed_forward_proj", "relu")
    gated = config.get("is_gated_act", projection.startswith("gated-"))
    activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    hidden, heads, tied = (
        config.get("d_model"),
        config.get("num_heads"),
        config.get("tie_word_embeddings", True),
    )
    buckets = config.get("relative_attention_num_buckets", 32)
    reach = config.get("relative_attention_max_distance", 128)
    if reach < 1:
        raise ValueError(f"relative_attention_max_distance is {reach}")
    config.require("is_encoder_decoder", True)
    norm = NormSpec(kind="rms", epsilon=config.get("layer_norm_epsilon", 1e-6))
    block: Fields = {"hidden": hidden, "norm": norm}
    each: Fields = block | {
        "heads": heads,
        "kv_heads": heads,
        "head_size": config.get("d_kv"),
        "scale": 1,
    }
    feed_forward = FeedForwardSpec(
        **block, neurons=config.get("d_ff"), **config.activation("dense_act_fn", activation, gated)
    )
    spec = ModelSpec(
        vocabulary=config.get("vocab_size"),
        hidden=hidden,
        max_context=config.get("n_positions", 512),
        tied_head=tied,
        logit_scale=hidden**-0.5 if config.get("scale_decoder_outputs", tied) else 1.0,
        final_norm=norm,
        encoder=alike(
            config.layers("num_layers"),
            AttentionSpec(**each, max_distance=reach, causal=False),
            feed_forward,
        ),
        decoder=alike(
            config.layers("num_decoder_layers|num_layers"),
            AttentionSpec(**each, max_distance=reach),
            CrossAttentionSpec(**each),
            feed_forward,
        ),
    )

    def attention(ours: str, block: str, kind: str) -> Names:
        return {
            f"{ours}.norm": f"{block}.layer_norm",
            f"{ours}.qkv": tuple(f"{block}.{kind}.{matrix}" for matrix in "qkv"),
            f"{ours}.output": f"{block}.{kind}.o",
        }

    def ffn(block: str) -> Names:
        return {
            "ffn.norm": f"{block}.layer_norm",
            "ffn.0.gate": f"{block}.DenseReluDense.{'wi_0' if gated else 'wi'}",
            "ffn.0.up": f"{block}.DenseReluDense.wi_1",
            "ffn.0.down": f"{block}.DenseReluDense.wo",
        }

    bias = "block.0.layer.0.SelfAttention.relative_attention_bias"
    return Description(
        spec,
        names={
            "shared": {
                "embedding": "shared",
                "head": "lm_head",
                "encoder.norm": "encoder.final_layer_norm",
                "decoder.norm": "decoder.final_layer_norm",
                "encoder.position_bias": f"encoder.{bias}",
                "decoder.position_bias": f"decoder.{bias}",
            },
            "encoder": attention("attention", "encoder.block.{}.layer.0", "SelfAttention")
            | ffn("encoder.block.{}.layer.1"),
            "decoder": attention("attention", "decoder.block.{}.layer.0", "SelfAttention")
            | attention("cross_attention", "decoder.block.{}.layer.1", "EncDecAttention")
            | ffn("decoder.block.{}.layer.2"),
        },
        convert={
            "encoder.position_bias": partial(_by_distance, buckets, reach, True),
            "decoder.position_bias": partial(_by_distance, buckets, reach, False),
        },
        unused=r".*EncDecAttention\.relative_attention_bias\.weight",
        embedding_copies=("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    )


def _by_distance(buckets: int, reach: int, both_ways: bool, table: "Tensor") -> "Tensor":
    """[bucket, head] to [head, key position - query position]. Far buckets widen geometrically."""
    import torch

    offset = torch.arange(-reach, reach + 1)
    each_way = buckets // 2 if both_ways else buckets
    distance = offset.abs() if both_ways else (-offset).clamp(min=0)
    exact = each_way // 2
    growth = torch.log(distance.clamp(min=1) / exact) / math.log(reach / exact)
    far = (exact + (growth * (each_way - exact)).long()).clamp(max=each_way - 1)
    bucket = torch.where(distance < exact, distance, far) + both_ways * each_way * (offset > 0)
    return table[bucket].T


FAMILIES = {"t5": t5}
