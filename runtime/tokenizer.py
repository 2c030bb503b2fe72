"""Text to tokens and back."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import tokenizers

from .errors import HotcoldError
from .manifest import CHAT_TEMPLATE, TOKENIZER, TextSettings


class Tokenizer:
    def __init__(self, folder: Path, settings: TextSettings, vocabulary: int) -> None:
        self.settings, self.vocabulary = settings, vocabulary
        self._tokenizer = tokenizers.Tokenizer.from_buffer((folder / TOKENIZER).read_bytes())
        template = folder / CHAT_TEMPLATE
        self.chat_template = template.read_text("utf-8") if template.is_file() else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text = text.encode("utf-8", "replace").decode()  # lone surrogates, from undecodable bytes
        tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        self.check(tokens)
        return tokens

    def check(self, tokens: Sequence[int]) -> None:
        if not all(isinstance(token, Integral) for token in tokens):
            raise HotcoldError(
                "A prompt is text or token numbers. For messages, use `chat_prompt`."
            )
        if outside := [token for token in tokens if not 0 <= token < self.vocabulary]:
            raise HotcoldError(
                f"Token {outside[0]} is outside the model's vocabulary of {self.vocabulary:,}. "
                "Check that the tokenizer belongs to this model."
            )

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True)

    def encode_chat(self, messages: list[dict[str, str]], add_generation_prompt: bool) -> list[int]:
        """With the model's template, or as plain labelled turns if it has none."""
        if self.chat_template is None:
            turns = [f"{message['role'].title()}: {message['content']}" for message in messages]
            return self.encode("\n".join(turns + ["Assistant:"] * add_generation_prompt))
        from .chat_template import render  # Jinja is slow to import

        text = render(
            self.chat_template,
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            **self.settings.special_tokens,
        )
        return self.encode(text, add_special_tokens=False)  # the template writes its own


class TextStream:
    """Turns new tokens into text that never splits a character or shows part of a stop string."""

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, [string for string in stop if string]
        # A token's text can depend on those before it, as with a leading space, so keep a few.
        # They must start on a whole character, or the bytes that follow would be spoilt too.
        count = 4
        while count < len(preceding) and tokenizer.decode(preceding[-count:])[:1] in "\ufffd":
            count += 1
        self._shown, self._waiting = list(preceding[-count:]), list[int]()
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        self._waiting.append(token)
        text = self._waiting_text()
        if not text or text.endswith("\ufffd"):  # the rest of the character is still to come
            return ""
        self._shown, self._waiting = self._waiting, []
        return self._release(text, final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._waiting_text(), final=True)

    def _waiting_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._shown + self._waiting)[len(decode(self._shown)) :]

    def _release(self, text: str, final: bool) -> str:
        text = self._held + text
        if found := [text.index(string) for string in self._stop if string in text]:
            self.stopped = True
            return text[: min(found)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stop))
        end = len(text) if final else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
