"""What nearly all architectures share: sizes, attention, an FFN, and experts."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...families.windows import FULL, SLIDING
from ..lazy import Change
from ..packed import Packed
from ..translation import Settings, Translation
from .rope import rope_settings

NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
POST_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
MATRICES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
MLP = {f"ffn_{ours}": f"mlp.{theirs}" for ours, theirs in MATRICES.items()}
SOFTMAX, SIGMOID = 1, 2  # as expert_gating_func has them
_MOST_EXPERTS = 4096


def blocks(model: Translation, stack: str = "model.layers") -> Iterator[tuple[str, str]]:
    """How each layer's names start, in the file and in the checkpoint."""
    return ((f"blk.{layer}", f"{stack}.{layer}") for layer in model.layers)


def rename_in_layers(
    model: Translation,
    names: dict[str, str],
    change: Change | None = None,
    stack: str = "model.layers",
) -> None:
    for block, layer in blocks(model, stack):
        for old, new in names.items():
            model.rename(f"{block}.{old}", f"{layer}.{new}", change)


def head_size(model: Translation) -> int:
    even = model.get("embedding_length") // model.same("attention.head_count")
    size = model.get("attention.key_length", even)
    model.require("attention.value_length", size)
    return size


def sizes(model: Translation, model_type: str, kv_heads: int = 0) -> Settings:
    heads = model.same("attention.head_count")
    if "token_embd.weight" not in model.left:
        model.take("token_embd.weight")  # which says so
    return {
        "model_type": model_type,
        "vocab_size": model.left["token_embd.weight"].shape[0],
        "hidden_size": model.get("embedding_length"),
        "num_hidden_layers": len(model.layers),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads or model.same("attention.head_count_kv", heads),
        "head_dim": head_size(model),
        "max_position_embeddings": model.get("context_length"),
        "tie_word_embeddings": "output.weight" not in model.left,
    }


def like_llama(
    model: Translation,
    model_type: str,
    *,
    permuted: bool = False,
    norm: Change | None = None,
    output: str = "o_proj",
) -> Settings:
    """All but the layers' own norms and FFNs. `norm` gives back a norm's stored weight."""
    config = sizes(model, model_type) | rope_settings(model, head_size(model))
    rename_ends(model, norm)
    for block, layer in blocks(model):
        attention(model, block, f"{layer}.self_attn", config, permuted, norm, output)
    return config | {"rms_norm_eps": model.get("attention.layer_norm_rms_epsilon")}


def rename_ends(model: Translation, norm: Change | None = None) -> None:
    model.rename("token_embd", "model.embed_tokens")
    model.rename("output_norm", "model.norm", norm)
    model.rename("output", "lm_head")


def less_one(gain: np.ndarray) -> np.ndarray:
    """For families whose gain is 1 + w. The file has the sum."""
    return gain - 1


def windows(model: Translation, period: int, default: int = 0) -> Settings:
    """Unless the file lists them, the last of each `period` layers has none."""
    window = model.get("attention.sliding_window", default)
    if isinstance(slides := model.get("attention.sliding_window_pattern", period), int):
        slides = [not slides or (layer + 1) % slides for layer in model.layers]
    kinds = [SLIDING if window and slides[layer] else FULL for layer in model.layers]
    return {"layer_types": kinds, "sliding_window": window or None}


def attention(
    model: Translation,
    block: str,
    module: str,
    config: Settings,
    permuted: bool = False,
    norm: Change | None = None,
    output: str = "o_proj",
) -> None:
    size = config["head_dim"]
    if f"{block}.attn_output.weight" not in model.left:  # a recurrent layer
        return
    if fused := model.left.get(f"{block}.attn_qkv.weight"):
        rows = config["num_key_value_heads"] * size
        model.split(f"{block}.attn_qkv", attn_q=fused.shape[0] - 2 * rows, attn_k=rows, attn_v=rows)
    for letter in "qkv":
        change = partial(_unpermute, size) if permuted and letter != "v" else None
        model.rename(f"{block}.attn_{letter}", f"{module}.{letter}_proj", change)
        model.rename(f"{block}.attn_{letter}_norm", f"{module}.{letter}_norm", norm)
    model.rename(f"{block}.attn_output", f"{module}.{output}")


def _unpermute(head_size: int, rows: np.ndarray) -> np.ndarray:
    """The file rotates neighbouring rows, and the checkpoint rows half a head apart."""
    return rows.reshape(-1, head_size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def dense_ffn(model: Translation, norms: dict[str, str] = NORMS) -> Settings:
    rename_in_layers(model, norms | MLP)
    return {"intermediate_size": model.same("feed_forward_length")}


def experts_of(model: Translation, block: str) -> dict[str, list[Packed]]:
    """Each expert's `gate`, `up` and `down`, as far as the block has those."""
    if not 0 < (count := model.get("expert_count")) <= _MOST_EXPERTS:
        model.refuse("expert_count")
    found = {}
    for matrix in (*MATRICES, "gate_up"):
        if stored := model.left.pop(f"{block}.ffn_{matrix}_exps.weight", None):
            if stored.shape[:-2] != (count,):
                raise ValueError(f"{block} does not have {count} experts")
            found[matrix] = list(map(stored.expert, range(count)))
        elif f"{block}.ffn_{matrix}.0.weight" in model.left:  # as the first Mixtral files do
            found[matrix] = [model.take(f"{block}.ffn_{matrix}.{n}.weight") for n in range(count)]
    if both := found.pop("gate_up", None):
        half = both[0].shape[0] // 2
        found["gate"], found["up"] = ([e.rows(first, half) for e in both] for first in (0, half))
    return found


def single_experts(
    model: Translation,
    module: str,
    matrices: dict[str, str] = MATRICES,
    stack: str = "model.layers",
) -> None:
    """Each under a name of its own, so that it can be read alone. With the router."""
    for block, layer in blocks(model, stack):
        model.rename(f"{block}.ffn_gate_inp", f"{layer}.{module}.gate")
        for matrix, experts in experts_of(model, block).items():
            for number, expert in enumerate(experts):
                name = f"{layer}.{module}.experts.{number}.{matrices[matrix]}.weight"
                model.tensors[name] = expert


def shared_expert(module: str) -> dict[str, str]:
    return {f"ffn_{ours}_shexp": f"{module}.{theirs}" for ours, theirs in MATRICES.items()}


def biased_router(
    model: Translation, bias_name: str, stack: str = "model.layers", normalized: bool = False
) -> Settings:
    """Sigmoid scores, with a bias that counts only in choosing."""
    model.require("expert_gating_func", SIGMOID)
    for block, layer in blocks(model, stack):
        if bias := model.left.pop(f"{block}.exp_probs_b.bias", None):
            model.tensors[f"{layer}.{bias_name}"] = bias
    return model.stated(n_group="expert_group_count", topk_group="expert_group_used_count") | {
        "num_experts_per_tok": model.same("expert_used_count"),
        "moe_intermediate_size": model.same("expert_feed_forward_length"),
        "norm_topk_prob": model.get("expert_weights_norm", normalized),
        "routed_scaling_factor": model.get("expert_weights_scale", 0) or 1.0,
    }
