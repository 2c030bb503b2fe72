"""A config's rotary settings, in any spelling, as one fixed stretch for each frequency."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ....runtime.model.blocks import RotarySpec
from .family import Config, Fields
from .windows import FULL

_STILL = 1e30  # a stretch that stops a pair from turning


@dataclass(frozen=True)
class _Rope:
    settings: Config
    theta: float
    pairs: int
    context: int
    original_context: int

    def turns(self, pair: int) -> float:
        """Of one pair, over the context that the model was first trained on."""
        return self.original_context * self.theta ** (-pair / self.pairs) / (2 * math.pi)

    def pair_with(self, turns: float) -> float:
        return self.pairs * math.log(self.turns(0) / turns) / math.log(self.theta)

    def factor(self) -> float:
        return self.settings.get("factor", self.context / self.original_context)


def rotary(
    config: Config, head_size: int, context: int, share: float | None = None
) -> tuple[RotarySpec, int]:
    """With the model's context.

    `context` is the family's default. So is `share`, if it can rotate part of each head.
    """
    new, old = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    settings = config.section(new | old)
    if any(isinstance(value, dict) for value in (new | old).values()):  # by the kind of layer
        config.refuse("rope_parameters", new | old)
    kind = Config(old).get("rope_type|type", settings.get("rope_type|type", "default"))
    if kind not in _SCALINGS:
        config.refuse("the RoPE type", kind)
    settings.ignore("finetuned")
    context = config.get("max_position_embeddings", context)
    theta = settings.get("rope_theta", config.get("rope_theta", 10_000))
    partial = config.get("partial_rotary_factor|rope_percent", share or 1)
    partial = settings.get("partial_rotary_factor", partial)
    if kind == "proportional":  # all of a head is paired, and the share says how many pairs turn
        share = partial = 1
    if share is None and partial != 1:
        config.refuse("partial_rotary_factor", partial)
    original = "original_max_position_embeddings"
    original_context = config.get(original, settings.get(original, context))
    size = int(head_size * partial)
    rope = _Rope(settings, theta, size // 2, context, original_context)
    scaling = _SCALINGS[kind](rope)
    if kind in ("linear", "yarn"):  # their configs may state the context from before the scaling
        config.scaled_context = int(rope.factor() * original_context)
    if kind == "longrope":  # past the original context, every cached key would change
        context = min(context, original_context)
    return RotarySpec(size=size, theta=theta, **scaling), context


def rotary_of_kind(config: Config, kind: str, head_size: int, theta: float) -> RotarySpec:
    """For one of the `layer_types`. Scaling that names no kind is for full attention alone."""
    stated, scaling = config.get("rope_parameters", {}), config.get("rope_scaling", {})
    if any(isinstance(value, dict) for value in stated.values()):
        stated = stated.get(kind, {})
    elif kind != FULL:
        stated = {}
    own = {"rope_parameters": stated | (scaling if kind == FULL else {}), "rope_theta": theta}
    return rotary(config.section(own), head_size, config.get("max_position_embeddings", 2048))[0]


def _blend(factor: float, stretched: float) -> float:
    """The stretch of a frequency that is partly divided by `factor`, and partly left alone."""
    stretched = min(max(stretched, 0), 1)
    return 1 / (stretched / factor + 1 - stretched)


def _linear(rope: _Rope) -> Fields:
    return {"stretch": (rope.settings.get("factor"),) * rope.pairs}


def _dynamic(rope: _Rope) -> Fields:
    """It changes nothing within `max_position_embeddings`, and no context is longer."""
    rope.settings.ignore("factor")
    return {}


def _llama3(rope: _Rope) -> Fields:
    factor, low, high = map(rope.settings.get, ("factor", "low_freq_factor", "high_freq_factor"))
    shares = ((high - rope.turns(pair)) / (high - low or 1e-9) for pair in range(rope.pairs))
    return {"stretch": tuple(_blend(factor, share) for share in shares)}


def _yarn(rope: _Rope) -> Fields:
    get, factor = rope.settings.get, rope.factor()
    low, high = rope.pair_with(get("beta_fast", 0) or 32), rope.pair_with(get("beta_slow", 0) or 1)
    if get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * rope.pairs - 1)
    shares = ((pair - low) / (high - low or 0.001) for pair in range(rope.pairs))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    over, under = get("mscale", 0), get("mscale_all_dim", 0)
    default_gain = gain(over) / gain(under) if over and under else gain(1)
    return {
        "stretch": tuple(_blend(factor, share) for share in shares),
        "gain": get("attention_factor", default_gain),
    }


def _longrope(rope: _Rope) -> Fields:
    rope.settings.ignore("long_factor")
    gain = math.sqrt(1 + math.log(max(rope.factor(), 1)) / math.log(rope.original_context))
    return {
        "stretch": tuple(rope.settings.get("short_factor")),
        "gain": rope.settings.get("attention_factor", gain),
    }


def _proportional(rope: _Rope) -> Fields:
    turning = int(rope.settings.get("partial_rotary_factor", 1) * rope.pairs)
    factor = rope.settings.get("factor", 1)
    return {"stretch": (factor,) * turning + (_STILL,) * (rope.pairs - turning)}


_SCALINGS: dict[str, Callable[[_Rope], Fields]] = {
    "default": lambda rope: {},
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
