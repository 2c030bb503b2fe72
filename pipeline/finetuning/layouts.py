"""Where transformers keeps a family's layers and its FFN, going by the family's tensor names."""

from dataclasses import dataclass
from typing import Any

from ...runtime.model.blocks import DOWN, GATE
from ...runtime.system.errors import HotcoldError
from ..sources.families import describe
from ..sources.families.family import Description


@dataclass(frozen=True)
class Layout:
    layers: str  # the list of them, in the base model
    slot: str  # the module of this layer that our FFN replaces
    absorbed: tuple[str, ...]  # others, whose work it then does too
    post_norm: str  # the norm that follows the FFN, if one does
    scale: float  # what the layer multiplies the FFN's output by


def layout_of(description: Description, index: int) -> Layout:
    part = description.spec.decoder_parts[index]

    def module(tensor: str) -> tuple[str, str]:
        layers, _, inside = description.sources(part, tensor)[0].partition(f".{index}.")
        return layers, inside.partition(".")[0]

    (layers, slot), (_, last) = module(GATE), module(DOWN)
    return Layout(
        layers=layers,
        slot=slot,
        absorbed=() if slot == last else ("activation_fn", last),  # OPT's FFN is not one module
        post_norm=module("ffn.post_norm.gain")[1] if description.spec.ffn(part).post_norm else "",
        scale=description.scales.get(DOWN, 1.0),
    )


def check_convertible(settings: dict[str, Any]) -> None:
    description, family = describe(settings), settings["model_type"]
    spec = description.spec
    if spec.has_experts:
        raise HotcoldError(
            f"finetune does not convert mixtures of experts, such as this {family!r} model. "
            "Give it to `hotcold prepare` as it is: only its routed experts are read."
        )
    stock = description.stock_type in (None, family)
    if spec.has_encoder or not stock or spec.ffn_parts != spec.decoder_parts:
        raise HotcoldError(
            f"finetune does not convert the family {family!r}: it needs a decoder-only model that "
            "transformers can run, with an FFN in each layer. `hotcold prepare` takes it as it is."
        )
