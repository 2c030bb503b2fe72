"""How much a checkpoint takes on disk, estimated from its config."""

from math import prod

from ....runtime.model.blocks import DOWN, GATE, UP
from ....runtime.model.spec import SHARED, ModelSpec
from ... import estimates
from .schemes import Settings, scheme_in_config

_SCALE_BITS = 20  # of a group of integers, with its zero point. Four-bit floats have 8.


def checkpoint_bytes(spec: ModelSpec, config: Settings) -> int:
    """Quantisers leave the embedding and the head in 16 bits, and GPT-OSS its attention too."""
    if size := config.get("_stored_bytes"):  # of a GGUF file
        return size
    if not (scheme := scheme_in_config(config)) or not scheme.bits:
        return estimates.checkpoint_bytes(spec, config)
    packed = sum(
        prod(shape)
        for part in spec.parts
        for name, shape in spec.tensors(part).items()
        if part != SHARED and name.endswith(".weight")
        if scheme.method != "mxfp4" or name in (GATE, UP, DOWN)
    )
    bits = float(max(scheme.bits))
    if bits < 8:
        span = min(scheme.spans, default=32 if scheme.method == "mxfp4" else spec.hidden)
        bits += (_SCALE_BITS if scheme.integers else 8) / span
    return round(packed * bits / 8) + 2 * (spec.parameters - packed)
