"""Text to tokens and back."""

import re
from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path

import tokenizers

from .errors import HotcoldError
from .manifest import CHAT_TEMPLATE, TOKENIZER, TextSettings

_ESCAPE = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use
_LONG_TEXT = 10_000

# Byte-level vocabularies write each unprintable byte as a letter from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    def __init__(self, folder: Path, settings: TextSettings, vocabulary: int) -> None:
        self.settings, self.vocabulary = settings, vocabulary
        self._tokenizer = tokenizers.Tokenizer.from_buffer((folder / TOKENIZER).read_bytes())
        template = folder / CHAT_TEMPLATE
        self.chat_template = template.read_text("utf-8") if template.is_file() else None
        added = self._tokenizer.get_added_tokens_decoder().items()
        self.special = {token.content: number for number, token in added if token.special}
        longest_first = sorted(self.special, key=len, reverse=True)
        self._any_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens = _encode(self._tokenizer, text, add_special_tokens)
        self.check(tokens)
        return tokens

    def escape(self, text: str) -> str:
        """Mark what looks like a special token, so that `encode_escaped` takes it as text."""
        while (marked := self._any_special.sub(_mark, text)) != text:  # again if two overlapped
            text = marked
        return text

    def encode_escaped(self, text: str, add_special_tokens: bool) -> list[int]:
        if _ESCAPE not in text:
            return self.encode(text, add_special_tokens)
        tokens = []
        for part in self._any_special.split(text):
            if part in self.special:
                tokens.append(self.special[part])
            else:
                tokens += _encode(self._literal, part.replace(_ESCAPE, ""), False)
        self.check(tokens)
        if not add_special_tokens:
            return tokens
        framed = self._tokenizer.encode("a")
        own = [place for place, added in enumerate(framed.special_tokens_mask) if not added]
        return framed.ids[: own[0]] + tokens + framed.ids[own[-1] + 1 :]

    def encode_chat(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> list[int]:
        """With the model's template, or as plain labelled turns if it has none."""
        from .chat_format import ChatFormat  # Jinja is slow to import

        return ChatFormat(self).encode(messages, add_generation_prompt)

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
        if len(tokens) > _LONG_TEXT:  # only the batch calls let other threads run
            return self._tokenizer.decode_batch([list(tokens)], not keep_special)[0]
        return self._tokenizer.decode(list(tokens), not keep_special)

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text. It may be part of a character."""
        before, name = self._a_word, self._tokenizer.id_to_token(token) or ""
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
    def _a_word(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        literal = tokenizers.Tokenizer.from_str(self.as_json())
        literal.encode_special_tokens = True  # as the text that they are spelt with
        return literal


def _mark(special: re.Match[str]) -> str:
    return special[0][0] + _ESCAPE + special[0][1:] if len(special[0]) > 1 else special[0]


def _encode(tokenizer: tokenizers.Tokenizer, text: str, framed: bool) -> list[int]:
    text = text.encode("utf-8", "replace").decode()  # lone surrogates, from undecodable bytes
    if len(text) > _LONG_TEXT:  # only the batch calls let other threads run
        return tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids
    return tokenizer.encode(text, add_special_tokens=framed).ids
