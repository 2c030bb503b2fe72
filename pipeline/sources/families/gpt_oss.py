"""GPT-OSS: attention with sinks, and experts with biases and a clamped activation."""

from ....runtime.model.blocks import (
    DOWN,
    EXPERT_BIASES,
    GATE,
    ROUTER,
    SEGMENT,
    UP,
    ExpertsSpec,
)
from ....runtime.system.errors import HotcoldError
from .experts import routed
from .family import Config, Convert, Description, Names, Whole
from .llama import like_llama
from .windows import every, layer_windows

_EXPERTS = "layers.{}.mlp.experts"
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}


def gpt_oss(config: Config) -> Description:
    if config.given_activation:
        raise HotcoldError("GPT-OSS's activation cannot be replaced. Leave out --activation.")
    config.assume(rope_theta=150_000, rms_norm_eps=1e-5, num_key_value_heads=8)
    if not config.get("rope_parameters|rope_scaling", None):
        config.assume(rope_scaling=_YARN)
    config.ignore("experts_per_token", "initial_context_length")  # both are stated twice
    config.require("swiglu_alpha", 1.702)
    bias = config.get("attention_bias", True)
    dense = like_llama(
        config,
        default_context=131_072,
        default_head_size=64,
        ffn_bias=True,
        qkv_bias=bias,
        output_bias=bias,
        sinks=True,
        names={"attention.sinks": Whole("layers.{}.self_attn.sinks")},
    )
    dense = dense.changed("attention", window=layer_windows(config, every(2, config), 128))
    limit = config.get("swiglu_limit", 7.0)
    dense = dense.changed("ffn", activation="clamped", activation_threshold=limit)
    experts = ExpertsSpec(
        count=config.get("num_local_experts|num_experts", 128),
        routed=config.get("num_experts_per_tok", 4),
        weighting="normalized-softmax",
        bias=True,
    )
    return routed(config, dense, experts, _tensors())


def _tensors() -> tuple[Names, dict[str, Convert]]:
    """Matrices are [experts, inputs, outputs]. Gates and ups alternate."""
    names: Names = {
        ROUTER: "layers.{}.mlp.router",
        DOWN: f"{_EXPERTS}.down_proj",
        EXPERT_BIASES: Whole(f"{_EXPERTS}.down_proj_bias"),
    }
    convert: dict[str, Convert] = {DOWN: lambda stored: stored.flatten(0, 1).T}
    for first, (matrix, name) in enumerate([(GATE, "gate"), (UP, "up")]):
        bias = f"{SEGMENT}.{name}.bias"
        names |= {matrix: f"{_EXPERTS}.gate_up_proj", bias: Whole(f"{_EXPERTS}.gate_up_proj_bias")}
        convert[matrix] = lambda stored, i=first: stored[..., i::2].mT.flatten(0, 1).contiguous()
        convert[bias] = lambda stored, i=first: stored[..., i::2].flatten().contiguous()
    return names, convert


FAMILIES = {"gpt_oss": gpt_oss}
