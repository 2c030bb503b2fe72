"""Mistral, and its dReLU forms Bamboo and TurboSparse-Mistral."""

from dataclasses import replace
from typing import Any

from .family import Config, Description
from .llama import like_llama


def describe(config: Config, **changes: Any) -> Description:
    window = config.nullable("sliding_window", 4096)
    windows = (window,) * config.layers() if window else ()
    return like_llama(config, default_context=131_072, windows=windows, **changes)


def bamboo(config: Config) -> Description:
    """Its config says `relu`. Only the model type tells that up is rectified too."""
    changes = {} if config.given_activation else {"activation": "drelu"}
    if changes and (activation := config.get("hidden_act")) not in ("relu", "drelu"):
        config.refuse("hidden_act", activation)
    return replace(describe(config, **changes), needs_bos=True, stock_type="mistral")
