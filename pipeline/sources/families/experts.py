"""What the mixtures of experts share: their tensors, stored one by one or fused."""

from collections.abc import Container
from dataclasses import replace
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
    block: str,
    matrices: tuple[str, str, str],
    router: str = "gate",
    plain: Container[int] = (),
) -> Description:
    """In a layer's `block`, each expert has its own gate, up and down, or all are fused."""
    count = msgspec.convert(experts.count, Annotated[int, msgspec.Meta(ge=1, le=4096)])
    names: Names = {ROUTER: f"layers.{{}}.{block}.{router}"}
    for ours, theirs in zip((GATE, UP, DOWN), matrices, strict=True):
        names[ours] = tuple(
            f"layers.{{}}.{block}.experts.{expert}.{theirs}.weight" for expert in range(count)
        )
    # As transformers 5 holds them, and may save them.
    stacked = fused(["mlp.experts.gate_up_proj"], ["mlp.experts.down_proj"], router="mlp.gate")
    return routed(config, dense, experts, (names, {DOWN: _side_by_side}), stacked, plain=plain)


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
    return replace(
        model, names=model.names | dict.fromkeys(parts, names), convert=model.convert | own
    )


def fused(gates_and_ups: list[str], downs: list[str], router: str = "") -> Spelling:
    """A layer's tensors that are [rows, columns], or that for each expert. Gates are above ups."""
    both, down = (
        tuple(f"layers.{{}}.{name}" for name in names) for names in (gates_and_ups, downs)
    )
    convert: dict[str, Convert] = {
        GATE: lambda *stored: _halves(0, stored),
        UP: lambda *stored: _halves(1, stored),
        DOWN: _side_by_side,
    }
    return {GATE: both, UP: both, DOWN: down, ROUTER: f"layers.{{}}.{router}"}, convert


def _halves(which: int, stored: tuple["Tensor", ...]) -> "Tensor":
    import torch

    return torch.cat([both.chunk(2, -2)[which].flatten(0, -2) for both in stored])


def _side_by_side(*downs: "Tensor") -> "Tensor":
    """Laid out so that, once transposed, each expert's rows are together in memory."""
    import torch

    return torch.cat([down.mT.flatten(0, -2) for down in downs]).T
