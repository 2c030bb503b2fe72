"""The sampling settings that a checkpoint's authors recommend."""

from pathlib import Path
from typing import Any

import msgspec

from ...runtime.generate.sampling import Sampling
from ...runtime.system.errors import HotcoldError
from ...runtime.system.progress import notify
from .model_files import read_settings

# Their name, to ours and its type.
_APPLIED: dict[str, tuple[str, type]] = {
    "temperature": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("repeat_penalty", float),
    "presence_penalty": ("presence_penalty", float),
    "frequency_penalty": ("frequency_penalty", float),
}
# These change which token transformers picks, unless they are empty or have this value.
_NOT_APPLIED = {
    "num_beams": 1,
    "typical_p": 1,
    "encoder_repetition_penalty": 1,
    "guidance_scale": 1,
} | dict.fromkeys(
    (
        *("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "min_length", "min_new_tokens"),
        *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "sequence_bias", "stop_strings"),
        *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"),
    )
)


def stated_sampling(folder: Path) -> dict[str, float]:
    """By the names of `Sampling`'s fields. Older checkpoints keep them in config.json."""
    path = folder / "generation_config.json"
    path = path if path.is_file() else folder / "config.json"
    stated = {name: value for name, value in read_settings(path).items() if value is not None}
    sampling, unused = dict[str, float](), list[str]()
    for name, value in stated.items():
        if name in _APPLIED and (checked := _checked(*_APPLIED[name], value)):
            sampling |= checked
        elif name in _APPLIED or (value and value != _NOT_APPLIED.get(name, value)):
            unused.append(f"{name}={value!r:.40}")
    if unused:
        notify(f"hotcold cannot apply these settings of {path.name}: {', '.join(unused)}.")
    if not stated.get("do_sample", True):
        sampling["temperature"] = 0.0
    return sampling


def _checked(name: str, kind: type, value: Any) -> dict[str, Any]:
    """Empty if the value is not one that `Sampling` takes."""
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        setting: dict[str, Any] = {name: msgspec.convert(value, kind)}
        Sampling(**setting)
    except (HotcoldError, msgspec.ValidationError):
        return {}
    return setting
