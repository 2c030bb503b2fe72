"""What the mixtures of experts share: their tensors, stored one by one or fused."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import msgspec

from ...runtime.architecture import ROUTER, SEGMENT, Experts
from .family import Config, Convert, Description, Names

if TYPE_CHECKING:
    from torch import Tensor

_GATE, _UP, _DOWN = (f"{SEGMENT}.{matrix}" for matrix in ("gate", "up", "down"))


def with_experts(
    config: Config,
    dense: Description,
    experts: Experts,
    *,
    block: str,
    matrices: tuple[str, str, str],
    router: str = "gate",
) -> Description:
    """`dense` has one expert's FFN. In a layer's `block`, an expert has gate, up and down."""
    config.ignore("router_aux_loss_coef", "router_jitter_noise")  # for training only
    count = msgspec.convert(experts.count, Annotated[int, msgspec.Meta(ge=1, le=4096)])
    model = dense.architecture
    model = msgspec.structs.replace(model, neurons=count * model.neurons, experts=experts)

    def spelled(names: Names, convert: dict[str, Convert]) -> Description:
        layer = dense.names["decoder"] | names
        return replace(
            dense, architecture=model, names=dense.names | {"decoder": layer}, convert=convert
        )

    separate: Names = {ROUTER: f"layers.{{}}.{block}.{router}"}
    for ours, theirs in zip((_GATE, _UP, _DOWN), matrices, strict=True):
        separate[ours] = tuple(f"layers.{{}}.{block}.experts.{e}.{theirs}" for e in range(count))
    # As transformers 5 holds them, and may save them: [expert, rows, columns], gates above ups.
    fused: Names = {
        ROUTER: "layers.{}.mlp.gate",
        f"{_GATE}.weight": "layers.{}.mlp.experts.gate_up_proj",
        f"{_UP}.weight": "layers.{}.mlp.experts.gate_up_proj",
        f"{_DOWN}.weight": "layers.{}.mlp.experts.down_proj",
    }
    unfuse: dict[str, Convert] = {
        f"{_GATE}.weight": lambda both: both.chunk(2, 1)[0].flatten(0, 1),
        f"{_UP}.weight": lambda both: both.chunk(2, 1)[1].flatten(0, 1),
        f"{_DOWN}.weight": lambda downs: _side_by_side(*downs),
    }
    usual = spelled(separate, {f"{_DOWN}.weight": _side_by_side})
    return replace(usual, other_spellings=(spelled(fused, unfuse),))


def _side_by_side(*downs: "Tensor") -> "Tensor":
    """Laid out so that, once transposed, each expert's rows are together in memory."""
    import torch

    return torch.cat([down.T for down in downs]).T
