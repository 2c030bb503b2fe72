"""Granite's mixtures of experts, which store all of a layer's experts in two tensors."""

from ....runtime.model.blocks import ExpertsSpec
from .experts import fused, routed
from .family import Config, Description
from .granite import like_granite

SHARED_MLP = ["shared_mlp.input_linear.weight"], ["shared_mlp.output_linear.weight"]
# Gates and ups, downs, and the router: as published, and as transformers 5 holds them.
_SPELLINGS = (
    ("input_linear.weight", "output_linear.weight", "router.layer"),
    ("experts.gate_up_proj", "experts.down_proj", "router"),
)


def granite_moe(config: Config) -> Description:
    return with_granite_experts(config, like_granite(config))


def with_granite_experts(config: Config, dense: Description, shared: int = 0) -> Description:
    """`dense` has one expert's FFN. A shared MLP is as wide as `shared` of those."""
    experts = ExpertsSpec(
        count=config.get("num_local_experts", 8) + shared,
        routed=config.get("num_experts_per_tok", 2) + shared,
        shared=shared,
        weighting="normalized-softmax",
    )
    inputs, outputs = SHARED_MLP if shared else ([], [])
    named = ([f"block_sparse_moe.{name}" for name in names] for names in _SPELLINGS)
    spellings = (fused([both, *inputs], [down, *outputs], router) for both, down, router in named)
    return routed(config, dense, experts, *spellings)


FAMILIES = {"granitemoe": granite_moe}
