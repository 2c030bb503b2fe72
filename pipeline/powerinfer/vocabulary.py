"""A tokenizer as GGUF settings, and back. PowerInfer has SentencePiece's BPE and GPT-2's."""

import json
from collections.abc import Iterator
from functools import partial

import gguf
import tokenizers
from gguf import TokenType

from ...runtime.system.errors import HotcoldError, first_line
from ...runtime.text.chat_template import end_of_turn
from ...runtime.text.settings import TextSettings
from ...runtime.text.tokenizer import Tokenizer
from ..sources.gguf.vocabulary import add_whole_tokens, from_bytes, from_scores, tokens_of
from ..sources.gguf.word_rules import WORD_RULES
from ..sources.tokenizing.framing import set_frame
from .gguf_reading import GgufFile

_KEY = gguf.Keys.Tokenizer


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
    tokens = tokens_of(file)
    is_pieces = file.get(_KEY.MODEL, str) != "gpt2"
    start, end = (1, 2) if is_pieces else (11, 11)  # PowerInfer's defaults
    start, end = file.get(_KEY.BOS_ID, int, start), file.get(_KEY.EOS_ID, int, end)
    if not (0 <= start < len(tokens) and 0 <= end < len(tokens)):
        raise file.damaged("a special token is outside its vocabulary")
    try:
        if exact := file.get(_KEY.HF_JSON, str, ""):
            tokenizer = tokenizers.Tokenizer.from_str(exact)
        else:
            build = from_scores if is_pieces else partial(from_bytes, rule=WORD_RULES["gpt-2"])
            tokenizer = build(file, tokens)
            add_whole_tokens(tokenizer, file, tokens, {start, end})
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
