"""The kernels' source, their signatures, and the constants that Python shares with them."""

import re
from functools import cache
from pathlib import Path

WARPS, THREADS, TILE, WIDEST_HEAD, CAUSAL = 8, 256, 64, 512, -1
FORMATS = ("f16", "q8_0", "q4_0", "q3", "mxfp4", "nl4", "nl3", "nl2")
ACTIVATIONS = ("relu", "fatrelu", "drelu", "relu2", "silu", "gelu", "gelu_tanh", "clamped")
PREPARATIONS = ("plain", "rectified", "rms", "layer")
WEIGHTINGS = ("softmax", "normalized-softmax", "normalized-sigmoid")
SET, ADD, ACTIVATE, MULTIPLY = range(4)

_FILES = ("common", "formats", "decode", "prompt", "rows", "attention", "experts", "mixers")


def source() -> str:
    folder = Path(__file__).parent / "kernels"
    return "\n".join((folder / f"{name}.cu").read_text() for name in _FILES)


@cache
def signatures() -> dict[str, list[tuple[str, str]]]:
    """Each kernel's parameters as (type, name), such as ("float*", "output")."""
    kernels = re.findall(r"^KERNEL void (\w+)\((.*?)\)", source(), re.MULTILINE | re.DOTALL)
    return {name: re.findall(r"(\w+\*?) (\w+)(?:,|$)", listed) for name, listed in kernels}
