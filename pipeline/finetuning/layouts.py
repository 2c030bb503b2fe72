"""Where transformers keeps a family's layers and its FFN, going by the family's tensor names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...runtime.model.blocks import DOWN, GATE, ROUTER
from ...runtime.system.errors import HotcoldError
from ..sources.families import describe
from ..sources.families.family import Description


@dataclass(frozen=True)
class Layout:
    layers: str  # the list of them, in the base model
    slot: str  # the module of this layer that our FFN replaces
    absorbed: tuple[str, ...]  # others, whose work it then does too
    silenced: tuple[str, ...]  # likewise, for those beside it whose output is added to its own
    post_norm: str  # the norm that follows the FFN, if one does
    scale: float  # what the layer multiplies the FFN's output by


def layout_of(description: Description, index: int) -> Layout:
    part = description.spec.decoder_parts[index]
    held = (description, *description.other_spellings)[-1]  # the last is transformers' own
    ffn = description.spec.ffn(part)

    def module(tensor: str) -> tuple[str, str]:
        layers, _, inside = held.sources(part, tensor)[-1].partition(f".{index}.")
        return layers, inside.partition(".")[0]

    (layers, slot), (_, last) = module(ROUTER if ffn.experts else GATE), module(DOWN)
    apart = slot != last  # OPT's FFN is not one module, and Granite's shared experts are in another
    return Layout(
        layers=layers,
        slot=slot,
        absorbed=("activation_fn", last) if apart and not ffn.experts else (),
        silenced=(last,) if apart and ffn.experts else (),
        post_norm=module("ffn.post_norm.gain")[1] if ffn.post_norm else "",
        scale=description.scales.get(DOWN, 1.0),
    )


def check_convertible(settings: dict[str, Any]) -> None:
    description, family = describe(settings), settings["model_type"]
    spec = description.spec
    stock = description.stock_type in (None, family)
    if spec.has_encoder or not stock or spec.ffn_parts != spec.decoder_parts:
        raise HotcoldError(
            f"finetune does not convert the family {family!r}: it needs a decoder-only model that "
            "transformers can run, with an FFN in each layer. `hotcold prepare` takes it as it is."
        )
    if lacking := next(_unconvertible(description), None):
        raise HotcoldError(
            f"finetune does not convert {family!r} models with {lacking}. "
            "`hotcold prepare` takes it as it is."
        )


def _unconvertible(description: Description) -> Iterator[str]:
    ffns = description.spec.ffns
    experts = [ffn.experts for ffn in ffns if ffn.experts]
    features = {
        "norms on the FFN's result": any(ffn.framed for ffn in ffns),
        "recurrent layers": description.spec.is_recurrent,
        "other towers than the text's": description.is_tower,
        "biased, scaled or gated routing": any(
            each.bias or each.choice_bias or each.shared_gate or each.scale != 1 for each in experts
        ),
    }
    return (feature for feature, present in features.items() if present)
