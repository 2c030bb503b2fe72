"""A SentencePiece model, read by `sentencepiece`: no tokenizer.json gives quite the same tokens."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby

import tokenizers
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore

from .markers import Span, alias, any_of, with_aliases


class PiecesCodec:
    def __init__(
        self, model: bytes, added: Mapping[int, tokenizers.AddedToken], prefix_once: bool
    ) -> None:
        """With `prefix_once`, text that follows an added token gets no dummy prefix."""
        self._model, self._added, self._prefix_once = model, added, prefix_once
        try:
            self._processor = SentencePieceProcessor(model_proto=model)
        except RuntimeError as error:
            raise ValueError(error) from None
        stored = ModelProto.FromString(model)
        self._trims = stored.normalizer_spec.remove_extra_whitespaces
        self._size, self._unknown = len(stored.pieces), self._processor.unk_id()
        # SentencePiece finds its user-defined symbols. The text is cut at other added tokens.
        self._cuts = {
            token.content: number
            for number, token in added.items()
            if number >= self._size
            or stored.pieces[number].type != ModelProto.SentencePiece.USER_DEFINED
        }
        self._any_cut = re.compile(any_of(self._cuts))
        self._aliased: dict[frozenset[int], PiecesCodec] = {}

    def encode(self, text: str) -> list[int]:
        tokens, done = list[int](), 0
        for match in self._any_cut.finditer(text):
            number, (start, end) = self._cuts[match[0]], match.span()
            token, before = self._added[number], text[done:start]
            if token.single_word and re.search(
                r"\w", text[start - 1 : start] + text[end : end + 1]
            ):
                continue
            tokens += self._stretch(before.rstrip() if token.lstrip else before, done == 0)
            tokens.append(number)
            done = end
            while token.rstrip and text[done : done + 1].isspace():
                done += 1
        return tokens + self._stretch(text[done:], done == 0)

    def encode_only(self, text: str, spans: Sequence[Span], markers: frozenset[int]) -> list[int]:
        """These markers become tokens only at these spans. Anywhere else they are text."""
        if markers not in self._aliased:
            self._aliased[markers] = self._with_aliases(markers)
        return self._aliased[markers].encode(with_aliases(text, spans))

    def decode(self, tokens: Sequence[int], keep_special: bool) -> str:
        added, parts = self._added, list[str]()
        kept = [int(t) for t in tokens if keep_special or not (t in added and added[t].special)]
        for is_added, run in groupby(kept, lambda t: t in added and added[t].content in self._cuts):
            if is_added:
                parts += [added[token].content for token in run]
                continue
            # Only a text's first piece loses its space, so put another before any later one.
            before = [self._unknown] if parts else []
            text = self._processor.decode(before + [t for t in run if t < self._size])
            parts.append(text[len(self._processor.decode(before)) :])
        return "".join(parts)

    def _stretch(self, text: str, first: bool) -> list[int]:
        # Where spaces are trimmed, the prefix stands for the one that was there.
        prefixed = first or not self._prefix_once or (self._trims and text.startswith(" "))
        return (self._processor if prefixed else self._unprefixed).encode(text)

    @cached_property
    def _unprefixed(self) -> SentencePieceProcessor:
        stored = ModelProto.FromString(self._model)
        stored.normalizer_spec.add_dummy_prefix = False
        return SentencePieceProcessor(model_proto=stored.SerializeToString())

    def _with_aliases(self, markers: frozenset[int]) -> "PiecesCodec":
        stored, added = ModelProto.FromString(self._model), dict(self._added)
        for number in markers:
            token = added[number]
            added[number] = tokenizers.AddedToken(
                alias(number), lstrip=token.lstrip, rstrip=token.rstrip
            )
            if number < self._size:
                stored.pieces[number].piece = alias(number)
        return PiecesCodec(stored.SerializeToString(), added, self._prefix_once)
