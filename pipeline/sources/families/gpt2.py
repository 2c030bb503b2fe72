"""GPT-2."""

from functools import partial
from typing import TYPE_CHECKING

from ....runtime.model.blocks import AttentionSpec, FeedForwardSpec, NormSpec
from ....runtime.model.spec import ModelSpec
from .family import Config, Convert, Description, alike, even_heads

if TYPE_CHECKING:
    from torch import Tensor

_MATRICES = ("attention.qkv", "attention.output", "ffn.0.gate", "ffn.0.down")
_SUMMARY = ("type", "use_proj", "activation", "proj_to_labels")  # of a head for classifying


def gpt2(config: Config) -> Description:
    hidden, heads = config.get("n_embd|hidden_size"), config.get("n_head|num_attention_heads")
    config.ignore("reorder_and_upcast_attn", *(f"summary_{name}" for name in _SUMMARY))
    config.ignore("predict_special_tokens")
    norm = NormSpec(kind="layer", epsilon=config.get("layer_norm_epsilon", 1e-5))
    shape = even_heads(hidden, heads)
    if not config.get("scale_attn_weights", True):
        shape["scale"] = 1
    attention = AttentionSpec(hidden=hidden, norm=norm, **shape, qkv_bias=True, output_bias=True)
    ffn = FeedForwardSpec(
        hidden=hidden,
        norm=norm,
        neurons=config.get("n_inner", 4 * hidden),
        bias=True,
        **config.activation("activation_function", "gelu_new", gated=False),
    )
    spec = ModelSpec(
        vocabulary=config.get("vocab_size"),
        hidden=hidden,
        max_context=config.get("n_positions|max_position_embeddings|n_ctx", 1024),
        tied_head=config.get("tie_word_embeddings", True),
        learned_positions=True,
        final_norm=norm,
        decoder=alike(config.layers("n_layer|num_hidden_layers"), attention, ffn),
    )
    # Its matrices are stored [inputs, outputs].
    convert: dict[str, Convert] = {f"{name}.weight": lambda stored: stored.T for name in _MATRICES}
    if config.get("scale_attn_by_inverse_layer_idx", False):
        for index, part in enumerate(spec.decoder_parts):
            for kind in ("weight", "bias"):
                convert[f"{part}/attention.qkv.{kind}"] = partial(_divide_queries, index + 1)
    return Description(
        spec,
        names={
            "shared": {
                "embedding": "wte",
                "positions": "wpe",
                "decoder.norm": "ln_f",
                "head": "lm_head",
            },
            "decoder": {
                "attention.norm": "h.{}.ln_1",
                "attention.qkv": "h.{}.attn.c_attn",
                "attention.output": "h.{}.attn.c_proj",
                "ffn.norm": "h.{}.ln_2",
                "ffn.0.gate": "h.{}.mlp.c_fc",
                "ffn.0.down": "h.{}.mlp.c_proj",
            },
        },
        convert=convert,
    )


def _divide_queries(divisor: int, stored: "Tensor") -> "Tensor":
    rows = stored.t().clone()
    rows[: len(rows) // 3] /= divisor
    return rows


FAMILIES = {"gpt2": gpt2}
