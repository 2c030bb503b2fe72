"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ....runtime.model.blocks import ExpertsSpec
from ....runtime.model.mixers import DeltaNetSpec
from .experts import whole_experts, with_experts
from .family import Config, Convert, Description, gains_from_zero
from .llama import like_llama
from .recurrent import Mixer, by_tap, recurrent_names, with_mixers
from .windows import every, layer_kinds

if TYPE_CHECKING:
    from torch import Tensor

_MODULE, _LINEAR = "layers.{}.linear_attn", "linear_attention"


def qwen3_5(config: Config) -> Description:
    config.require("mlp_only_layers", [])
    return _hybrid(config, "intermediate_size", _stored_apart)


def qwen3_5_moe(config: Config) -> Description:
    return _with_experts(config, _hybrid(config, "moe_intermediate_size", _stored_apart), True)


def qwen3_next(config: Config) -> Description:
    config.ignore("intermediate_size")  # of layers without experts, which none has
    config.require("decoder_sparse_step", 1)
    dense = _hybrid(config, "moe_intermediate_size", _stored_by_group)
    return _with_experts(config, dense, config.get("norm_topk_prob", True))


def _hybrid(
    config: Config, neurons_key: str, stored: Callable[[DeltaNetSpec], Mixer]
) -> Description:
    config.ignore("mrope_section", "mrope_interleaved")  # for text it is plain RoPE
    config.ignore("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype")
    config.require("attn_output_gate", True)
    config.require("attention_bias", False)
    config.require("hidden_act", "silu")  # the convolutions' too
    model = like_llama(
        config,
        default_context=32_768,
        default_head_size=256,
        rotary_share=0.25,
        neurons_key=neurons_key,
        head_norms=True,
    ).changed("attention", gated=True)
    attention = model.spec.attentions[0]
    model = replace(model, convert={"attention.qkv.weight": partial(_gates_last, attention.heads)})
    delta_net = DeltaNetSpec(
        hidden=attention.hidden,
        norm=attention.norm,
        heads=config.get("linear_num_value_heads", 32),
        groups=config.get("linear_num_key_heads", 16),
        key_size=config.get("linear_key_head_dim", 128),
        value_size=config.get("linear_value_head_dim", 128),
        taps=config.get("linear_conv_kernel_dim", 4),
    )
    spec, names, convert = stored(delta_net)
    convert |= {
        "mixer.convolution": by_tap,
        "mixer.rates": lambda logs: logs.exp(),
        "mixer.inner_norm.gain": lambda gain: gain.repeat(delta_net.heads),
    }
    usual = every(config.get("full_attention_interval", 4), config, _LINEAR)
    mixes = [kind == _LINEAR for kind in layer_kinds(config, usual, _LINEAR)]
    mixer = spec, recurrent_names(_MODULE) | names, convert
    return gains_from_zero(with_mixers(model, mixer, mixes))


def _gates_last(heads: int, gated: "Tensor", keys: "Tensor", values: "Tensor") -> "Tensor":
    """They keep each head's gate below its query."""
    import torch

    queries, gates = (half.flatten(0, 1) for half in gated.unflatten(0, (heads, 2, -1)).unbind(1))
    return torch.cat([queries, keys, values, gates])


def _stored_apart(spec: DeltaNetSpec) -> Mixer:
    matrices = tuple(f"{_MODULE}.in_proj_{name}" for name in ("qkv", "z", "a", "b"))
    return spec, {"mixer.input": matrices}, {}


def _stored_by_group(spec: DeltaNetSpec) -> Mixer:
    def inputs(qkvz: "Tensor", ba: "Tensor") -> "Tensor":
        import torch

        sizes = [spec.key_size] * 2 + [spec.inner // spec.groups] * 2
        first = qkvz.unflatten(0, (spec.groups, -1)).split(sizes, 1)
        strengths, steps = ba.unflatten(0, (spec.groups, 2, -1)).unbind(1)
        return torch.cat([rows.flatten(0, 1) for rows in (*first, steps, strengths)])

    convert: dict[str, Convert] = {"mixer.input.weight": inputs}
    return spec, {"mixer.input": (f"{_MODULE}.in_proj_qkvz", f"{_MODULE}.in_proj_ba")}, convert


def _with_experts(config: Config, dense: Description, normalized: bool) -> Description:
    config.require("mlp_only_layers", [])
    shared = whole_experts(config, "shared_expert_intermediate_size", "moe_intermediate_size")
    experts = ExpertsSpec(
        count=config.get("num_experts") + shared,
        routed=config.get("num_experts_per_tok") + shared,
        shared=shared,
        shared_gate=True,
        weighting="normalized-softmax" if normalized else "softmax",
    )
    return with_experts(config, dense, experts, shared="shared_expert")


FAMILIES = {"qwen3_next": qwen3_next, "qwen3_5_text": qwen3_5, "qwen3_5_moe_text": qwen3_5_moe}
