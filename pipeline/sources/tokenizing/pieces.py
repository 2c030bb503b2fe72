"""A SentencePiece model's nearest tokenizer.json, which grammars and the PowerInfer export read."""

from collections.abc import Mapping

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

_SPACE = "▁"
_Piece = ModelProto.SentencePiece


def rename_pieces(model: ModelProto, added: Mapping[int, AddedToken]) -> None:
    """Fine-tunes give spare pieces new names in their tokenizer_config.json."""
    known = {piece.piece for piece in model.pieces}
    for number, token in added.items():
        if number < len(model.pieces) and token.content not in known:
            model.pieces[number].piece = token.content


def convert_pieces(model: ModelProto, prefix_once: bool = False) -> tokenizers.Tokenizer:
    """With `prefix_once`, text that follows an added token gets no dummy prefix."""
    tokenizer, rules = tokenizers.Tokenizer(_vocabulary(model)), model.normalizer_spec
    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if rules.add_dummy_prefix and prefix_once:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    unescape = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] if rules.add_dummy_prefix else []
    tokenizer.decoder = decoders.Sequence(unescape + strip)
    tokenizer.add_tokens(
        [
            AddedToken(piece.piece, special=piece.type != _Piece.USER_DEFINED, normalized=False)
            for piece in model.pieces
            if piece.type in (_Piece.UNKNOWN, _Piece.CONTROL, _Piece.USER_DEFINED)
        ]
    )
    return tokenizer


def _vocabulary(model: ModelProto) -> tokenizers.models.Model:
    pieces, fallback = model.pieces, model.trainer_spec.byte_fallback
    unknown = next((n for n, piece in enumerate(pieces) if piece.type == _Piece.UNKNOWN), 0)
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        return tokenizers.models.Unigram([(p.piece, p.score) for p in pieces], unknown, fallback)
    merges = merges_of(
        {piece.piece: piece.score for piece in pieces if piece.type == _Piece.NORMAL}
    )
    numbers = {piece.piece: number for number, piece in enumerate(pieces)}
    return tokenizers.models.BPE(
        numbers, merges, unk_token=pieces[unknown].piece, fuse_unk=True, byte_fallback=fallback
    )


def merges_of(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Neighbours merge in the order of the joined piece's score. Give only the normal pieces."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
