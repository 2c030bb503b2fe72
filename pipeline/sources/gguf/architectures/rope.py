"""A file's rotary settings, as a config.json has them."""

import math

from ..translation import Settings, Translation, decimal

_SCALING = "rope.scaling."


def rope_settings(model: Translation, head_size: int) -> Settings:
    rope: Settings = {"rope_theta": model.get("rope.freq_base", 10_000.0), "rope_type": "default"}
    if (size := model.get("rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = share_of(size, head_size)
    context = model.get("context_length")
    original = model.get(f"{_SCALING}original_context_length", context)
    kind = model.get(f"{_SCALING}type", "linear")
    factor = model.get(f"{_SCALING}factor", model.get("rope.scale_linear", 1)) or 1
    if kind not in ("none", "linear", "yarn", "longrope"):
        model.refuse(f"{_SCALING}type")
    if kind == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    if kind == "yarn":
        rope |= _yarn(model, factor, original)
    if stretches := _stretches(model, context, original):
        if rope["rope_type"] != "default":
            model.refuse(f"{_SCALING}type")
        rope |= stretches
    elif kind != "yarn":
        model.require(f"{_SCALING}attn_factor", 1)
    return {"rope_parameters": rope}


def share_of(part: int, whole: int) -> float:
    """Its product with `whole` will be rounded down, and must not fall short."""
    return part / whole + 1e-9 * (int(part / whole * whole) != part)


def _yarn(model: Translation, factor: float, original: int) -> Settings:
    model.require(f"{_SCALING}yarn_ext_factor", 1)
    # llama.cpp ignores this too. It may be a config's attention_factor or its attn_factor, which
    # mean different things.
    model.ignore(f"{_SCALING}yarn_attn_factor")
    keys = {name: f"{_SCALING}yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")}
    rope = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    over = model.get(f"{_SCALING}attn_factor", 1)
    under = model.get(f"{_SCALING}yarn_log_multiplier", 0)
    if over != 1 or under:
        step = 0.1 * math.log(max(factor, 1))
        rope["attention_factor"] = over * (1 + step) / (1 + under * step)
    return rope | model.stated(**keys)


def _stretches(model: Translation, context: int, original: int) -> Settings:
    """Llama 3's scaling is kept as a divisor for each frequency, which is what LongRoPE has."""
    if stored := model.left.pop("rope_freqs.weight", None):
        short = long = stored
        original = context
    elif "rope_factors_short.weight" in model.left:
        short, long = (model.take(f"rope_factors_{kind}.weight") for kind in ("short", "long"))
    else:
        return {}
    return {
        "rope_type": "longrope",
        "short_factor": decimal(short().tolist()),
        "long_factor": decimal(long().tolist()),
        "factor": context / original,
        "original_max_position_embeddings": original,
        "attention_factor": model.get(f"{_SCALING}attn_factor", 1.0),
    }
