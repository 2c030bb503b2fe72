"""A prompt's tokens, if they fit the context."""

from collections.abc import Sequence

from ..system.errors import HotcoldError
from .tokenizer import Tokenizer

_LONGEST_TOKEN = 256  # characters
_TYPICAL_TOKEN = 8  # characters; few texts have more for each token


class PromptTooLong(HotcoldError):
    def __init__(self, tokens: int | None, context: int) -> None:
        cause = "is far longer" if tokens is None else f"has {tokens:,} tokens, more"
        super().__init__(
            f"The prompt {cause} than the context of {context:,} tokens. "
            "Shorten it, or raise the context (-c) if the model allows."
        )


def check_length(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Refuse a huge text without tokenising all of it."""
    sample = text[: 2 * _TYPICAL_TOKEN * context]
    if len(text) > _LONGEST_TOKEN * context or (
        sample != text and len(tokenizer.encode(sample)) > 1.5 * context + _LONGEST_TOKEN
    ):
        raise PromptTooLong(None, context)


def prompt_tokens(prompt: str | Sequence[int], tokenizer: Tokenizer, context: int) -> list[int]:
    if isinstance(prompt, str):
        check_length(prompt, tokenizer, context)
        prompt = tokenizer.encode(prompt)
    if len(prompt) > context:
        raise PromptTooLong(len(prompt), context)
    if not len(prompt):
        raise HotcoldError("The prompt is empty. Give some text to continue.")
    tokenizer.check(prompt)
    return list(map(int, prompt))
