"""Which of llama.cpp's architectures computes a model. Several families may share one."""

from dataclasses import dataclass
from math import isclose

import msgspec
from msgspec.structs import replace

from ...runtime.model.blocks import RotarySpec, Spec
from ...runtime.model.mixers import Mamba2Spec
from ...runtime.model.spec import LayerSpec, ModelSpec
from ...runtime.system.errors import HotcoldError

# What every file states. Any other field that is set is a trait, so a new one is refused.
_SIZES = """vocabulary hidden max_context tied_head final_norm decoder blocks kind norm heads
kv_heads head_size scale size theta stretch gain neurons activation gated count routed weighting"""


@dataclass(frozen=True)
class Architecture:
    name: str
    needs: str  # traits, with spaces between them
    allows: str = ""
    interleaved: bool = False  # it rotates neighbouring rows, not rows half a head apart
    fused: bool = False  # queries, keys and values are one matrix
    takes_importance: bool = True  # so that llama.cpp's own formats can be made of it

    def fits(self, traits: set[str]) -> bool:
        needs = set(self.needs.split())
        return needs <= traits <= needs | set(self.allows.split())


_SWIGLU, _EXPERTS = "rms rotary gated silu", "experts normalized-softmax"
_LLAMA = "qkv_bias output_bias bias uneven_stretch"
_GRANITE = f"{_LLAMA} embedding_scale logit_scale attention_scale"
GPT_OSS = Architecture(
    "gpt-oss",
    f"rms rotary gated clamped activation_threshold {_EXPERTS} bias qkv_bias output_bias sinks",
    takes_importance=False,
)
NEMOTRON_3 = Architecture("nemotron_h_moe", "nemotron_3", takes_importance=False)
_ARCHITECTURES = (
    GPT_OSS,
    NEMOTRON_3,
    Architecture("llama", _SWIGLU, f"{_LLAMA} {_EXPERTS}", interleaved=True),
    Architecture("granite", _SWIGLU, _GRANITE, interleaved=True),
    Architecture("granitemoe", f"{_SWIGLU} {_EXPERTS}", _GRANITE, interleaved=True),
    Architecture("qwen3", f"{_SWIGLU} head_norms"),
    Architecture("qwen3moe", f"{_SWIGLU} {_EXPERTS} head_norms"),
    Architecture(
        "smallthinker", "rms rotary gated relu experts early", f"{_EXPERTS} normalized-sigmoid"
    ),
    Architecture("arcee", "rms rotary relu2", "uneven_stretch", interleaved=True),
    Architecture("nemotron", "layer rotary relu2", "qkv_bias output_bias bias partial_rotary"),
    Architecture("falcon", "layer rotary gelu parallel", fused=True),
    Architecture("gpt2", "layer gelu learned_positions qkv_bias output_bias bias", fused=True),
)


def architecture_of(spec: ModelSpec) -> Architecture:
    """A ReLU that it lacks gives way to its own activation, which costs the same."""
    traits = _traits(spec)
    stand_ins = [traits - {"relu"} | {other} for other in ("silu", "gelu") if "relu" in traits]
    for candidate in traits, *stand_ins:
        if found := next((each for each in _ARCHITECTURES if each.fits(candidate)), None):
            return found
    raise _refusal("no architecture that it writes has its kinds of layer")


def changes_activation(spec: ModelSpec) -> bool:
    """If so, the file is good for timing only."""
    return not architecture_of(spec).fits(_traits(spec))


def check_writable(spec: ModelSpec, context: int, in_own_format: bool = False) -> None:
    architecture = architecture_of(spec)
    if in_own_format and not architecture.takes_importance:
        raise _refusal("it makes no importance matrix for such layers")
    widths = (spec.hidden, spec.ffns[0].expert_width, spec.attentions[0].query_rows)
    if any(width % 32 for width in widths):
        raise _refusal("its widths are not multiples of 32")
    if architecture is GPT_OSS:
        windows = [each.window for each in spec.attentions]
        if windows != [windows[0] * (1 - index % 2) for index in range(len(windows))]:
            raise _refusal("its windows do not alternate")
        if spec.ffns[0].activation_threshold != 7 or spec.attentions[0].rotary != _plain(spec):
            raise _refusal("its positions are scaled, or its activation has another limit")
    elif narrow := [each.window for each in spec.attentions if 0 < each.window < context]:
        raise _refusal(f"its window of {narrow[0]:,} tokens is less than the {context:,} to be run")


def _refusal(reason: str) -> HotcoldError:
    return HotcoldError(
        f"hotcold cannot write this model for llama.cpp: {reason}. If llama.cpp's converter "
        "takes it, give that file with --gguf. Otherwise compare with --peer transformers."
    )


def _plain(spec: ModelSpec) -> RotarySpec | None:
    rotary = spec.attentions[0].rotary
    return rotary and RotarySpec(size=rotary.size, theta=rotary.theta)


def _is_nemotron_3(spec: ModelSpec) -> bool:
    """Layers of one block, with one kind each of Mamba-2, plain attention and ungated experts."""
    blocks = {type(block): block for block in set(spec.blocks)}
    if len(spec.blocks) != len(spec.decoder) or len(blocks) != len(set(spec.blocks)):
        return False
    ffn, attention = spec.ffns[0], spec.attentions[0]
    records: list[Spec | None] = [spec, *blocks.values(), ffn.experts]
    fields = {field for record in records if record for field in _changed(record)}
    mamba = {"taps", "convolution_bias", "groups", "key_size", "value_size"}
    return (
        fields - set(_SIZES.split()) == mamba | {"experts", "shared", "choice_bias"}
        and Mamba2Spec in blocks
        and (ffn.activation, ffn.gated) == ("relu2", False)
        and isclose(attention.scale, attention.head_size**-0.5)
    )


def _traits(spec: ModelSpec) -> set[str]:
    if _is_nemotron_3(spec):
        return {"nemotron_3"}
    layer, *others = {_without_window(layer) for layer in spec.decoder}
    attention, ffn = layer.attention, layer.ffn
    if others or not (attention and ffn) or layer.blocks != (attention, ffn):
        return set()
    if not attention.norm == ffn.norm == spec.final_norm:
        return set()
    rotary, experts = attention.rotary, ffn.experts
    records: list[Spec | None] = [spec, layer, attention, rotary, ffn, experts]
    fields = {field for record in records if record for field in _changed(record)}
    derived = {
        ffn.norm.kind: True,
        ffn.activation.removesuffix("_tanh"): True,  # llama.cpp's GELU is always the tanh one
        experts.weighting if experts else "": bool(experts),
        "gated": ffn.gated,
        "gated_attention": attention.gated,
        "routing_scale": bool(experts and experts.scale != 1),
        "attention_scale": not isclose(attention.scale, attention.head_size**-0.5),
        "partial_rotary": 0 < attention.rotated < attention.head_size,
        "uneven_stretch": bool(rotary and len(set(rotary.stretch)) > 1),
    }
    return fields - set(_SIZES.split()) | {trait for trait, holds in derived.items() if holds}


def _changed(record: Spec) -> list[str]:
    """Its fields that hold something other than their default."""
    defaults = {field.name: field.default for field in msgspec.structs.fields(record)}
    return [name for name, usual in defaults.items() if getattr(record, name) != usual]


def _without_window(layer: LayerSpec) -> LayerSpec:
    """It changes nothing until a sequence is longer."""
    own = layer.attention
    blocks = (replace(own, window=0) if own and block is own else block for block in layer.blocks)
    return replace(layer, blocks=tuple(blocks))
