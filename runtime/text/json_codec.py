"""A tokenizer.json, read by `tokenizers`."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from .markers import Span, alias, with_aliases

_LONG_TEXT = 10_000


class JsonCodec:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._aliased: dict[frozenset[int], tuple[tokenizers.Tokenizer, dict[int, int]]] = {}

    def encode(self, text: str) -> list[int]:
        return _encode(self._tokenizer, text)

    def encode_only(self, text: str, spans: Sequence[Span], markers: frozenset[int]) -> list[int]:
        """These markers become tokens only at these spans. Anywhere else they are text."""
        if spans:  # one that is `normalized` or `single_word` is not a token just anywhere
            (usual,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
            places = zip(usual.ids, usual.offsets, strict=True)
            found = {(t, at) for t, place in places if t in markers for at in range(*place)}
            spans = [span for span in spans if (span.token, span.end - 1) in found]
        if markers not in self._aliased:
            self._aliased[markers] = self._with_aliases(markers)
        tokenizer, true_numbers = self._aliased[markers]
        return [true_numbers.get(t, t) for t in _encode(tokenizer, with_aliases(text, spans))]

    def decode(self, tokens: Sequence[int], keep_special: bool) -> str:
        if len(tokens) > _LONG_TEXT:  # only the batch calls let other threads run
            return self._tokenizer.decode_batch([list(tokens)], not keep_special)[0]
        return self._tokenizer.decode(list(tokens), not keep_special)

    def _with_aliases(self, markers: frozenset[int]) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that knows the markers only by their aliases, and its added tokens' numbers."""
        stored = json.loads(self._tokenizer.to_str())
        added, model, renamed = stored["added_tokens"], stored["model"], {}
        for token in (token for token in added if token["id"] in markers):
            # A single character may have no other token to be written with.
            if len(token["content"]) > 1 or model.get("byte_fallback"):
                renamed[token["content"]] = alias(token["id"])
            token |= {"content": alias(token["id"]), "single_word": False}
        _rename(model, renamed)
        copy = tokenizers.Tokenizer.from_str(json.dumps(stored))
        numbers = {token["content"]: token["id"] for token in added}
        return copy, {n: numbers[t.content] for n, t in copy.get_added_tokens_decoder().items()}


def _rename(model: dict[str, Any], names: dict[str, str]) -> None:
    """A marker that is also in the vocabulary could be found there, as a word is."""
    if isinstance(model["vocab"], list):
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
    else:
        model["vocab"] = {names.get(piece, piece): n for piece, n in model["vocab"].items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        prefix = model["continuing_subword_prefix"] or ""
        model["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if names.keys().isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    if len(text) > _LONG_TEXT:  # only the batch calls let other threads run
        return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return tokenizer.encode(text, add_special_tokens=False).ids
