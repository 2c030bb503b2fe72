"""Log-probabilities as the APIs write them."""

from collections.abc import Sequence
from functools import cache

import msgspec

from ..generate.generation import Token
from ..text.tokenizer import Tokenizer
from .wire import Json


class Logprobs:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._bytes = cache(tokenizer.token_bytes)
        self.end_tokens = tokenizer.settings.end_tokens

    def name(self, token: int) -> str:
        try:
            return self._bytes(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(token))

    def as_object(self, token: Token) -> msgspec.Raw:
        """For chats, and llama.cpp's clients. As text it takes a fraction of the memory."""

        def entry(number: int, logprob: float | None) -> Json:
            named = {"id": number, "token": self.name(number), "bytes": list(self._bytes(number))}
            return named | {"logprob": logprob}

        top = [entry(*pair) for pair in token.likeliest]
        whole = entry(token.id, token.logprob) | {"top_logprobs": top}
        return msgspec.Raw(msgspec.json.encode(whole))

    def as_lists(self, tokens: Sequence[Token], echo: str, start: int) -> Json:
        """For completions. `start` counts the characters that a stream has sent already."""
        generated = "".join(token.text for token in tokens)
        echoed = self._offsets([token.id for token in tokens if token.in_prompt], echo)
        later = self._offsets([token.id for token in tokens if not token.in_prompt], generated)
        return {
            "tokens": [self.name(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": echoed + [start + len(echo) + offset for offset in later],
        }

    def _offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """Where each token begins in `text`. One that is not written there takes no room."""
        encoded, position, characters, offsets = text.encode(), 0, 0, []
        for token in tokens:
            offsets.append(characters)
            whole = self._bytes(token)
            forms = (whole, whole.lstrip(b" "))  # SentencePiece adds a space at the start
            piece = next((form for form in forms if encoded.startswith(form, position)), b"")
            position += len(piece)
            characters += sum(byte & 0xC0 != 0x80 for byte in piece)
        return offsets

    def _top(self, token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        top = dict[str, float]()
        for number, logprob in [*token.likeliest, (token.id, token.logprob)]:
            top.setdefault(self.name(number), logprob)  # of tokens with one text, the likeliest
        return top
