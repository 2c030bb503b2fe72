"""The buffers on each GPU: the solver is charged for them, and the backend allocates them."""

import numpy as np

from ..architecture import SHARED, Architecture
from ..model.backend import CHUNK
from ..model.formats import row_bytes

PARTS = 32  # partial sums of the down projection for one token
ALIGNMENT = 16
SLACK = 32 * ALIGNMENT  # covers the padding between the arrays of one layer
_STAGING_BYTES = 2**23


def packet_floats(model: Architecture) -> int:
    """[gates | scores | position | hidden states | routing]: any transfer is one slice of it."""
    return 2 * model.neurons + 1 + CHUNK * (model.hidden + model.expert_count)


def scratch_buffers(model: Architecture, context: int) -> dict[str, tuple[int, type]]:
    mixed = model.heads * model.head_size
    widest_row = row_bytes(max(model.hidden, mixed, model.neurons), "f16")
    staging = max(widest_row, min(_STAGING_BYTES, model.neurons * row_bytes(model.hidden, "f16")))
    slots = model.experts.routed if model.experts else 1
    floats = {
        "packet": packet_floats(model),
        "inputs": CHUNK * max(model.hidden, mixed),
        "qkv": CHUNK * (model.heads + 2 * model.kv_heads) * model.head_size,
        "mixed": CHUNK * mixed,
        # Also a router's logits, and a predictor's features.
        "activations": max(CHUNK * model.routed_neurons, CHUNK * model.expert_count, model.neurons),
        "sums": max(CHUNK * slots, PARTS) * model.hidden,
        "logits": model.vocabulary,
        "rotary": context * model.rotated,
    }
    return {name: (count, np.float32) for name, count in floats.items()} | {
        "staging": (staging // 2, np.uint16),  # weights as the bundle stores them
        "streamed_payload": (staging, np.uint8),  # and repacked, while a prompt passes
        "streamed_scales": (staging // 18, np.uint16),
    }


def scratch_bytes(model: Architecture, context: int) -> int:
    """With the final norms and position biases, which any layer may need."""
    buffers = scratch_buffers(model, context).values()
    vectors = (
        int(np.prod(shape))
        for name, shape in model.shapes(SHARED).items()
        if name != "positions" and not name.endswith(".weight")
    )
    return (
        sum(count * np.dtype(kind).itemsize for count, kind in buffers) + 4 * sum(vectors) + SLACK
    )
