"""One short description for each model family, found by its `model_type`. None needs torch."""

from dataclasses import replace
from typing import Any

import msgspec

from ...runtime.architecture import Architecture
from ...runtime.errors import HotcoldError, first_line
from . import falcon, gpt2, llama, mistral, opt, qwen, smallthinker, squared_relu, t5
from .family import Config, Description

FAMILIES = {
    "arcee": squared_relu.arcee,
    "bamboo": mistral.bamboo,
    "falcon": falcon.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "mixtral": mistral.mixtral,
    "nemotron": squared_relu.nemotron,
    "opt": opt.describe,
    "persimmon": squared_relu.persimmon,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "RefinedWeb": falcon.describe,
    "RefinedWebModel": falcon.describe,
    "smallthinker": smallthinker.describe,
    "sparsellama": llama.prosparse,
    "t5": t5.describe,
    "turbosparsemixtral": mistral.turbosparse_mixtral,
}


def describe(settings: dict[str, Any], activation: str | None = None) -> Description:
    """From a `config.json` alone. `activation`, such as `fatrelu:0.01`, replaces its own."""
    family = str(settings.get("model_type"))
    if family not in FAMILIES:
        raise HotcoldError(
            f"The model family {family!r} is not supported{_what_is_missing(settings)}. "
            f"Choose a model whose model_type is one of: {', '.join(FAMILIES)}."
        )
    config = Config(settings, activation)
    try:
        description = FAMILIES[family](config)
        # Only decoding checks the record's types and ranges.
        checked = msgspec.convert(msgspec.to_builtins(description.architecture), Architecture)
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise HotcoldError(
            f"config.json has an impossible value ({first_line(error)}). "
            "Check that it is the model's own."
        ) from None
    config.refuse_unread()
    return replace(description, architecture=checked)


def _what_is_missing(settings: dict[str, Any]) -> str:
    signs = {
        "shared_expert": "shared experts",
        "mamba": "state-space layers",
        "state_size": "state-space layers",
        "vision_config": "image inputs",
        "softcapping": "soft-capped logits",
        "kv_lora_rank": "latent attention",
    }
    used = [name for name, value in settings.items() if value]
    lacking = {feature for sign, feature in signs.items() if any(sign in name for name in used)}
    return f": hotcold has no {' or '.join(sorted(lacking))}" if lacking else ""
