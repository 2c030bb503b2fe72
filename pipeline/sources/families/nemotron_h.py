"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention, an MLP or experts."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from ....runtime.model.blocks import (
    DOWN,
    GATE,
    ROUTER,
    AttentionSpec,
    FeedForwardSpec,
    MlpSpec,
    NormSpec,
)
from ....runtime.model.mixers import Mamba2Spec
from ....runtime.model.spec import LayerSpec, ModelSpec
from .experts import biased_sigmoid, each_expert, side_by_side, spelled
from .family import Config, Convert, Description, Names, Whole
from .recurrent import mamba2

if TYPE_CHECKING:
    from torch import Tensor

_MIXER = "layers.{}.mixer"
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
# For initialising and training, for choosing kernels, or stated twice. It has no positions.
_IDLE = (
    "chunk_size expand num_hidden_layers num_logits_to_keep rescale_prenorm_residual norm_eps "
    "rms_norm_eps residual_in_fp32 time_step_floor time_step_max time_step_min time_step_rank "
    "use_mamba_kernels mamba_ssm_cache_dtype rope_theta partial_rotary_factor mamba_proj_bias "
    "num_nextn_predict_layers mtp_hybrid_override_pattern mtp_layers_block_type intermediate_size "
    "moe_shared_expert_overlap n_shared_experts mamba_num_groups mamba_state_dim"
)
_OF_EXPERTS = (
    "n_routed_experts num_experts_per_tok moe_intermediate_size moe_latent_size n_group topk_group "
    "moe_shared_expert_intermediate_size norm_topk_prob routed_scaling_factor"
)


def nemotron_h(config: Config) -> Description:
    config.ignore(*_IDLE.split(), *_OF_EXPERTS.split())
    hidden, pattern = config.get("hidden_size"), _pattern(config)
    norm = NormSpec(kind="rms", epsilon=config.get("layer_norm_epsilon", 1e-5))
    mamba, mamba_names, convert = mamba2(config, _mamba(config, hidden, norm), _MIXER)
    mlp = FeedForwardSpec(
        hidden=hidden,
        norm=norm,
        neurons=config.get("intermediate_size", 21_504),
        bias=config.get("mlp_bias", False),
        **config.activation("mlp_hidden_act", "relu2", gated=False),
    )
    mixture = _mixture(config, mlp) if "E" in pattern else mlp
    blocks: dict[str, Any] = {"M": mamba, "*": _attention(config, hidden, norm), "-": mlp}
    spec = ModelSpec(
        vocabulary=config.get("vocab_size"),
        hidden=hidden,
        max_context=config.get("max_position_embeddings", 4096),
        tied_head=config.get("tie_word_embeddings", False),
        final_norm=norm,
        decoder=tuple(LayerSpec(blocks=(blocks.get(letter, mixture),)) for letter in pattern),
    )
    layer: Names = {
        f"{name}.norm": "layers.{}.norm" for name in ("mixer", "attention", "ffn", "mlp")
    }
    layer |= {
        "attention.qkv": tuple(f"{_MIXER}.{matrix}_proj" for matrix in "qkv"),
        "attention.output": f"{_MIXER}.o_proj",
        "ffn.0.gate": f"{_MIXER}.up_proj",
        "ffn.0.down": f"{_MIXER}.down_proj",
        ROUTER: f"{_MIXER}.gate",
        "ffn.choice_bias": Whole(f"{_MIXER}.gate.e_score_correction_bias"),
        "ffn.to_latent": f"{_MIXER}.fc1_latent_proj",
        "ffn.from_latent": f"{_MIXER}.fc2_latent_proj",
        "mlp.gate": f"{_MIXER}.shared_experts.up_proj",
        "mlp.output": f"{_MIXER}.shared_experts.down_proj",
    }
    shared: Names = {"embedding": "embeddings", "decoder.norm": "norm_f", "head": "lm_head"}
    model = Description(spec, {"shared": shared, "decoder": layer | mamba_names}, convert)
    parts = [f"decoder.{index}" for index, letter in enumerate(pattern) if letter == "E"]
    spellings = [spelled(model, (names, _BY_NEURON), parts) for names in _expert_names(mixture)]
    published = spellings[0].nested("backbone.")
    return replace(published, other_spellings=(*spellings, spellings[1].nested("backbone.")))


def _pattern(config: Config) -> str:
    stated = config.get("layers_block_type|layer_types|hybrid_override_pattern")
    if unknown := set(stated) - {*_LETTERS, *_LETTERS.values()}:
        config.refuse("a layer's type", min(unknown))
    return "".join(_LETTERS.get(kind, kind) for kind in stated)


def _mamba(config: Config, hidden: int, norm: NormSpec) -> Mamba2Spec:
    config.require("mamba_hidden_act", "silu")
    return Mamba2Spec(
        hidden=hidden,
        norm=norm,
        heads=config.get("mamba_num_heads", 128),
        groups=config.get("mamba_n_groups|n_groups", 8),
        key_size=config.get("ssm_state_size", 128),
        value_size=config.get("mamba_head_dim", 64),
        taps=config.get("mamba_d_conv|conv_kernel", 4),
        convolution_bias=config.get("mamba_conv_bias|use_conv_bias", True),
        bias=config.get("use_bias", False),
    )


def _attention(config: Config, hidden: int, norm: NormSpec) -> AttentionSpec:
    config.require("attention_bias", False)
    heads, size = config.get("num_attention_heads"), config.get("head_dim|attention_head_dim", 128)
    kv_heads = config.nullable("num_key_value_heads", 8) or heads
    return AttentionSpec(
        hidden=hidden, norm=norm, heads=heads, kv_heads=kv_heads, head_size=size, scale=size**-0.5
    )


def _mixture(config: Config, mlp: FeedForwardSpec) -> FeedForwardSpec:
    """The shared expert counts as several of the others, unless those are latent."""
    config.require("mlp_bias", False)
    width, latent = config.get("moe_intermediate_size"), config.get("moe_latent_size", 0)
    shared_width = config.get("moe_shared_expert_intermediate_size")
    shared = 0 if latent or shared_width % width else shared_width // width
    experts = biased_sigmoid(config, config.get("n_routed_experts"), shared)
    fields = {"hidden": latent, "outer": mlp.hidden} if latent else {}
    if not shared:
        same = {name: getattr(mlp, name) for name in ("hidden", "norm", "activation", "gated")}
        fields["beside"] = MlpSpec(neurons=shared_width, **same)
    return msgspec.structs.replace(mlp, neurons=width * experts.count, experts=experts, **fields)


def _expert_names(ffn: FeedForwardSpec) -> list[Names]:
    """As published, and stacked as transformers holds them."""
    scored, shared = (ffn.experts.scored, ffn.experts.shared) if ffn.experts else (0, 0)
    single: Names = {}
    stacked: Names = {}
    for ours, theirs in (GATE, "up_proj"), (DOWN, "down_proj"):
        last = (f"{_MIXER}.shared_experts.{theirs}.weight",) * bool(shared)
        single[ours] = each_expert(_MIXER, theirs, scored) + last
        stacked[ours] = (f"{_MIXER}.experts.{theirs}", *last)
    return [single, stacked]


def _one_below_another(*stored: "Tensor") -> "Tensor":
    import torch

    return torch.cat([each.flatten(0, -2) for each in stored])


_BY_NEURON: dict[str, Convert] = {GATE: _one_below_another, DOWN: side_by_side}

FAMILIES = {"nemotron_h": nemotron_h}
