"""One short file for each model family, found by its `model_type`. None needs torch.

A file here adds families by listing them in its own `FAMILIES`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any

import msgspec

from ....runtime.model.blocks import Size
from ....runtime.model.spec import ModelSpec
from ....runtime.system.errors import HotcoldError, first_line
from .family import Config, Description
from .towers import TOWERS, as_tower, say_text_only, text_settings

_LONGEST_CONTEXT = 2**24
_QUANTISATION = ("quantization_config", "compression_config", "quantization")


def _discover() -> dict[str, Callable[[Config], Description]]:
    found: dict[str, Callable[[Config], Description]] = {}
    for file in pkgutil.iter_modules(__path__):
        found |= getattr(import_module(f"{__name__}.{file.name}"), "FAMILIES", {})
    return {name: found[name] for name in sorted(found, key=str.lower)}


FAMILIES = _discover()


def describe(settings: dict[str, Any], activation: str | None = None) -> Description:
    """From a `config.json` alone. `activation`, such as `fatrelu:0.01`, replaces its own."""
    family = str(settings.get("model_type"))
    if family in TOWERS:
        if not isinstance(settings.get("text_config"), dict):
            raise HotcoldError("config.json has no text_config. Check that it is the model's own.")
        tower = as_tower(_describe_text(text_settings(settings), activation))
        say_text_only(family)
        return tower
    text = _describe_text(settings, activation)
    return as_tower(text) if family.endswith("_text") else text  # taken out of one, and saved


def _describe_text(settings: dict[str, Any], activation: str | None) -> Description:
    family = str(settings.get("model_type"))
    if family not in FAMILIES:
        known = sorted({*FAMILIES, *TOWERS}, key=str.lower)
        raise HotcoldError(
            f"The model family {family!r} is not supported{_what_is_missing(settings)}. "
            f"Choose a model whose model_type is one of: {', '.join(known)}."
        )
    config = Config(settings, activation)
    config.ignore(*_QUANTISATION)  # whatever reads the weights knows or refuses these
    try:
        config.require("is_causal", True)
        description = FAMILIES[family](config)
        # Only decoding checks a spec's types and ranges.
        stated = msgspec.convert(msgspec.to_builtins(description.spec), ModelSpec)
        spec = _with_usable_context(config, stated)
        _check_windows(config, spec)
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
        spec=spec,
        stated=description.stated | {"max_context": stated.max_context},
        activation_key=config.activation_key,
        ignored=tuple(ignored),
        has_own_code=own_code,
    )


def _with_usable_context(config: Config, spec: ModelSpec) -> ModelSpec:
    context = min(max(spec.max_context, config.scaled_context), _LONGEST_CONTEXT)
    # Dual chunk attention is plain attention until the original context ends.
    if chunks := config.get("dual_chunk_attention_config", None):
        original = Config(chunks).get("original_max_position_embeddings|chunk_size")
        context = min(context, msgspec.convert(original, Size))
    return msgspec.structs.replace(spec, max_context=context)


def _check_windows(config: Config, spec: ModelSpec) -> None:
    """transformers' cache heeds these two, even where the model's class does not."""
    unread = config.unread()
    if "sliding_window" in unread and config.get("sliding_window") < spec.max_context:
        config.refuse("sliding_window", config.get("sliding_window"))
    if "layer_types" in unread:
        attentions = (layer.attention for layer in spec.decoder)
        kinds = ("sliding" if each and each.window else "full" for each in attentions)
        config.require("layer_types", [f"{kind}_attention" for kind in kinds])


def _what_is_missing(settings: dict[str, Any]) -> str:
    signs = {
        "attention_chunk_size": "chunked attention",
        "kv_lora_rank": "latent attention",
    }
    text = settings.get("text_config")
    used = [name for name, value in (text if isinstance(text, dict) else settings).items() if value]
    lacking = {feature for sign, feature in signs.items() if any(sign in name for name in used)}
    return f": hotcold has no {' or '.join(sorted(lacking))}" if lacking else ""
