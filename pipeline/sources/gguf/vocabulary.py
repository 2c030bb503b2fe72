"""A tokenizer from a GGUF file's tokens, with their scores or merges."""

from collections.abc import Collection

import gguf
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from ..tokenizing.pieces import merges_of
from .header import GgufHeader
from .word_rules import GPT2, WordRule

_KEY = gguf.Keys.Tokenizer
_SPACE = "▁"
_LONGEST_TOKEN = 1000  # characters


def tokens_of(header: GgufHeader) -> list[str]:
    tokens = header.list_of(_KEY.LIST, str)
    if max(map(len, tokens), default=0) > _LONGEST_TOKEN:
        raise header.damaged("a token is impossibly long")
    return [token or f"[EMPTY_{number}]" for number, token in enumerate(tokens)]


def from_scores(header: GgufHeader, tokens: list[str]) -> tokenizers.Tokenizer:
    """SentencePiece's BPE."""
    scores = header.get(_KEY.SCORES, list)
    kinds = dict(enumerate(header.list_of(_KEY.TOKEN_TYPE, int, [])))
    normal = {
        token: score
        for number, (token, score) in enumerate(zip(tokens, scores, strict=True))
        if kinds.get(number, TokenType.NORMAL) == TokenType.NORMAL
    }
    return _like_pieces(header, tokens, merges_of(normal), header.get(_KEY.ADD_PREFIX, bool, True))


def from_merged_pieces(header: GgufHeader, tokens: list[str]) -> tokenizers.Tokenizer:
    """Gemma 4's: pieces like SentencePiece's, with a list of merges."""
    return _like_pieces(header, tokens, _merges(header, tokens), prefixed=False)


def from_bytes(header: GgufHeader, tokens: list[str], rule: WordRule) -> tokenizers.Tokenizer:
    model = tokenizers.models.BPE(
        _numbers(tokens), _merges(header, tokens), ignore_merges=rule.whole_words
    )
    tokenizer, built_in = tokenizers.Tokenizer(model), rule.patterns[-1] == GPT2
    patterns = rule.patterns[:-1] if built_in else rule.patterns
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=built_in)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last]) if steps else last
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def add_whole_tokens(
    tokenizer: tokenizers.Tokenizer, header: GgufHeader, tokens: list[str], known: Collection[int]
) -> None:
    """Those found in a text before it is split. `known` are special whatever their type."""
    kinds = header.list_of(_KEY.TOKEN_TYPE, int, [])
    controls = (TokenType.UNKNOWN, TokenType.CONTROL)
    special = {*known, *(number for number, kind in enumerate(kinds) if kind in controls)}
    tokenizer.add_special_tokens([tokens[number] for number in sorted(special)])
    added = {number for number, kind in enumerate(kinds) if kind == TokenType.USER_DEFINED}
    tokenizer.add_tokens([AddedToken(tokens[n], normalized=False) for n in sorted(added - special)])


def _numbers(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _merges(header: GgufHeader, tokens: list[str]) -> list[tuple[str, str]]:
    known, merges = {*tokens}, header.list_of(_KEY.MERGES, str)
    pairs = [merge.partition(" ")[::2] for merge in merges]
    if not all({left, right, left + right} <= known for left, right in pairs):
        raise header.damaged("it merges tokens that it does not have")
    return pairs


def _like_pieces(
    header: GgufHeader, tokens: list[str], merges: list[tuple[str, str]], prefixed: bool
) -> tokenizers.Tokenizer:
    unknown = tokens[header.get(_KEY.UNK_ID, int, 0)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            _numbers(tokens), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True
        )
    )
    prefix = [normalizers.Prepend(_SPACE)] * prefixed
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    unescape = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(unescape + [decoders.Strip(" ", left=1)] * prefixed)
    return tokenizer
