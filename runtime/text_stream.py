"""Turning tokens into text as they come."""

from collections.abc import Sequence

from .tokenizer import Tokenizer

_MOST_KEPT = 16


class TextStream:
    """Turns new tokens into text that never splits a character or shows part of a stop string."""

    def __init__(self, tokenizer: Tokenizer, preceding: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, [string for string in stop if string]
        # A token's text can depend on those before it, as with a leading space, so keep a few.
        # They must start on a whole character, or the bytes that follow would be spoilt too.
        count = 4
        while (
            count < min(len(preceding), _MOST_KEPT)
            and tokenizer.decode(preceding[-count:])[:1] in "\ufffd"
        ):
            count += 1
        self._shown, self._waiting = list(preceding[-count:]), list[int]()
        self._held = ""
        self.stopped_at: str | None = None  # the stop string, once one has come

    def push(self, token: int) -> str:
        self._waiting.append(token)
        text = self._waiting_text()
        if not text or text.endswith("\ufffd"):  # the rest of the character is still to come
            return ""
        self._shown, self._waiting = self._waiting, []
        return self._release(text, final=False)

    def finish(self) -> str:
        """What was held back, less any character that has been cut short."""
        rest = self._waiting_text().rstrip("\ufffd")
        return "" if self.stopped_at else self._release(rest, final=True)

    def _waiting_text(self) -> str:
        decode = self._tokenizer.decode
        return decode(self._shown + self._waiting)[len(decode(self._shown)) :]

    def _release(self, text: str, final: bool) -> str:
        text = self._held + text
        if found := [(text.index(string), string) for string in self._stop if string in text]:
            end, self.stopped_at = min(found)
            return text[:end]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self._stop))
        end = len(text) if final else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
