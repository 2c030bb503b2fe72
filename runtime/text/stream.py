"""Turning tokens into text as they come."""

import codecs
from collections.abc import Collection, Sequence
from itertools import compress

from .tokenizer import Tokenizer

_LOOKED_BACK = 16  # tokens
_REPLACEMENT = "\ufffd"


class TextStream:
    """Turns new tokens into text that never splits a character or shows part of a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        preceding: Sequence[int],
        stop: Sequence[str],
        spelt: Collection[int] = (),
    ) -> None:
        """`spelt` are the special tokens that it shows."""
        self._spelt = spelt
        self._tokenizer, self._stop = tokenizer, [string for string in stop if string]
        self._characters = _Characters(tokenizer, preceding[-_LOOKED_BACK:])
        # What could still become a stop string. Special tokens are spelt in it, but not shown.
        self._held, self._shown = "", list[bool]()
        self.stopped_at: str | None = None  # the stop string, once one has come

    def push(self, token: int) -> str:
        if self._tokenizer.is_special(token):
            self._hold(self._tokenizer.token_bytes(token).decode(), shown=token in self._spelt)
        else:
            self._hold(self._characters.push(token), shown=True)
        if not self._stop:
            end = len(self._held)
        elif found := self._found():
            end, self.stopped_at = min(found)
        else:
            starts = [
                places[start]
                for text, places in self._readings()
                for start in range(len(text))
                if any(string.startswith(text[start:]) for string in self._stop)
            ]
            end = min(starts, default=len(self._held))
        return self._release(end)

    def finish(self, end_token: int | None = None) -> str:
        """What was held back, less any character that has been cut short."""
        if self.stopped_at:
            return ""
        self._hold(self._characters.finish(), shown=True)
        end = len(self._held)
        if end_token is not None:  # it may complete a stop string that has begun
            self._hold(self._tokenizer.token_bytes(end_token).decode(errors="ignore"), shown=False)
        if found := [(start, string) for start, string in self._found() if start < end]:
            end, self.stopped_at = min(found)
        return self._release(end)

    def _hold(self, text: str, shown: bool) -> None:
        self._held += text
        self._shown += [shown] * len(text)

    def _readings(self) -> list[tuple[str, Sequence[int]]]:
        """The held text with its special tokens and without, and each character's place."""
        text, places, shown = self._held, range(len(self._held)), self._shown
        if all(shown):
            return [(text, places)]
        return [(text, places), ("".join(compress(text, shown)), list(compress(places, shown)))]

    def _found(self) -> list[tuple[int, str]]:
        return [
            (places[text.index(string)], string)
            for text, places in self._readings()
            for string in self._stop
            if string in text
        ]

    def _release(self, end: int) -> str:
        text = "".join(compress(self._held[:end], self._shown))
        self._held, self._shown = self._held[end:], self._shown[end:]
        return text


class _Characters:
    """Gives tokens' text once it is certain. Only their bytes tell a real U+FFFD from a cut one."""

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int]) -> None:
        self._tokenizer, self._waiting, self._bytes = tokenizer, list[int](), b""
        # A token's text can depend on those before it, as with a leading space.
        self._before = list[int]()
        for token in preceding:
            if not tokenizer.is_special(token):
                self.push(token)
        if not self._decode_bytes()[1]:  # only a character that was begun belongs to what follows
            self._take()

    def push(self, token: int) -> str:
        self._waiting.append(token)
        self._bytes += self._tokenizer.token_bytes(token)
        text, cut = self._decode_bytes()
        # Some decoders spoil all of a run of byte tokens for one that is invalid.
        invalid = text.endswith(_REPLACEMENT) and not self._bytes.endswith(_REPLACEMENT.encode())
        return "" if cut or invalid else self._take()

    def finish(self) -> str:
        text, cut = self._decode_bytes()
        return text if cut else self._take()

    def _decode_bytes(self) -> tuple[str, bool]:
        """The waiting text, less a last character that is cut short, and whether one is."""
        text, used = codecs.utf_8_decode(self._bytes, "replace", False)
        return text, used < len(self._bytes)

    def _take(self) -> str:
        decode, tokens = self._tokenizer.decode, self._before + self._waiting
        whole = decode(tokens)
        text = whole[len(decode(self._before)) :]
        if not whole:
            self._before = tokens[-_LOOKED_BACK:]
        else:
            self._before = self._tokenizer.a_word + self._waiting * (_REPLACEMENT not in text)
        self._waiting, self._bytes = [], b""
        return text
