"""Which layers attend within a window."""

from .family import Config

FULL, SLIDING = "full_attention", "sliding_attention"


def every(period: int, config: Config, other: str = SLIDING) -> list[str]:
    """The last of each so many layers has full attention."""
    return [other if (index + 1) % period else FULL for index in range(config.layers())]


def layer_kinds(config: Config, usual: list[str], other: str = SLIDING) -> list[str]:
    kinds = config.get("layer_types", usual)
    if unknown := set(kinds) - {FULL, other}:
        config.refuse("layer_types", min(unknown))
    return kinds


def layer_windows(config: Config, usual: list[str], default: int) -> list[int]:
    window = config.nullable("sliding_window", default) or 0
    return [window if kind == SLIDING else 0 for kind in layer_kinds(config, usual)]
