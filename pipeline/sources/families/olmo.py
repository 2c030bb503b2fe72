"""OLMo 2 and 3. A block reads the hidden states as they are, and its result is normalised."""

from ....runtime.model.blocks import RotarySpec
from .family import Config, Description
from .llama import like_llama
from .rope import rotary_of_kind
from .windows import FULL, SLIDING, every, layer_kinds, layer_windows


def olmo2(config: Config, rope: tuple[RotarySpec, int] | None = None) -> Description:
    config.assume(rms_norm_eps=1e-5)
    bias, norms = config.get("attention_bias", False), {"input_norm": False, "output_norm": True}
    model = like_llama(
        config,
        rope=rope,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        wide_norms=True,
        names={
            "attention.output_norm": "layers.{}.post_attention_layernorm",
            "ffn.output_norm": "layers.{}.post_feedforward_layernorm",
        },
    )
    return model.changed("attention", **norms).changed("ffn", **norms)


def olmo3(config: Config) -> Description:
    size = config.get("head_dim", config.get("hidden_size") // config.get("num_attention_heads"))
    theta, kinds = config.get("rope_theta", 500_000), layer_kinds(config, every(4, config))
    ropes = {kind: rotary_of_kind(config, kind, size, theta) for kind in (FULL, SLIDING)}
    model = olmo2(config, (ropes[FULL], config.get("max_position_embeddings", 2048)))
    windows = layer_windows(config, kinds, 4096)
    return model.changed("attention", window=windows, rotary=[ropes[kind] for kind in kinds])


FAMILIES = {"olmo2": olmo2, "olmo3": olmo3}
