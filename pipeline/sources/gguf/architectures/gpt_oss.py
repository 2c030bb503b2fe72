"""GPT-OSS. Its checkpoint has each expert's matrices transposed, and gates and ups alternating."""

from ..lazy import Stacked, joined, transposed
from ..translation import Settings, Translation
from .common import MATRICES, POST_NORMS, blocks, experts_of, like_llama, rename_in_layers, windows


def gpt_oss(model: Translation) -> Settings:
    config = like_llama(model, "gpt_oss") | windows(model, period=2)
    if config["rope_parameters"]["rope_type"] == "yarn":  # the first files do not record it
        config["rope_parameters"].setdefault("truncate", False)
    rename_in_layers(model, POST_NORMS | {"ffn_gate_inp": "mlp.router"})
    model.ignore("feed_forward_length")
    width, count = model.same("expert_feed_forward_length"), model.get("expert_count")
    for block, layer in blocks(model):
        experts, module = experts_of(model, block), f"{layer}.mlp.experts"
        gates, ups, downs = (model.take(f"{block}.ffn_{matrix}_exps.bias") for matrix in MATRICES)
        pairs = zip(experts["gate"], experts["up"], strict=True)
        model.tensors |= {
            f"{layer}.self_attn.sinks": model.take(f"{block}.attn_sinks.weight"),
            f"{module}.gate_up_proj": Stacked(
                [transposed(joined(*pair, groups=width)) for pair in pairs]
            ),
            f"{module}.gate_up_proj_bias": Stacked(
                [joined(gates.expert(n), ups.expert(n), groups=width) for n in range(count)]
            ),
            f"{module}.down_proj": Stacked([*map(transposed, experts["down"])]),
            f"{module}.down_proj_bias": downs,
        }
    return config | {
        "intermediate_size": width,
        "num_local_experts": count,
        "num_experts_per_tok": model.get("expert_used_count"),
    }


ARCHITECTURES = {"gpt-oss": gpt_oss}
