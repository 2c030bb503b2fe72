"""A tokenizer as GGUF settings, and back. PowerInfer has SentencePiece's BPE and GPT-2's."""

import json
from collections.abc import Iterator
from typing import Any

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import decoders, normalizers, pre_tokenizers

from ...runtime.system.errors import HotcoldError, first_line
from ...runtime.text.chat_template import end_of_turn
from ...runtime.text.settings import TextSettings
from ...runtime.text.tokenizer import Tokenizer
from ..sources.tokenizing.framing import set_frame
from ..sources.tokenizing.pieces import merges_of
from .gguf_reading import GgufFile

_KEY = gguf.Keys.Tokenizer
_SPACE = "▁"
_LONGEST_TOKEN = 1000  # characters


class Vocabulary:
    """Ours, as PowerInfer will read it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.stored = tokenizer, json.loads(tokenizer.as_json())
        model = self.stored["model"]
        self.is_pieces = bool(model.get("byte_fallback"))
        if model["type"] != "BPE" or not (self.is_pieces or "ByteLevel" in self._steps()):
            raise HotcoldError(
                "PowerInfer would run this model wrongly: it has only SentencePiece's BPE and "
                "byte-level BPE, and this tokenizer is neither. Run the bundle with hotcold."
            )
        self.added = {token["content"]: token for token in self.stored["added_tokens"]}
        self.numbers = model["vocab"] | {text: token["id"] for text, token in self.added.items()}
        self.merges = model["merges"]

    def cautions(self) -> Iterator[str]:
        if not self.is_pieces and self._steps() != ["ByteLevel"]:
            yield "PowerInfer splits text as GPT-2 does, so some of its tokens will differ."
        if bool(self.tokenizer.encode("")) != self.is_pieces:
            verb = "adds a" if self.is_pieces else "adds no"
            yield f"Unlike this model's tokenizer, PowerInfer {verb} beginning-of-text token."

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, by_number = self.tokenizer, {n: text for text, n in self.numbers.items()}
        tokens = [by_number.get(n) or f"[unused {n}]" for n in range(tokenizer.vocabulary)]
        writer.add_tokenizer_model("llama" if self.is_pieces else "gpt2")
        writer.add_token_list(tokens)
        writer.add_token_types(list(map(self._kind, tokens)))
        if self.is_pieces:  # it merges the neighbours whose joined token has the highest score
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(token, 1e9)) for token in tokens])
        else:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        specials = {k: self.numbers.get(v) for k, v in tokenizer.settings.special_tokens.items()}
        end = specials.get("eos_token", next(iter(tokenizer.settings.end_tokens), 0))
        for key, number in (
            (_KEY.BOS_ID, specials.get("bos_token", end)),
            (_KEY.EOS_ID, end),
            (_KEY.UNK_ID, specials.get("unk_token")),
        ):
            if number is not None:
                writer.add_uint32(key, number)
        # PowerInfer ignores these two. They make `hotcold import` exact.
        writer.add_string(_KEY.HF_JSON, tokenizer.as_json())
        if tokenizer.chat_template:
            writer.add_string(_KEY.CHAT_TEMPLATE, tokenizer.chat_template)

    def _steps(self) -> list[str]:
        splitter = self.stored["pre_tokenizer"] or {}
        return [step.get("type") for step in splitter.get("pretokenizers", [splitter])]

    def _kind(self, token: str) -> TokenType:
        if token == self.stored["model"].get("unk_token"):
            return TokenType.UNKNOWN
        if token in self.added:
            return TokenType.CONTROL if self.added[token]["special"] else TokenType.USER_DEFINED
        if self.is_pieces and len(token) == 6 and token.startswith("<0x"):
            return TokenType.BYTE
        return TokenType.NORMAL if token in self.numbers else TokenType.UNUSED


def read_tokenizer(file: GgufFile, family: str) -> tuple[str, TextSettings]:
    """The text of a tokenizer.json, and its settings."""
    tokens = file.list_of(_KEY.LIST, str)
    is_pieces = file.get(_KEY.MODEL, str) != "gpt2"
    start, end = (1, 2) if is_pieces else (11, 11)  # PowerInfer's defaults
    start, end = file.get(_KEY.BOS_ID, int, start), file.get(_KEY.EOS_ID, int, end)
    if not (0 <= start < len(tokens) and 0 <= end < len(tokens)):
        raise file.damaged("a special token is outside its vocabulary")
    if max(map(len, tokens)) > _LONGEST_TOKEN:
        raise file.damaged("a token is impossibly long")
    try:
        if exact := file.get(_KEY.HF_JSON, str, ""):
            tokenizer = tokenizers.Tokenizer.from_str(exact)
        else:
            tokenizer = _from_pieces(file, tokens) if is_pieces else _from_merges(file, tokens)
            _add_whole_tokens(tokenizer, file, tokens, {start, end})
            if file.get(_KEY.ADD_BOS, bool, is_pieces or family == "opt"):
                set_frame(tokenizer, [start], [])
    except HotcoldError:
        raise
    except Exception as error:  # tokenizers raises the base class
        raise file.damaged(f"its tokenizer: {first_line(error)}") from None
    specials = {"bos_token": tokens[start], "eos_token": tokens[end]}
    added = {token.content: n for n, token in tokenizer.get_added_tokens_decoder().items()}
    ends = {end, file.get(_KEY.EOT_ID, int, end)}
    ends |= {*end_of_turn(file.get(_KEY.CHAT_TEMPLATE, str, ""), specials, added)}
    known = tuple(sorted(token for token in ends if 0 <= token < len(tokens)))
    return tokenizer.to_str(), TextSettings(end_tokens=known, special_tokens=specials)


def _from_pieces(file: GgufFile, tokens: list[str]) -> Any:
    numbers = {token: number for number, token in enumerate(tokens)}
    scores = file.list_of(_KEY.SCORES, float)
    kinds = dict(enumerate(file.list_of(_KEY.TOKEN_TYPE, int, [])))
    normal = {
        token: score
        for number, (token, score) in enumerate(zip(tokens, scores, strict=True))
        if kinds.get(number, TokenType.NORMAL) == TokenType.NORMAL
    }
    merges = merges_of(normal)
    unknown = tokens[file.get(_KEY.UNK_ID, int, 0)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(numbers, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    prefixed = file.get(_KEY.ADD_PREFIX, bool, True)
    prefix = [normalizers.Prepend(_SPACE)] * prefixed
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    unescape = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(unescape + [decoders.Strip(" ", left=1)] * prefixed)
    return tokenizer


def _from_merges(file: GgufFile, tokens: list[str]) -> Any:
    numbers = {token: number for number, token in enumerate(tokens)}
    merges = [merge.partition(" ")[::2] for merge in file.list_of(_KEY.MERGES, str)]
    if not all({left, right, left + right} <= numbers.keys() for left, right in merges):
        raise file.damaged("it merges tokens that it does not have")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_whole_tokens(tokenizer: Any, file: GgufFile, tokens: list[str], known: set[int]) -> None:
    kinds, special = file.list_of(_KEY.TOKEN_TYPE, int, []), (TokenType.UNKNOWN, TokenType.CONTROL)
    numbers = known | {number for number, kind in enumerate(kinds) if kind in special}
    tokenizer.add_special_tokens([tokens[number] for number in sorted(numbers)])
    added = {number for number, kind in enumerate(kinds) if kind == TokenType.USER_DEFINED}
    whole = (tokenizers.AddedToken(tokens[n], normalized=False) for n in sorted(added - numbers))
    tokenizer.add_tokens(list(whole))
