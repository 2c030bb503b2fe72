"""Qwen2 (and 2.5) and Qwen3."""

from .family import Config, Description
from .llama import like_llama

_FULL, _SLIDING = "full_attention", "sliding_attention"


def qwen2(config: Config) -> Description:
    return like_llama(config, default_context=32_768, windows=_windows(config), qkv_bias=True)


def qwen3(config: Config) -> Description:
    bias = config.get("attention_bias", False)
    return like_llama(
        config,
        default_context=32_768,
        default_head_size=128,
        windows=_windows(config),
        head_norms=True,
        qkv_bias=bias,
        output_bias=bias,
    )


def _windows(config: Config) -> tuple[int, ...]:
    window, first = config.nullable("sliding_window", 4096), config.get("max_window_layers", 28)
    layers = range(config.layers())
    kinds = config.get("layer_types", [_SLIDING if layer >= first else _FULL for layer in layers])
    if unknown := set(kinds) - {_FULL, _SLIDING}:
        config.refuse("layer_types", min(unknown))
    if not (config.get("use_sliding_window", False) and window):
        return ()
    return tuple(window if kind == _SLIDING else 0 for kind in kinds)
