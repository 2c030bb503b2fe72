"""Tokenising a long text in parts: a tokenizer takes hundreds of bytes for each character."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

from .wire import Refusal

Encode = Callable[[str, bool], list[int]]  # the text, and whether to add special tokens around it

PART, LONGEST_PART = 2**14, 2**18  # characters
_AROUND = 256  # characters on each side of a cut
_TRIES = 200
_WORD_END = re.compile(r"\W\w{1,64}(?=\W)")


def encode_in_parts(encode: Encode, text: str, framed: bool) -> Iterator[list[int]]:
    """Joined, they are what `encode` gives for the whole text."""
    if (end := _next_cut(encode, text, 0)) == len(text):
        yield encode(text, framed)
        return
    closing = _closing(encode) if framed else []
    first = encode(text[:end], framed)
    yield first[: len(first) - len(closing)]
    while end < len(text):
        start, end = end, _next_cut(encode, text, end)
        before = text[start - _AROUND : start]  # or the part would be read as a text's beginning
        yield encode(before + text[start:end], False)[len(encode(before, False)) :]
    yield closing


def _next_cut(encode: Encode, text: str, start: int) -> int:
    """The end of a word, where what follows changes none of the tokens before."""
    for word in islice(_WORD_END.finditer(text, start + PART, start + LONGEST_PART), _TRIES):
        cut = word.end()
        before = encode(text[cut - _AROUND : cut], False)
        if encode(text[cut - _AROUND : cut + _AROUND], False)[: len(before)] == before:
            return cut
    if len(text) - start > LONGEST_PART:
        raise Refusal(
            f"The text has {LONGEST_PART:,} characters with no break between words. "
            "Send less at a time."
        )
    return len(text)


def _closing(encode: Encode) -> list[int]:
    """The special tokens that follow a text."""
    framed, last = encode("a", True), encode("a", False)[-1]
    return framed[len(framed) - framed[::-1].index(last) :]
