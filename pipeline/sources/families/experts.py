"""What the mixtures of experts share: their tensors, stored one by one or fused."""

from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

import msgspec

from ....runtime.model.blocks import DOWN, GATE, ROUTER, UP, ExpertsSpec
from .family import Config, Convert, Description, Names

if TYPE_CHECKING:
    from torch import Tensor

Spelling = tuple[Names, dict[str, Convert]]  # of a layer's FFN


def with_experts(
    config: Config,
    dense: Description,
    experts: ExpertsSpec,
    *,
    block: str = "mlp",
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    router: str = "gate",
    plain: Container[int] = (),
    shared: str = "",
) -> Description:
    """In a layer's `block`, each expert has its own gate, up and down, or all are fused.

    `shared` is the module there that holds any shared experts, as one MLP.
    """

    def beside(module: str, matrix: str) -> tuple[str, ...]:
        return (f"layers.{{}}.{module}.{shared}.{matrix}.weight",) * bool(experts.shared)

    def routers(module: str, name: str) -> tuple[str, ...]:
        gates = [f"{shared}_gate"] * experts.shared_gate
        return tuple(f"layers.{{}}.{module}.{each}" for each in (name, *gates))

    single: Names = {ROUTER: routers(block, router)}
    # As transformers 5 holds them, and may save them.
    held = "mlp" if block == "block_sparse_moe" else block
    stacked: Names = {ROUTER: routers(held, "gate")}
    for ours, theirs in zip((GATE, UP, DOWN), matrices, strict=True):
        each = each_expert(f"layers.{{}}.{block}", theirs, experts.scored)
        single[ours] = each + beside(block, theirs)
        fused_name = "down_proj" if ours == DOWN else "gate_up_proj"
        stacked[ours] = (f"layers.{{}}.{held}.experts.{fused_name}", *beside(held, theirs))
    halves: dict[str, Convert] = {GATE: partial(_half_of_stack, 0), UP: partial(_half_of_stack, 1)}
    downs: dict[str, Convert] = {DOWN: side_by_side}
    return routed(config, dense, experts, (single, downs), (stacked, halves | downs), plain=plain)


def each_expert(module: str, matrix: str, count: int) -> tuple[str, ...]:
    count = msgspec.convert(count, Annotated[int, msgspec.Meta(ge=0, le=4096)])
    return tuple(f"{module}.experts.{expert}.{matrix}.weight" for expert in range(count))


def whole_experts(config: Config, shared_key: str, expert_key: str) -> int:
    """A shared MLP is run as so many experts that take every token. The keys are of widths."""
    count, left_over = divmod(config.get(shared_key), config.get(expert_key))
    if left_over:
        config.refuse(shared_key, config.get(shared_key))
    return count


def biased_sigmoid(config: Config, count: int, shared: int, biased: bool = True) -> ExpertsSpec:
    """DeepSeek's router, without its groups of experts."""
    config.require("topk_group", config.get("n_group", 1))
    config.require("norm_topk_prob", True)
    return ExpertsSpec(
        count=count + shared,
        routed=config.get("num_experts_per_tok") + shared,
        shared=shared,
        weighting="normalized-sigmoid",
        scale=config.get("routed_scaling_factor", 1.0),
        choice_bias=biased,
    )


def routed(
    config: Config,
    dense: Description,
    experts: ExpertsSpec,
    *spellings: Spelling,
    plain: Container[int] = (),
) -> Description:
    """Each FFN of `dense` becomes one expert of many, except in the layers that stay `plain`."""
    config.ignore("router_aux_loss_coef", "router_jitter_noise")  # for training only
    ffns = list(enumerate(dense.spec.ffns))
    model = dense.changed(
        "ffn",
        neurons=[ffn.neurons * (1 if index in plain else experts.count) for index, ffn in ffns],
        experts=[None if index in plain else experts for index, _ in ffns],
    )
    parts = [part for index, part in enumerate(model.spec.ffn_parts) if index not in plain]
    usual, *others = (spelled(model, spelling, parts) for spelling in spellings)
    return replace(usual, other_spellings=tuple(others))


def spelled(model: Description, spelling: Spelling, parts: list[str]) -> Description:
    names, convert = spelling
    own = {f"{part}/{tensor}": convert[tensor] for part in parts for tensor in convert}
    named = {part: model.names.get(part, {}) | names for part in parts}
    return replace(model, names=model.names | named, convert=model.convert | own)


def fused(gates_and_ups: list[str], downs: list[str], router: str = "") -> Spelling:
    """A layer's tensors that are [rows, columns], or that for each expert. Gates are above ups."""
    both, down = (
        tuple(f"layers.{{}}.{name}" for name in names) for names in (gates_and_ups, downs)
    )
    convert: dict[str, Convert] = {
        GATE: lambda *stored: _halves(0, stored),
        UP: lambda *stored: _halves(1, stored),
        DOWN: side_by_side,
    }
    return {GATE: both, UP: both, DOWN: down, ROUTER: f"layers.{{}}.{router}"}, convert


def _halves(which: int, stored: tuple["Tensor", ...]) -> "Tensor":
    return _joined([both.chunk(2, -2)[which].flatten(0, -2) for both in stored])


def _half_of_stack(which: int, *stored: "Tensor") -> "Tensor":
    """Only the routed experts are fused. A shared MLP's matrix is taken whole."""
    return _joined([_halves(which, (each,)) if each.ndim == 3 else each for each in stored])


def side_by_side(*downs: "Tensor") -> "Tensor":
    """Laid out so that, once transposed, each expert's rows are together in memory."""
    return _joined([down.mT.flatten(0, -2) for down in downs]).T


def _joined(matrices: list["Tensor"]) -> "Tensor":
    """One alone is not copied."""
    import torch

    return torch.cat(matrices) if matrices[1:] else matrices[0]
