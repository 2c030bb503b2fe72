"""The kernels' source, their signatures, and the constants that Python shares with them."""

import re
from functools import cache
from pathlib import Path

WARPS, THREADS, TILE, WIDEST_HEAD, CAUSAL = 8, 256, 64, 256, -1
FORMATS = ("f16", "q8_0", "q4_0", "q3", "mxfp4")
ACTIVATIONS = ("relu", "fatrelu", "drelu", "relu2", "silu", "gelu", "gelu_tanh")
PREPARATIONS = ("plain", "rectified", "rms", "layer")
WEIGHTINGS = ("softmax", "normalized-softmax", "normalized-sigmoid")
SET, ADD, ACTIVATE, MULTIPLY = range(4)

_FILES = ("common.cu", "decode.cu", "prompt.cu", "attention.cu", "experts.cu")


def source() -> str:
    return "\n".join((Path(__file__).parent / "kernels" / name).read_text() for name in _FILES)


@cache
def signatures() -> dict[str, list[tuple[str, str]]]:
    """Each kernel's parameters as (type, name), such as ("float*", "output")."""
    kernels = re.findall(r"^KERNEL void (\w+)\((.*?)\)", source(), re.MULTILINE | re.DOTALL)
    return {name: re.findall(r"(\w+\*?) (\w+)(?:,|$)", listed) for name, listed in kernels}
