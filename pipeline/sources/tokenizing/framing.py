"""Setting the tokens that a tokenizer puts around a text."""

import tokenizers
from tokenizers import processors


def set_frame(tokenizer: tokenizers.Tokenizer, opening: list[int], closing: list[int]) -> None:
    """By names of our own, since a token's text would be read as a template."""
    sides = [
        {"id": name, "ids": numbers, "tokens": list(map(tokenizer.id_to_token, numbers))}
        for name, numbers in (("start", opening), ("end", closing))
        if numbers
    ]
    template = ["start"] * bool(opening) + ["$A"] + ["end"] * bool(closing)
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=sides)
