"""Which models PowerInfer computes correctly. It has four fixed graphs, and checks little."""

import math
from collections.abc import Iterator

from ...runtime.architecture import Architecture
from ...runtime.errors import HotcoldError
from ...runtime.manifest import Weights
from .tensor_names import OPT_CONTEXT

_SHORTEST_WINDOW = 2048  # a longer one becomes the file's context length


def powerinfer_family(model: Architecture) -> str:
    """The graph that computes this model. Refuses one that none does."""
    if model.norm == "rms":
        family = "bamboo" if model.activation == "drelu" else "llama"
    else:
        family = "falcon" if model.positions == "rotary" else "opt"
    if reason := next(_differences(model, family), None):
        raise HotcoldError(f"PowerInfer would run this model wrongly: {reason}.")
    return family


def usable_context(model: Architecture) -> int:
    limits = [model.max_context, *filter(None, model.windows)]
    return min(limits + [OPT_CONTEXT] * (model.positions == "learned"))


def cautions(model: Architecture, weights: Weights) -> Iterator[str]:
    if (context := usable_context(model)) < model.max_context:
        yield f"PowerInfer computes this model correctly only up to a context of {context:,}."
    if model.neurons % 256:
        yield "Run it on the CPU: PowerInfer's GPU path needs a multiple of 256 neurons."
    if weights == "q4_0" and 0 < model.hidden % 1024 < 512:
        yield "Run it on the CPU, or export f16: PowerInfer's Q4_0 GPU kernel misreads this width."


def _differences(model: Architecture, family: str) -> Iterator[str]:
    if model.has_encoder or model.experts:
        yield "it has neither encoders nor experts. Run the bundle with hotcold"
    if model.activation == "fatrelu":
        yield "it has no FATReLU. To accept plain ReLU instead, trace with --activation relu"
    if model.activation not in ("relu", "drelu"):
        yield f"it always applies ReLU, not {model.activation}. Convert it with `hotcold finetune`"
    biases = {model.qkv_bias, model.output_bias, model.ffn_bias}
    blocks = "parallel" if family == "falcon" else "pre-norm"
    windows = [window for window in model.windows if 0 < window < _SHORTEST_WINDOW]
    needs = {
        "biases on every matrix" if family == "opt" else "no biases": biases == {family == "opt"},
        f"{'a' if model.norm == 'rms' else 'no'} gated FFN": model.gated == (model.norm == "rms"),
        f"{blocks} blocks and a final norm": model.blocks == blocks and model.final_norm,
        "a head that is tied to the embedding": family != "opt" or model.tied_head,
        "rotary positions in every layer": family == "opt" or model.rotates(0),
        "heads that share out the hidden size": model.heads * model.head_size == model.hidden,
        "the usual attention scale": math.isclose(model.attention_scale, model.head_size**-0.5),
        "no norms on queries and keys": not model.head_norms,
        "no sliding window": not windows,
        "whole heads rotated": model.rope_size is None and not model.unrotated_layers,
        "no RoPE scaling but linear": len(set(model.rope_stretch)) < 2 and model.rope_gain == 1,
        "unscaled logits": model.logit_scale == 1,
        "more than 1,000 neurons in a layer": model.neurons > 1000,
        "a hidden size that is a multiple of 64": model.hidden % 64 == 0,
    }
    for need in (need for need, met in needs.items() if not met):
        yield f"its {family} graph needs {need}. Run the bundle with hotcold"
