"""The buffers on each GPU: the solver is charged for them, and the backend allocates them."""

from math import prod

import numpy as np

from ..model.backend import SPARE_BUFFERS
from ..model.blocks import CHUNK, FeedForwardSpec, RotarySpec
from ..model.formats import row_bytes
from ..model.kv import padded_size
from ..model.spec import ModelSpec

GPU_BATCH = 8  # tokens that a GPU decodes together
PORTIONS = 32  # partial sums of the down projection for one token
MOST_SPLITS, PROMPT_PARTS = 32, 8  # and of a head, for a decoded token and for a prompt's
RING = 3  # runs of weights that can be on their way to the GPU
ALIGNMENT = 16
SLACK = 32 * ALIGNMENT  # covers the padding between the arrays of one layer
_STAGING_BYTES = 2**23
_LONGEST_CHUNK, _CHUNK_BYTES = 2048, 2**28


def packet_middle(spec: ModelSpec) -> int:
    """Room for each decoded token's gates and scores: see `Packet`."""
    return 2 * GPU_BATCH * max(ffn.neurons for ffn in _ffns(spec))


def longest_chunk(spec: ModelSpec, context: int) -> int:
    """Of a prompt. Cold weights cross the bus once for each chunk, so it is worth some VRAM."""
    fitting = _CHUNK_BYTES // (4 * sum(_floats_per_token(spec).values())) // 64 * 64
    return max(CHUNK, min(_LONGEST_CHUNK, fitting, context))


def rotaries(spec: ModelSpec) -> list[RotarySpec]:
    """Those that differ. Their tables lie in one buffer, in this order."""
    return list({block.rotary: None for block in spec.attentions if block.rotary})


def spare_widths(spec: ModelSpec) -> dict[str, int]:
    """Their floats for a token, on any device. A model that composes no block has none."""
    widths = [spec.scratch_width and spec.hidden] * 2 + [spec.scratch_width] * 2
    return dict(zip(SPARE_BUFFERS, widths, strict=True))


def _floats_per_token(spec: ModelSpec) -> dict[str, int]:
    ffns, mixed = _ffns(spec), max(block.query_rows for block in spec.attentions)
    experts = max(ffn.expert_count for ffn in ffns)
    slots = [ffn.routed_neurons // ffn.expert_width for ffn in ffns]
    activations = (n * padded_size(ffn.expert_width) for n, ffn in zip(slots, ffns, strict=True))
    return {
        "packet": spec.hidden + experts,
        "inputs": padded_size(max(spec.hidden, mixed, spec.scratch_width)),
        "qkv": max(block.qkv_rows for block in spec.attentions),
        "mixed": mixed,
        "activations": max(2 * experts + 2, *activations),  # or a router's logits and merits
        "sums": max(slots) * spec.hidden,
        "visits": experts,
    } | spare_widths(spec)


def scratch_buffers(spec: ModelSpec, context: int) -> dict[str, tuple[int, type]]:
    """Blocks take turns with them, so each is as large as any block needs."""
    hidden, ffns, widths = spec.hidden, _ffns(spec), _floats_per_token(spec)
    floats = {name: longest_chunk(spec, context) * width for name, width in widths.items()}
    neurons = max(ffn.neurons for ffn in ffns)
    packed = hidden + max(f.expert_count + 2 * f.routed_neurons * bool(f.experts) for f in ffns)
    parts = max(CHUNK * PROMPT_PARTS, GPU_BATCH * MOST_SPLITS)
    partials = parts * max(a.heads * (padded_size(a.head_size) + 2) for a in spec.attentions)
    features = GPU_BATCH * padded_size(neurons)  # a predictor has no more than that
    floats |= {
        "packet": packet_middle(spec) + GPU_BATCH + max(floats["packet"], GPU_BATCH * packed),
        "inputs": max(floats["inputs"], features),
        "activations": max(floats["activations"], features, partials),
        "sums": max(floats["sums"], GPU_BATCH * PORTIONS * hidden),
        "logits": GPU_BATCH * spec.vocabulary,
        "rotary": context * sum(rotary.size for rotary in rotaries(spec)),
    }
    widest_row = row_bytes(max(widths["inputs"], neurons), "f16")
    staging = max(widest_row, min(_STAGING_BYTES, neurons * row_bytes(hidden, "f16")))
    return {name: (count, np.float32) for name, count in floats.items()} | {
        "visits": (floats["visits"] + widths["visits"], np.int32),
        "staging": (RING * staging, np.uint8),  # weights as the bundle stores them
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
