"""Text to tokens and back. See docs/tokenizers.md."""

import re
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers

from ..system.errors import HotcoldError
from .json_codec import JsonCodec
from .markers import Markers
from .settings import CHAT_TEMPLATE, PIECES, TOKENIZER, TextSettings

if TYPE_CHECKING:
    from .chat_format import ChatFormat
    from .pieces_codec import PiecesCodec

# Byte-level vocabularies write each unprintable byte as a letter from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def frame_of(tokenizer: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that it puts before a text, and after."""
    text = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).encode("a")
    framed = tokenizer.post_process(text)
    place = framed.special_tokens_mask.index(0)
    return framed.ids[:place], framed.ids[place + 1 :]


class Tokenizer:
    def __init__(self, folder: Path, settings: TextSettings, vocabulary: int) -> None:
        self.settings, self.vocabulary = settings, vocabulary
        self._tokenizer = tokenizers.Tokenizer.from_buffer((folder / TOKENIZER).read_bytes())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        template = folder / CHAT_TEMPLATE
        self.chat_template = template.read_text("utf-8") if template.is_file() else None
        added = self._tokenizer.get_added_tokens_decoder()
        self.added = {token.content: number for number, token in added.items()}
        self.special = {token.content: number for number, token in added.items() if token.special}
        self._opening, self._closing = frame_of(self._tokenizer)
        self._codec: JsonCodec | PiecesCodec = JsonCodec(self._tokenizer)
        if (folder / PIECES).is_file():
            from . import pieces_codec  # few models need its libraries

            once = getattr(self._tokenizer.pre_tokenizer, "prepend_scheme", None) == "first"
            self._codec = pieces_codec.PiecesCodec((folder / PIECES).read_bytes(), added, once)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens = self._codec.encode(_valid(text))
        if add_special_tokens:
            tokens = self._opening + tokens + self._closing
        self.check(tokens)
        return tokens

    def escape(self, text: str) -> str:
        """Mark what looks like a special token, so that `encode_escaped` takes it as text."""
        return self._specials.escape(text)

    def encode_escaped(
        self, text: str, add_special_tokens: bool, markers: Markers | None = None
    ) -> list[int]:
        """Only the markers that are spelt out and not escaped become their tokens."""
        markers = markers or self._specials
        text, spans = markers.read(_valid(text))
        # Even a text that spells no other may give one, once wide brackets are normalised.
        tokens = self._codec.encode(text) if markers.count(text) == len(spans) else None
        if tokens is None or [t for t in tokens if t in markers.tokens] != [s.token for s in spans]:
            tokens = self._codec.encode_only(text, spans, markers.tokens)
        if add_special_tokens:  # unless the template has written them
            opening, closing = self._opening, self._closing
            if not spans or tokens[: len(opening)] != opening:
                tokens = opening + tokens
            if not spans or tokens[-len(closing) :] != closing:
                tokens = tokens + closing
        self.check(tokens)
        return tokens

    def encode_chat(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> list[int]:
        """With the model's template, or as plain labelled turns if it has none."""
        return self._chat_format.encode(messages, add_generation_prompt)

    def check(self, tokens: Sequence[int]) -> None:
        if not all(issubclass(kind, Integral) for kind in set(map(type, tokens))):
            raise HotcoldError(
                "A prompt is text or token numbers. For messages, use `chat_prompt`."
            )
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary:
                raise HotcoldError(
                    f"Token {token} is outside the model's vocabulary of {self.vocabulary:,}. "
                    "Check that the tokenizer belongs to this model."
                )

    def decode(self, tokens: Sequence[int], keep_special: bool = False) -> str:
        return self._codec.decode(tokens, keep_special)

    def is_special(self, token: int) -> bool:
        return self._tokenizer.id_to_token(token) in self.special

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text. It may be part of a character."""
        before, name = self.a_word, self._tokenizer.id_to_token(token) or ""
        if name in self.special:
            return name.encode()
        text = self.decode([*before, token])[len(self.decode(before)) :]
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        if "\ufffd" in text and _BYTE_OF.keys() >= set(name):
            return bytes(_BYTE_OF[letter] for letter in name)
        return text.encode()

    def as_json(self) -> str:
        return self._tokenizer.to_str()

    @cached_property
    def a_word(self) -> list[int]:
        """Tokens decoded after these are in the middle of a text."""
        return self.encode("a", add_special_tokens=False)

    @cached_property
    def _specials(self) -> Markers:
        return Markers(self.special)

    @cached_property
    def _chat_format(self) -> "ChatFormat":
        from .chat_format import ChatFormat  # Jinja is slow to import

        return ChatFormat(self)


def _valid(text: str) -> str:
    return text.encode("utf-8", "replace").decode()  # lone surrogates, from undecodable bytes
