"""Models that also see or hear. Only their text tower is run."""

from dataclasses import replace
from functools import cache
from typing import Any

from ....runtime.system.progress import notify
from .family import Description

# By the outer model_type: the text model's if it is not stated, and whether the head is then tied.
TOWERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen3_vl": ("qwen3_vl_text", False),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", False),
}
_OTHER_TOWERS = r"(visual|vision_tower|audio_tower|multi_modal_projector|embed_(vision|audio))\..*"


@cache  # each stage describes the model anew
def say_text_only(family: str) -> None:
    notify(
        f"Of this {family} model, hotcold runs only the text tower. It takes no images or sound."
    )


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    family, tied = TOWERS[settings["model_type"]]
    text = {"model_type": family} | settings["text_config"]
    tied = settings.get("tie_word_embeddings", tied or text.get("tie_word_embeddings", False))
    return text | {"tie_word_embeddings": tied}


def as_tower(text: Description) -> Description:
    """Its tensors are nested in one of two ways, by who saved them, or not at all."""
    nestings = [("language_model.model.", "language_model."), ("language_model.", ""), ("", "")]
    usual, *others = (
        spelling.nested(*nesting)
        for nesting in nestings
        for spelling in (text, *text.other_spellings)
    )
    unused = rf"(language_model\.)?(model\.)?({text.unused})|{_OTHER_TOWERS}"
    return replace(usual, other_spellings=tuple(others), unused=unused, is_tower=True)
