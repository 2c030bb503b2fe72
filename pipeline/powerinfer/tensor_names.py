"""Where our tensors are in a PowerInfer file."""

import numpy as np

from ...runtime.model.blocks import SEGMENT, AttentionSpec
from ...runtime.model.selector import FEATURES, SCORES
from ...runtime.model.spec import SHARED, ModelSpec

FAMILIES = ("llama", "bamboo", "falcon", "opt")
POSITIONS = "position_embd.weight"
OPT_CONTEXT, OPT_SHIFT = 2048, 2  # its table has both's rows, and position 0 is row 2

_MODULES = {
    "embedding": "token_embd",
    "decoder.norm": "output_norm",
    "head": "output",
    "attention.norm": "attn_norm",
    "attention.qkv": "attn_qkv",
    "attention.output": "attn_output",
    "ffn.norm": "ffn_norm",
    f"{SEGMENT}.gate": "ffn_gate",
    f"{SEGMENT}.up": "ffn_up",
    f"{SEGMENT}.down": "ffn_down_t",
    FEATURES: "fc1",
    SCORES: "fc2",
}
_CHANGES = {
    "opt": {f"{SEGMENT}.gate": "ffn_up"},
    "falcon": {
        f"{SEGMENT}.gate": "ffn_up",
        "ffn.norm": "attn_norm",
        "attention.norm": "attn_norm_2",  # a file with one norm for both blocks lacks it
    },
}


def pieces(family: str, spec: ModelSpec, part: str, name: str, rows: int) -> dict[str, np.ndarray]:
    """Their tensors that make up one of ours, each with our numbers of its rows."""
    module, _, kind = name.rpartition(".")
    theirs = (_MODULES | _CHANGES.get(family, {})).get(module)
    if theirs is None or (module in (FEATURES, SCORES) and kind == "bias"):
        return {}
    found = {theirs: np.arange(rows)}
    if theirs == "attn_qkv" and family != "falcon":
        attention = spec.layer(part).attention
        assert attention
        found = _split_qkv(attention, np.arange(rows))
    prefix = "" if part == SHARED else f"blk.{part.partition('.')[2]}."
    suffix = "bias" if kind == "bias" else "weight"
    return {f"{prefix}{piece}.{suffix}": numbers for piece, numbers in found.items()}


def _split_qkv(spec: AttentionSpec, rows: np.ndarray) -> dict[str, np.ndarray]:
    ends = np.cumsum([spec.heads, spec.kv_heads]) * spec.head_size
    queries, keys, values = np.split(rows, ends)
    if spec.rotary:  # it rotates neighbouring rows, not rows half a head apart
        queries, keys = (
            each.reshape(-1, 2, spec.head_size // 2).swapaxes(1, 2).ravel()
            for each in (queries, keys)
        )
    return {"attn_q": queries, "attn_k": keys, "attn_v": values}
