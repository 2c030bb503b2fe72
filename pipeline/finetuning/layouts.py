"""Where each family keeps its layers and its FFN, in transformers."""

from dataclasses import dataclass, field
from typing import Any

from ...runtime.errors import HotcoldError


@dataclass(frozen=True)
class Layout:
    layers: str = "model.layers"
    slot: str = "mlp"  # the module of a layer that our FFN replaces
    absorbed: tuple[str, ...] = ()  # others, whose work it then does too
    matrices: dict[str, str] = field(
        default_factory=lambda: {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    )
    transposed: bool = False  # stored [inputs, outputs]
    activation_key: str = "hidden_act"
    post_norm: str = ""  # the norm that follows the FFN, in a model with post-norm blocks


_UNGATED = {"gate": "mlp.up_proj", "down": "mlp.down_proj"}
_FOURFOLD = {"gate": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"}
LAYOUTS = {
    "arcee": Layout(matrices=_UNGATED),
    "falcon": Layout("transformer.h", matrices=_FOURFOLD, activation_key="activation"),
    "gpt2": Layout(
        "transformer.h",
        matrices={"gate": "mlp.c_fc", "down": "mlp.c_proj"},
        transposed=True,
        activation_key="activation_function",
    ),
    "llama": Layout(),
    "mistral": Layout(),
    "nemotron": Layout(matrices=_UNGATED),
    "opt": Layout(
        "model.decoder.layers",
        slot="fc1",
        absorbed=("activation_fn", "fc2"),
        matrices={"gate": "fc1", "down": "fc2"},
        activation_key="activation_function",
        post_norm="final_layer_norm",
    ),
    "persimmon": Layout(matrices=_FOURFOLD),
    "qwen2": Layout(),
    "qwen3": Layout(),
}


def layout_of(settings: dict[str, Any]) -> Layout:
    if (family := settings.get("model_type")) not in LAYOUTS:
        if any(value and "experts" in name for name, value in settings.items()):
            raise HotcoldError(
                f"finetune does not convert mixtures of experts, such as this {family!r} model. "
                "Give it to `hotcold prepare` as it is: only its routed experts are read."
            )
        raise HotcoldError(
            f"finetune does not convert the family {family!r}: it needs a decoder-only model that "
            f"transformers can run. Choose one whose model_type is one of: {', '.join(LAYOUTS)}."
        )
    return LAYOUTS[family]
