"""Gemma 4: borrowed keys and values, an input for each layer, and an MLP beside any experts."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import msgspec

from ....runtime.model.blocks import DOWN, ROUTER, ExpertsSpec, MlpSpec
from ....runtime.model.mixers import LAYER_TABLE, TokenInputSpec
from ....runtime.model.spec import LAYER_SCALE
from .experts import fused, routed, side_by_side
from .family import Config, Convert, Description, Names, Whole
from .gemma import like_gemma
from .rope import rotary_of_kind
from .windows import FULL, SLIDING, every, layer_kinds, layer_windows

if TYPE_CHECKING:
    from torch import Tensor

_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_SELF = "layers.{}.self_attn"
_SMALLEST_GAIN = 1e-12


def gemma4(config: Config) -> Description:
    config.assume(vocab_size=262_144, head_dim=256, num_key_value_heads=4, rope_parameters=_ROPES)
    if (kinds := layer_kinds(config, every(6, config)))[-1] != FULL:
        kinds = [*kinds[:-1], FULL]  # as transformers makes it
    model = _with_attention(config, kinds)
    if config.get("use_double_wide_mlp", False):
        width = model.spec.ffns[0].neurons
        doubled = [width * (1 if own.lender is None else 2) for own in model.spec.attentions]
        model = model.changed("ffn", neurons=doubled)
    if config.get("hidden_size_per_layer_input", 256):
        model = _with_token_inputs(config, model)
    layers = tuple(msgspec.structs.replace(layer, scaled=True) for layer in model.spec.decoder)
    model = replace(model, spec=msgspec.structs.replace(model.spec, decoder=layers))
    model = model.named({LAYER_SCALE: Whole("layers.{}.layer_scalar")})
    config.ignore(
        "vocab_size_per_layer_input", "num_experts", "top_k_experts", "moe_intermediate_size"
    )
    return _with_experts(config, model) if config.get("enable_moe_block", False) else model


def _with_attention(config: Config, kinds: list[str]) -> Description:
    keys_are_values = config.get("attention_k_eq_v", False)
    local = {name: config.get(name) for name in ("head_dim", "num_key_value_heads")}
    shapes = {SLIDING: local, FULL: local | _global_shape(config, kinds, keys_are_values)}
    ropes = {kind: rotary_of_kind(config, kind, shapes[kind]["head_dim"], 1e4) for kind in shapes}
    rope = ropes[SLIDING], config.get("max_position_embeddings", 131_072)
    cap = config.get("final_logit_softcapping", 0)
    model = like_gemma(config, rope, cap, scale=1.0, head_norms=True, value_norm=True)
    unshared = len(kinds) - config.get("num_kv_shared_layers", 0)
    last = {kind: index for index, kind in enumerate(kinds[:unshared])}
    if set(kinds) - set(last):
        config.refuse("num_kv_shared_layers", len(kinds) - unshared)
    windows = layer_windows(config, kinds, 512)
    model = model.changed(
        "attention",
        head_size=[shapes[kind]["head_dim"] for kind in kinds],
        kv_heads=[shapes[kind]["num_key_value_heads"] for kind in kinds],
        rotary=[ropes[kind] for kind in kinds],
        window=[*windows[:-1], 0],
        lender=[None if index < unshared else last[kind] for index, kind in enumerate(kinds)],
    ).named({"attention.value_norm": f"{_SELF}.k_norm"})
    for index, kind in enumerate(kinds):
        matrices = (
            "q" if index >= unshared else "qkk" if keys_are_values and kind == FULL else "qkv"
        )
        qkv = tuple(f"{_SELF}.{matrix}_proj" for matrix in matrices)
        model = model.named({"attention.qkv": qkv}, f"decoder.{index}")
    return replace(
        model,
        convert={"attention.value_norm.gain": lambda keys: keys.new_ones(len(keys))},  # it has none
        unused=r"layers\.\d+\.self_attn\.[kv]_(proj|norm)\..*",  # where they are borrowed
    )


def _global_shape(config: Config, kinds: list[str], keys_are_values: bool) -> dict[str, int]:
    """As published, or as transformers saves it: by layer."""
    shape = {"head_dim": config.get("global_head_dim", 512)}
    if (heads := config.get("num_global_key_value_heads", None)) and keys_are_values:
        shape["num_key_value_heads"] = heads
    if (stated := config.get("per_layer_config", None)) is None:
        return shape
    by_layer = {int(index): own for index, own in stated.items()}
    shape = next(iter(by_layer.values()), {})
    wanted = {index: shape for index, kind in enumerate(kinds) if kind == FULL and shape}
    if by_layer != wanted or set(shape) - {"head_dim", "num_key_value_heads"}:
        config.refuse("per_layer_config", stated)
    return shape


def _with_token_inputs(config: Config, model: Description) -> Description:
    ffn, width = model.spec.ffns[0], config.get("hidden_size_per_layer_input", 256)
    block = TokenInputSpec(
        hidden=ffn.hidden,
        norm=ffn.norm,
        input_norm=False,
        output_norm=True,
        vocabulary=config.get("vocab_size_per_layer_input", 262_144),
        size=width,
        activation=config.own_activation("hidden_activation", "gelu_pytorch_tanh"),
    )
    model = model.with_blocks([(*layer.blocks, block) for layer in model.spec.decoder]).named(
        {
            "token_input.table": "embed_tokens_per_layer",
            "token_input.embedding": "per_layer_model_projection",
            "token_input.embedding_norm": "per_layer_projection_norm",
            "token_input.gate": "layers.{}.per_layer_input_gate",
            "token_input.output": "layers.{}.per_layer_projection",
            "token_input.output_norm": "layers.{}.post_per_layer_input_norm",
        }
    )
    cuts: dict[str, tuple[slice, ...]] = {}
    for index, part in enumerate(model.spec.decoder_parts):
        own = slice(index * width, (index + 1) * width)
        cuts[f"{part}/{LAYER_TABLE}"] = slice(None), own
        cuts[f"{part}/token_input.embedding.weight"] = (own,)
    scales = {
        LAYER_TABLE: (width / 2) ** 0.5,
        "token_input.embedding.weight": ffn.hidden**-0.5,
        "token_input.embedding_norm.gain": 0.5**0.5,
    }
    return replace(model, cuts=cuts, scales=scales)


def _with_experts(config: Config, model: Description) -> Description:
    activation: Any = config.own_activation("hidden_activation", "gelu_pytorch_tanh")
    same: dict[str, Any] = {"hidden": model.spec.hidden, "norm": model.spec.final_norm}
    mlps = [
        MlpSpec(**same, output_norm=True, neurons=ffn.neurons, activation=activation, gated=True)
        for ffn in model.spec.ffns
    ]
    width = config.get("moe_intermediate_size")
    dense = model.changed("ffn", neurons=width, beside=mlps, sum_norm=True)
    experts = ExpertsSpec(
        count=config.get("num_experts"),
        routed=config.get("top_k_experts"),
        weighting="normalized-softmax",
    )
    names, convert = fused(["experts.gate_up_proj"], ["experts.down_proj"])
    own: Names = {
        "mlp.norm": "pre_feedforward_layernorm",
        "mlp.gate": "mlp.gate_proj",
        "mlp.up": "mlp.up_proj",
        "mlp.output": "mlp.down_proj",
        "mlp.output_norm": "post_feedforward_layernorm_1",
        "ffn.norm": "pre_feedforward_layernorm_2",
        "ffn.output_norm": "post_feedforward_layernorm_2",
        "ffn.sum_norm": "post_feedforward_layernorm",
    }
    names |= {ours: f"layers.{{}}.{theirs}" for ours, theirs in own.items()}
    names[ROUTER] = (
        "layers.{}.router.proj",
        Whole("layers.{}.router.scale"),
        str(names["ffn.norm"]),
    )
    names[DOWN] = ("layers.{}.experts.down_proj", "layers.{}.router.per_expert_scale")
    changed: dict[str, Convert] = {
        ROUTER: _router,
        "ffn.norm.gain": _never_zero,
        DOWN: lambda downs, scales: side_by_side(downs * scales[:, None, None]),
    }
    return routed(config, dense, experts, (names, convert | changed))


def _never_zero(gain: "Tensor") -> "Tensor":
    return gain.where(gain.abs() > _SMALLEST_GAIN, _SMALLEST_GAIN)


def _router(matrix: "Tensor", scale: "Tensor", experts_gain: "Tensor") -> "Tensor":
    """Theirs has a gain of its own. Ours reads what the experts do, so it undoes theirs."""
    return matrix * (scale / _never_zero(experts_gain) / len(scale) ** 0.5)


FAMILIES = {"gemma4_text": gemma4}
