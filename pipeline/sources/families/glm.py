"""GLM-4.5 and its successors with plain attention: a few dense layers, then experts."""

from ....runtime.model.blocks import CHOICE_BIAS
from .experts import biased_sigmoid, with_experts
from .family import Config, Description, Whole
from .llama import like_llama


def glm4_moe(config: Config) -> Description:
    config.assume(rms_norm_eps=1e-5)
    config.ignore("num_nextn_predict_layers", "num_mtp_layers")
    model = like_llama(
        config,
        default_context=131_072,
        rotary_share=0.5,
        qkv_bias=config.get("attention_bias", False),
        head_norms=config.get("use_qk_norm", False),
        names={CHOICE_BIAS: Whole("layers.{}.mlp.gate.e_score_correction_bias")},
    )
    plain = range(config.get("first_k_dense_replace", 1))
    wide, narrow = map(config.get, ("intermediate_size", "moe_intermediate_size"))
    widths = [wide if layer in plain else narrow for layer in range(config.layers())]
    count, shared = config.get("n_routed_experts"), config.get("n_shared_experts", 1)
    dense, experts = model.changed("ffn", neurons=widths), biased_sigmoid(config, count, shared)
    return with_experts(config, dense, experts, plain=plain, shared="shared_experts")


FAMILIES = {"glm4_moe": glm4_moe}
