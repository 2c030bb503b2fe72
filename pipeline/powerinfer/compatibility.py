"""Which models PowerInfer computes correctly. It has four fixed graphs, and checks little."""

import math
from collections.abc import Iterator

import msgspec

from ...runtime.model.blocks import AttentionSpec, FeedForwardSpec, NormSpec, RotarySpec, Spec
from ...runtime.model.precision import Weights
from ...runtime.model.spec import LayerSpec, ModelSpec
from ...runtime.system.errors import HotcoldError
from .tensor_names import OPT_CONTEXT

_SHORTEST_WINDOW = 2048  # a longer one becomes the file's context length
# All that its graphs have. Any other block is refused, and any other field that is set.
_ACCEPTED: dict[type[Spec], str] = {
    ModelSpec: "vocabulary hidden max_context tied_head learned_positions final_norm decoder",
    LayerSpec: "blocks parallel",
    AttentionSpec: "hidden norm heads kv_heads head_size scale window rotary qkv_bias output_bias",
    FeedForwardSpec: "hidden norm neurons activation gated bias",
    NormSpec: "kind epsilon",
    RotarySpec: "size theta stretch",
}
_OTHERWISE = "Run the bundle with hotcold"


def powerinfer_family(spec: ModelSpec) -> str:
    """The graph that computes this model. Refuses one that none does."""
    if spec.ffns[0].norm.kind == "rms":
        family = "bamboo" if spec.ffns[0].activation == "drelu" else "llama"
    else:
        family = "opt" if spec.learned_positions else "falcon"
    if reason := next(_differences(spec, family), None):
        raise HotcoldError(f"PowerInfer would run this model wrongly: {reason}.")
    return family


def usable_context(spec: ModelSpec) -> int:
    windows = [attention.window for attention in spec.attentions if attention.window]
    return min([spec.max_context, *windows] + [OPT_CONTEXT] * spec.learned_positions)


def cautions(spec: ModelSpec, weights: Weights) -> Iterator[str]:
    if (context := usable_context(spec)) < spec.max_context:
        yield f"PowerInfer computes this model correctly only up to a context of {context:,}."
    if spec.ffns[0].neurons % 256:
        yield "Run it on the CPU: PowerInfer's GPU path needs a multiple of 256 neurons."
    if weights == "q4_0" and 0 < spec.hidden % 1024 < 512:
        yield "Run it on the CPU, or export f16: PowerInfer's Q4_0 GPU kernel misreads this width."


def _differences(spec: ModelSpec, family: str) -> Iterator[str]:
    if spec.has_encoder or spec.has_experts:
        yield f"it has neither encoders nor experts. {_OTHERWISE}"
    if spec.is_recurrent or any(block.framed for block in spec.blocks):
        yield f"it has neither recurrent layers nor norms on a block's result. {_OTHERWISE}"
    activation = spec.ffns[0].activation
    if activation == "fatrelu":
        yield "it has no FATReLU. To accept plain ReLU instead, trace with --activation relu"
    if activation not in ("relu", "drelu"):
        yield f"it always applies ReLU, not {activation}. Convert it with `hotcold finetune`"
    for need in (need for need, met in _needs(spec, family).items() if not met):
        yield f"its {family} graph needs {need}. {_OTHERWISE}"
    for feature in _not_accepted(spec):
        yield f"its graphs have no {feature}. {_OTHERWISE}"


def _needs(spec: ModelSpec, family: str) -> dict[str, bool]:
    """Of the first layer, and that the others are like it."""
    attention, ffn, layers = spec.attentions[0], spec.ffns[0], spec.decoder
    rotary, size, opt = attention.rotary, attention.head_size, family == "opt"
    gated, parallel = family in ("llama", "bamboo"), family == "falcon"
    biases = {attention.qkv_bias, attention.output_bias, ffn.bias}
    windows = [each.window for each in spec.attentions if 0 < each.window < _SHORTEST_WINDOW]
    unwindowed = {msgspec.structs.replace(each, window=0) for each in spec.attentions}
    return {
        "biases on every matrix" if opt else "no biases": biases == {opt},
        f"{'a' if gated else 'no'} gated FFN": ffn.gated == gated,
        f"{'parallel' if parallel else 'pre-norm'} blocks and a final norm": (
            all(layer.parallel == parallel for layer in layers)
            and not ffn.post_norm
            and spec.final_norm == attention.norm == ffn.norm
        ),
        "a head that is tied to the embedding": not opt or spec.tied_head,
        f"only {'learned' if opt else 'rotary'} positions in every layer": (
            spec.learned_positions == opt and (rotary is None) == opt
        ),
        "heads that share out the hidden size": attention.query_rows == spec.hidden,
        "the usual attention scale": math.isclose(attention.scale, size**-0.5),
        "no norms on queries and keys": not attention.head_norms,
        "no sliding window": not windows,
        "whole heads rotated": not rotary or rotary.size == size,
        "no RoPE scaling but linear": not rotary
        or (len({*rotary.stretch}) < 2 and rotary.gain == 1),
        "unscaled logits": spec.logit_scale == 1,
        "layers that are all alike": (
            len(unwindowed) == len(set(spec.ffns)) == 1
            and len(spec.attentions) == len(spec.ffns) == len(layers)
        ),
        "more than 1,000 neurons in a layer": ffn.neurons > 1000,
        "a hidden size that is a multiple of 64": spec.hidden % 64 == 0,
    }


def _not_accepted(spec: Spec) -> Iterator[str]:
    if type(spec) not in _ACCEPTED:
        yield f"{spec.__struct_config__.tag} blocks"
        return
    for field in msgspec.structs.fields(spec):
        value = getattr(spec, field.name)
        if field.name not in _ACCEPTED[type(spec)].split() and value != field.default:
            yield field.name
        for inner in value if isinstance(value, tuple) else (value,):
            if isinstance(inner, Spec):
                yield from _not_accepted(inner)
