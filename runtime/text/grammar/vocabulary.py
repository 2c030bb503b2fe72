"""A tokenizer as llguidance needs it.

Left to read tokenizer.json, llguidance takes every added token in angle brackets for a special
one, and spells the text that a grammar forces with tokens that may stand for other text.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from copy import copy

import llguidance
import numpy as np

from ...system.errors import HotcoldError
from ..tokenizer import Tokenizer

_PIECE = 4096  # tokens between checks
_ITEMS = re.compile(rb"[\[{].*,")  # it opens an array or object, and gets past its first item


class Vocabulary:
    def __init__(
        self, tokenizer: Tokenizer, check: Callable[[], None], spelt: Collection[int] = ()
    ) -> None:
        """`check` is called now and then, and may raise. `spelt` special tokens count as text."""
        self._encode, ends = tokenizer.encode, list(tokenizer.settings.end_tokens)
        unwritten = {*tokenizer.special.values()} - {*spelt} | {*ends}
        self.texts = list[bytes]()  # empty for a token that puts nothing in the output
        self.tokens_of = defaultdict[bytes, list[int]](list)
        for token in range(tokenizer.vocabulary):
            if token % _PIECE == 0:
                check()
            self.texts.append(b"" if token in unwritten else tokenizer.token_bytes(token))
            self.tokens_of[self.texts[-1]].append(token)
        self.longest = max(map(len, self.texts))
        self.with_quote = np.flatnonzero([b'"' in text for text in self.texts])
        self.with_items = [token for token, text in enumerate(self.texts) if _ITEMS.search(text)]
        # A copy, or this would be in a cycle through Rust, which Python never collects.
        wrapper = llguidance.TokenizerWrapper(_Described(copy(self), ends))
        self.for_matchers = llguidance.LLTokenizer(wrapper, eos_token=ends or None)

    def spell(self, text: bytes) -> list[int]:
        """Exactly this text: with the tokens that the model is used to, if those will do."""
        for before in ("", "\n"):  # some tokenizers add a space at the start
            try:
                tokens = self._encode(before + text.decode(), add_special_tokens=False)
            except HotcoldError:  # it has a token that the model lacks
                break
            spelt = b""
            for start in reversed(range(len(tokens))):
                if not self.texts[tokens[start]]:
                    break
                if (spelt := self.texts[tokens[start]] + spelt) == text:
                    return tokens[start:]
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        """Stops at a byte that no token has, and there the matcher finds no way on."""
        tokens, start = list[int](), 0
        while start < len(text):
            pieces = (text[start : start + size] for size in range(self.longest, 0, -1))
            if not (piece := next(filter(self.tokens_of.get, pieces), None)):
                return [*tokens, *self.tokens_of[b""][:1]]
            tokens.append(self.tokens_of[piece][-1])  # a byte's own token comes before a letter's
            start += len(piece)
        return tokens


class _Described:
    """What `TokenizerWrapper` reads."""

    def __init__(self, vocabulary: Vocabulary, ends: list[int]) -> None:
        self.tokens = [text or b"<%d>" % token for token, text in enumerate(vocabulary.texts)]
        self.special_token_ids = vocabulary.tokens_of[b""]
        self.eos_token_id, self.bos_token_id = ends[0] if ends else None, None
        self._spell = vocabulary.spell

    def __call__(self, text: bytes) -> list[int]:
        return self._spell(text)
