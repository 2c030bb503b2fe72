"""One short description for each model family, found by its `model_type`. None needs torch."""

from dataclasses import replace
from typing import Any

import msgspec

from ...runtime.architecture import Architecture, Size
from ...runtime.errors import HotcoldError, first_line
from . import falcon, gpt2, llama, mistral, opt, qwen, smallthinker, squared_relu, t5
from .family import Config, Description, refuse_quantised

_LONGEST_CONTEXT = 2**24
_QUANTISATION = ("quantization_config", "compression_config", "quantization")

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
    for name in filter(settings.get, _QUANTISATION):
        refuse_quantised(f"config.json has {name}")
    try:
        config.require("is_causal", True)
        description = FAMILIES[family](config)
        # Only decoding checks the record's types and ranges.
        checked = msgspec.convert(msgspec.to_builtins(description.architecture), Architecture)
        checked, stated_context = _with_usable_context(config, checked), checked.max_context
        _check_windows(config, checked)
        own_code = description.stock_type not in (None, family) or any(
            name.startswith("AutoModel") for name in settings.get("auto_map") or ()
        )
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise HotcoldError(
            f"config.json has an impossible value ({first_line(error)}). "
            "Check that it is the model's own."
        ) from None
    if (ignored := config.unread()) and own_code:
        raise HotcoldError(
            f"config.json has a setting that hotcold does not know: {ignored[0]}. The model has "
            "code of its own, which may read it. If it does not change what the model computes, "
            "remove it from a local copy."
        )
    return replace(
        description,
        architecture=checked,
        stated_context=stated_context,
        ignored=tuple(ignored),
        has_own_code=own_code,
    )


def _with_usable_context(config: Config, model: Architecture) -> Architecture:
    context = min(max(model.max_context, config.scaled_context), _LONGEST_CONTEXT)
    # Dual chunk attention is plain attention until the original context ends.
    if chunks := config.get("dual_chunk_attention_config", None):
        original = Config(chunks).get("original_max_position_embeddings|chunk_size")
        context = min(context, msgspec.convert(original, Size))
    return msgspec.structs.replace(model, max_context=context)


def _check_windows(config: Config, model: Architecture) -> None:
    """transformers' cache heeds these two, even where the model's class does not."""
    unread = config.unread()
    if "sliding_window" in unread and config.get("sliding_window") < model.max_context:
        config.refuse("sliding_window", config.get("sliding_window"))
    if "layer_types" in unread:
        kinds = ("sliding" if model.window(layer) else "full" for layer in range(model.layers))
        config.require("layer_types", [f"{kind}_attention" for kind in kinds])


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
