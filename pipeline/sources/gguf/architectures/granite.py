"""Granite. The converter names a hybrid that has no Mamba layers after its older relatives."""

from itertools import compress

from ..lazy import Stacked, joined
from ..translation import Settings, Translation
from .common import NORMS, blocks, dense_ffn, experts_of, like_llama, rename_in_layers
from .llama import biases
from .recurrent import mamba2

_MAMBA = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")


def granite(model: Translation) -> Settings:
    mixes = [f"{block}.ssm_in.weight" in model.left for block, _ in blocks(model)]
    model.ignore(*(f"ssm.{key}" for key in _MAMBA))  # stated even if no layer has them
    count = model.get("expert_count", 0)
    shared = model.get("expert_shared_feed_forward_length", 0)
    rotates = model.get("rope.scaling.finetuned", model.architecture != "granitehybrid")
    config = biases(model) | like_llama(model, "granite", permuted=True)
    config |= {
        "attention_multiplier": model.get("attention.scale", 0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": model.get("embedding_scale", 0) or 1,
        "residual_multiplier": model.get("residual_scale", 0) or 1,
        "logits_scaling": model.get("logit_scale", 0) or 1,
    }
    if rotates and not count and not any(mixes):
        model.ignore("expert_used_count")
        return config | dense_ffn(model) | ({"intermediate_size": shared} if shared else {})
    config |= {"model_type": "granitemoe"} | _ffns(model, count)
    if rotates and not shared and not any(mixes):
        return config
    return (
        config
        | (_mamba(model, mixes) if any(mixes) else {})
        | {
            "model_type": "granitemoehybrid",
            "layer_types": ["mamba" if mixed else "attention" for mixed in mixes],
            "position_embedding_type": "rope" if rotates else "nope",
            "shared_intermediate_size": shared or config["intermediate_size"],
        }
    )


def _mamba(model: Translation, mixes: list[bool]) -> Settings:
    heads, inner = model.get("ssm.time_step_rank"), model.get("ssm.inner_size")
    expand, left_over = divmod(inner, model.get("embedding_length"))
    if left_over:
        model.refuse("ssm.inner_size")
    config = {
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_expand": expand,
        "mamba_n_groups": model.get("ssm.group_count"),
        "mamba_d_state": model.get("ssm.state_size"),
        "mamba_d_conv": model.get("ssm.conv_kernel"),
        "mamba_conv_bias": model.has("ssm_conv1d.bias"),
        "mamba_proj_bias": model.has("ssm_in.bias"),
    }
    for block, layer in compress(blocks(model), mixes):
        mamba2(model, block, f"{layer}.mamba")
    return config


def _ffns(model: Translation, count: int) -> Settings:
    """Gates and ups are one tensor in the checkpoint, as are all of a layer's experts."""
    rename_in_layers(model, NORMS | {"ffn_gate_inp": "block_sparse_moe.router.layer"})
    shared = "_shexp" if count else ""
    for block, layer in blocks(model):
        if count:
            experts, module = experts_of(model, block), f"{layer}.block_sparse_moe"
            both = list(map(joined, experts["gate"], experts["up"]))
            model.tensors[f"{module}.input_linear.weight"] = Stacked(both)
            model.tensors[f"{module}.output_linear.weight"] = Stacked(experts["down"])
        if f"{block}.ffn_gate{shared}.weight" in model.left:
            halves = (model.take(f"{block}.ffn_{half}{shared}.weight") for half in ("gate", "up"))
            model.tensors[f"{layer}.shared_mlp.input_linear.weight"] = joined(*halves)
            model.rename(f"{block}.ffn_down{shared}", f"{layer}.shared_mlp.output_linear")
    return {
        "intermediate_size": model.same("feed_forward_length"),
        "num_local_experts": count,
        "num_experts_per_tok": model.get("expert_used_count", 0),
    }


ARCHITECTURES = dict.fromkeys(("granite", "granitemoe", "granitehybrid"), granite)
