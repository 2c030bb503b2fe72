"""The kernels' source, their signatures, and the constants that Python shares with them."""

import re
from functools import cache
from pathlib import Path

WARPS, THREADS, WIDEST_HEAD, CAUSAL = 8, 256, 512, -1
TILE, TILE_COLUMNS, TOGETHER = 64, 128, 4
FORMATS = ("f16", "q8_0", "q4_0", "q3", "mxfp4", "nl4", "nl3", "nl2")
ACTIVATIONS = ("relu", "fatrelu", "drelu", "relu2", "silu", "gelu", "gelu_tanh", "clamped")
PREPARATIONS = ("plain", "rectified", "rms", "layer")
WEIGHTINGS = ("softmax", "normalized-softmax", "normalized-sigmoid")
SET, ADD, ACTIVATE, MULTIPLY = range(4)
# Dynamic shared memory: the kernels assert that theirs fits.
SHARED_BYTES = {"multiply": 34_816, "attend_split": 39_424, "attend_tiles": 45_840}

_FILES = """instructions common inputs formats fragments decode down prompt prompt_tiles rows heads
    attention attention_tiles experts mixers"""


def source() -> str:
    folder = Path(__file__).parent / "kernels"
    sizes = [f"#define {name.upper()}_BYTES {size}" for name, size in SHARED_BYTES.items()]
    texts = [(folder / f"{name}.cu").read_text("utf-8") for name in _FILES.split()]
    return "\n".join(sizes + texts)


@cache
def signatures() -> dict[str, list[tuple[str, str]]]:
    """Each kernel's parameters as (type, name), such as ("float*", "output")."""
    text = source().replace("\\\n", "")
    for name, listed in re.findall(r"^#define (\w+_PARAMETERS) (.*)", text, re.MULTILINE):
        text = text.replace(name, listed)
    kernels = re.findall(r"^KERNEL void (\w+)\((.*?)\)", text, re.MULTILINE | re.DOTALL)
    return {name: re.findall(r"(\w+\*?) (\w+)(?:,|$)", listed) for name, listed in kernels}
