"""The buffers on each GPU: the solver is charged for them, and the backend allocates them."""

from math import prod

import numpy as np

from ..model.backend import SPARE_BUFFERS
from ..model.blocks import CHUNK, FeedForwardSpec, RotarySpec
from ..model.formats import row_bytes
from ..model.spec import ModelSpec

PORTIONS = 32  # partial sums of the down projection for one token
ALIGNMENT = 16
SLACK = 32 * ALIGNMENT  # covers the padding between the arrays of one layer
_STAGING_BYTES = 2**23


def most_neurons(spec: ModelSpec) -> int:
    return max(ffn.neurons for ffn in _ffns(spec))


def rotaries(spec: ModelSpec) -> list[RotarySpec]:
    """Those that differ. Their tables lie in one buffer, in this order."""
    return list({block.rotary: None for block in spec.attentions if block.rotary})


def spare_buffers(spec: ModelSpec) -> dict[str, int]:
    """Their floats, on any device. A model that composes no block has none."""
    widths = [spec.scratch_width and spec.hidden] * 2 + [spec.scratch_width] * 2
    return {name: CHUNK * width for name, width in zip(SPARE_BUFFERS, widths, strict=True)}


def scratch_buffers(spec: ModelSpec, context: int) -> dict[str, tuple[int, type]]:
    """Blocks take turns with them, so each is as large as any block needs."""
    hidden, neurons, ffns = spec.hidden, most_neurons(spec), _ffns(spec)
    mixed = max(block.query_rows for block in spec.attentions)
    experts = max(ffn.expert_count for ffn in ffns)
    slots = max(ffn.experts.routed if ffn.experts else 1 for ffn in ffns)
    packed = hidden + max(f.expert_count + 2 * f.routed_neurons * bool(f.experts) for f in ffns)
    widest_input = max(hidden, mixed, spec.scratch_width)
    widest_row = row_bytes(max(widest_input, neurons), "f16")
    staging = max(widest_row, min(_STAGING_BYTES, neurons * row_bytes(hidden, "f16")))
    floats = {
        "packet": 2 * neurons + 1 + max(CHUNK * (hidden + experts), packed),  # see `Packet`
        "inputs": CHUNK * widest_input,
        "qkv": CHUNK * max(block.qkv_rows for block in spec.attentions),
        "mixed": CHUNK * mixed,
        # Also a router's logits and merits, and a predictor's features.
        "activations": max(neurons, CHUNK * max(2 * experts, *(f.routed_neurons for f in ffns))),
        "sums": max(CHUNK * slots, PORTIONS) * hidden,
        "logits": spec.vocabulary,
        "rotary": context * sum(rotary.size for rotary in rotaries(spec)),
    } | spare_buffers(spec)
    return {name: (count, np.float32) for name, count in floats.items()} | {
        "staging": (staging // 2, np.uint16),  # weights as the bundle stores them
        "streamed_payload": (staging, np.uint8),  # and repacked, during prefill
        "streamed_scales": (staging // 9, np.uint8),
    }


def scratch_bytes(spec: ModelSpec, context: int) -> int:
    """With the final norms and position biases, which any layer may need."""
    buffers = scratch_buffers(spec, context).values()
    vectors = 4 * sum(prod(shape) for shape in spec.stack_tensors().values())
    return sum(count * np.dtype(kind).itemsize for count, kind in buffers) + vectors + SLACK


def _ffns(spec: ModelSpec) -> list[FeedForwardSpec]:
    """The encoder's too."""
    return [block for block in spec.blocks if isinstance(block, FeedForwardSpec)]
