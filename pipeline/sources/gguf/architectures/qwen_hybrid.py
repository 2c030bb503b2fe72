"""Qwen3-Next and Qwen3.5, which have Gated DeltaNet in most layers."""

from collections.abc import Callable

import numpy as np

from ..lazy import Lazy, changed, joined, reshaped
from ..translation import Settings, Translation
from .common import (
    MLP,
    POST_NORMS,
    blocks,
    less_one,
    like_llama,
    rename_in_layers,
    shared_expert,
)
from .qwen import qwen_experts
from .recurrent import depthwise, log_rates


class _DeltaNet:
    def __init__(self, model: Translation) -> None:
        self.groups, self.heads = model.get("ssm.group_count"), model.get("ssm.time_step_rank")
        self.key_size, self.inner = model.get("ssm.state_size"), model.get("ssm.inner_size")
        self.keys, self.value_size = self.groups * self.key_size, self.inner // self.heads

    def regrouped(self, stored: Lazy, first: int = 0, axis: int = 0) -> Lazy:
        """From `first` on, the file's value heads cycle through the key heads. Theirs do not."""

        def regroup(values: np.ndarray) -> np.ndarray:
            places = np.arange(values.shape[axis])
            by_head = places[first:].reshape(self.heads // self.groups, self.groups, -1)
            return values.take([*places[:first], *by_head.swapaxes(0, 1).ravel()], axis)

        return changed(regroup, stored)


def qwen3_next(model: Translation) -> Settings:
    return _hybrid(model, "qwen3_next", _by_key_head) | _experts(model)


def qwen3_5(model: Translation) -> Settings:
    rename_in_layers(model, MLP)
    width = model.same("feed_forward_length")
    return _hybrid(model, "qwen3_5_text", _apart) | {"intermediate_size": width}


def qwen3_5_moe(model: Translation) -> Settings:
    config = _hybrid(model, "qwen3_5_moe_text", _apart) | _experts(model)
    del config["norm_topk_prob"]  # it has no such switch
    return config


def _hybrid(
    model: Translation,
    model_type: str,
    mixer: Callable[[Translation, str, _DeltaNet], dict[str, Lazy]],
) -> Settings:
    model.ignore("full_attention_interval", "attention.recurrent_layers")  # the tensors tell
    net, kinds = _DeltaNet(model), []
    for block, layer in blocks(model):
        mixes = f"{block}.ssm_out.weight" in model.left
        kinds.append("linear_attention" if mixes else "full_attention")
        if mixes:
            model.rename(f"{block}.ssm_norm", f"{layer}.linear_attn.norm")
            own = mixer(model, block, net)
            model.tensors |= {f"{layer}.linear_attn.{name}": own[name] for name in own}
    rename_in_layers(model, POST_NORMS, less_one)
    config = like_llama(model, model_type, norm=less_one)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {
        "layer_types": kinds,
        "linear_conv_kernel_dim": model.get("ssm.conv_kernel"),
        "linear_num_key_heads": net.groups,
        "linear_num_value_heads": net.heads,
        "linear_key_head_dim": net.key_size,
        "linear_value_head_dim": net.value_size,
    }


def _shared_by_both(model: Translation, block: str) -> dict[str, Lazy]:
    return {
        "conv1d.weight": depthwise(model.take(f"{block}.ssm_conv1d.weight")),
        "dt_bias": model.take(f"{block}.ssm_dt.bias"),
        "A_log": log_rates(model.take(f"{block}.ssm_a")),
        "out_proj.weight": model.take(f"{block}.ssm_out.weight"),
    }


def _by_key_head(model: Translation, block: str, net: _DeltaNet) -> dict[str, Lazy]:
    inputs: Lazy
    if f"{block}.ssm_in.weight" in model.left:  # the first files kept it whole
        inputs = model.take(f"{block}.ssm_in.weight")
    else:
        model.split(f"{block}.attn_qkv", attn_q=net.keys, attn_k=net.keys, attn_v=net.inner)
        parts = (model.take(f"{block}.attn_{name}.weight") for name in ("q", "k", "v", "gate"))
        inputs = joined(*parts, groups=net.groups)
    return _shared_by_both(model, block) | {
        "in_proj_qkvz.weight": inputs,
        "in_proj_ba.weight": model.take(f"{block}.ssm_ba.weight"),
    }


def _apart(model: Translation, block: str, net: _DeltaNet) -> dict[str, Lazy]:
    model.split(f"{block}.attn_qkv_gate", attn_qkv=2 * net.keys + net.inner, attn_gate=net.inner)
    model.split(f"{block}.ssm_beta_alpha", ssm_beta=net.heads, ssm_alpha=net.heads)
    inputs = {"qkv": "attn_qkv", "z": "attn_gate", "b": "ssm_beta", "a": "ssm_alpha"}
    stored = _shared_by_both(model, block) | {
        f"in_proj_{theirs}.weight": model.take(f"{block}.{name}.weight")
        for theirs, name in inputs.items()
    }
    firsts = dict.fromkeys(("in_proj_qkv.weight", "conv1d.weight"), 2 * net.keys)
    return {
        name: net.regrouped(tensor, firsts.get(name, 0), axis=int(name == "out_proj.weight"))
        for name, tensor in stored.items()
    }


def _experts(model: Translation) -> Settings:
    rename_in_layers(model, shared_expert("mlp.shared_expert"))
    for block, layer in blocks(model):
        gate = model.take(f"{block}.ffn_gate_inp_shexp.weight")
        model.tensors[f"{layer}.mlp.shared_expert_gate.weight"] = reshaped(gate, 1, gate.shape[-1])
    width = model.get("expert_shared_feed_forward_length")
    return qwen_experts(model) | {"shared_expert_intermediate_size": width}


ARCHITECTURES = {"qwen3next": qwen3_next, "qwen35": qwen3_5, "qwen35moe": qwen3_5_moe}
