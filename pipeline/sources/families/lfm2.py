"""LFM2 and its mixtures: short convolutions in most layers, and attention in the rest."""

from ....runtime.model.blocks import CHOICE_BIAS
from ....runtime.model.mixers import ConvolutionSpec
from .experts import biased_sigmoid, with_experts
from .family import Config, Description, Names, Whole
from .llama import like_llama
from .recurrent import by_tap, with_mixers
from .windows import FULL, layer_kinds

_NAMES = {
    "attention.norm": "operator_norm",
    "attention.query_norm": "self_attn.q_layernorm",
    "attention.key_norm": "self_attn.k_layernorm",
    "attention.output": "self_attn.out_proj",
    "ffn.norm": "ffn_norm",
    "ffn.0.gate": "feed_forward.w1",
    "ffn.0.up": "feed_forward.w3",
    "ffn.0.down": "feed_forward.w2",
    "mixer.input": "conv.in_proj",
    "mixer.convolution": "conv.conv",
    "mixer.output": "conv.out_proj",
}
# For initialising, or stated twice.
_IDLE = (
    "block_dim block_mlp_init_scale block_norm_eps block_out_init_scale block_use_xavier_init "
    "conv_dim conv_dim_out conv_use_xavier_init num_heads"
)


def lfm2(config: Config) -> Description:
    width = config.get("block_ff_dim|intermediate_size")
    multiplier = config.nullable("block_ffn_dim_multiplier", 1.0)
    multiple = config.get("block_multiple_of", 256)
    if config.get("block_auto_adjust_ff_dim", True):
        width = int(2 * width / 3)
        width = width if multiplier is None else -(-int(multiplier * width) // multiple) * multiple
    return _like_lfm2(config, "block_ff_dim|intermediate_size").changed("ffn", neurons=width)


def lfm2_moe(config: Config) -> Description:
    plain, model = range(config.get("num_dense_layers", 2)), _like_lfm2(config, "intermediate_size")
    wide, narrow = map(config.get, ("intermediate_size", "moe_intermediate_size"))
    widths = [wide if layer in plain else narrow for layer in range(config.layers())]
    experts = biased_sigmoid(
        config, config.get("num_experts"), 0, config.get("use_expert_bias", True)
    )
    model = model.named({CHOICE_BIAS: Whole("layers.{}.feed_forward.expert_bias")})
    dense, matrices = model.changed("ffn", neurons=widths), ("w1", "w3", "w2")
    return with_experts(
        config, dense, experts, block="feed_forward", matrices=matrices, plain=plain
    )


def _like_lfm2(config: Config, neurons_key: str) -> Description:
    config.ignore(*_IDLE.split())
    config.require("block_use_swiglu", True)
    config.require("use_pos_enc", True)
    config.assume(rope_theta=1e6, rms_norm_eps=config.get("norm_eps", 1e-5))
    config.override(tie_word_embeddings=config.get("tie_embedding|tie_word_embeddings", True))
    names: Names = {ours: f"layers.{{}}.{theirs}" for ours, theirs in _NAMES.items()}
    model = like_llama(
        config, default_context=128_000, neurons_key=neurons_key, head_norms=True, names=names
    ).named({"decoder.norm": "embedding_norm"}, "shared")
    bias, attention = config.get("conv_bias", False), model.spec.attentions[0]
    convolution = ConvolutionSpec(
        hidden=attention.hidden,
        norm=attention.norm,
        taps=config.get("conv_L_cache", 3),
        convolution_bias=bias,
        bias=bias,
    )
    layers = range(config.layers())
    attending = config.get("full_attn_idxs", layers)
    kinds = layer_kinds(config, [FULL if i in attending else "conv" for i in layers], "conv")
    mixer = convolution, names, {"mixer.convolution": by_tap}
    return with_mixers(model, mixer, [kind == "conv" for kind in kinds])


FAMILIES = {"lfm2": lfm2, "lfm2_moe": lfm2_moe}
