"""A checkpoint's tokenizer in the runtime's form, and the tokens that begin and end its text.

Its own files are read, never the class that its settings name: transformers rebuilds a tokenizer
from that class, with other rules for splitting text than the model was trained on.
"""

from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore
from tokenizers import AddedToken

from ....runtime.system.errors import HotcoldError, first_line
from ....runtime.system.files import write_bytes
from ....runtime.text.chat_template import end_of_turn
from ....runtime.text.settings import CHAT_TEMPLATE, PIECES, TOKENIZER, TextSettings
from ....runtime.text.tokenizer import frame_of
from ..families.family import Description
from ..model_files import has_tokenizer
from .framing import set_frame
from .pieces import convert_pieces, rename_pieces
from .stated import Stated, optional_settings
from .templates import find_template

# For roles that the settings leave out, if the tokenizer has them as added tokens.
_USUAL = {
    "bos_token": ("<s>", "<|endoftext|>"),
    "eos_token": ("</s>", "<|endoftext|>"),
    "unk_token": ("<unk>", "<|endoftext|>"),
    "pad_token": ("<pad>",),
}
_T5_SENTINELS = 100


def export_tokenizer(
    source: Path, config: dict[str, Any], description: Description, target: Path
) -> TextSettings:
    if not has_tokenizer(source):
        raise HotcoldError(f"{source} has no tokenizer. Add the model's tokenizer.json.")
    stated, vocabulary = Stated(source), description.spec.vocabulary
    template = find_template(source, stated)
    try:
        tokenizer, pieces = _load(source, config, description, stated)
        _add_stated_tokens(tokenizer, stated, vocabulary, from_pieces=bool(pieces))
    except Exception as error:  # these libraries share no base class
        raise HotcoldError(
            f"Cannot load the tokenizer in {source} ({first_line(error)}). "
            "Add the model's tokenizer.json, or fetch it again."
        ) from None
    specials = _roles(tokenizer, stated, pieces, template or "")
    has_encoder, alone = description.spec.has_encoder, not (source / TOKENIZER).is_file()
    # As transformers 4 read these files. Version 5 ignores the setting or defaults to none.
    like_llama = alone and (source / PIECES).is_file() and not has_encoder
    with_bos = description.needs_bos or stated.settings.get("add_bos_token", like_llama)
    with_eos = alone and (has_encoder or stated.settings.get("add_eos_token", False))
    for number in _listed(config.get("bos_token_id")):
        if with_bos and 0 <= number < vocabulary and (bos := tokenizer.id_to_token(number)):
            specials.setdefault("bos_token", bos)
    _frame(tokenizer, specials, with_bos, with_eos)
    contents = {
        TOKENIZER: tokenizer.to_str().encode(),
        CHAT_TEMPLATE: template and template.encode(),
        PIECES: pieces and pieces.SerializeToString(),
    }
    for name, content in contents.items():
        if content:
            write_bytes(target / name, content)
        else:
            (target / name).unlink(missing_ok=True)

    generation, added = optional_settings(source / "generation_config.json"), _added(tokenizer)
    # These often disagree, and a model that passes its true end token rambles on. So all count.
    ends = _listed(generation.get("eos_token_id"))
    ends += _listed(tokenizer.token_to_id(specials.get("eos_token", "")))
    ends += end_of_turn(template, specials, added) if template else []
    # A config can keep its class's default, which in this vocabulary may be an ordinary word.
    ends += [t for t in _listed(config.get("eos_token_id")) if t in added.values() or not ends]
    if "<|return|>" in added:  # GPT-OSS closes its reasoning with this one, and then answers
        ends = [token for token in ends if token != added.get("<|end|>")] + [added["<|return|>"]]
    starts = (settings.get("decoder_start_token_id") for settings in (generation, config))
    tasks = (config.get("task_specific_params") or {}).values()
    return TextSettings(
        end_tokens=tuple(sorted({token for token in ends if 0 <= token < vocabulary})),
        start_token=next((token for token in starts if token is not None), 0),
        special_tokens=specials,
        task_prefixes=tuple(task["prefix"] for task in tasks if "prefix" in task),
    )


def _listed(tokens: Any) -> list[int]:
    return [t for t in (tokens if isinstance(tokens, list) else [tokens]) if isinstance(t, int)]


def _added(tokenizer: tokenizers.Tokenizer) -> dict[str, int]:
    return {token.content: n for n, token in tokenizer.get_added_tokens_decoder().items()}


def _load(
    folder: Path, config: dict[str, Any], description: Description, stated: Stated
) -> tuple[tokenizers.Tokenizer, ModelProto | None]:
    pieces = None
    if (folder / TOKENIZER).is_file():
        tokenizer = tokenizers.Tokenizer.from_buffer((folder / TOKENIZER).read_bytes())
    elif paths := [folder / name for name in (PIECES, "spiece.model") if (folder / name).is_file()]:
        pieces = ModelProto.FromString(paths[0].read_bytes())
        rename_pieces(pieces, stated.added)
        SentencePieceProcessor().load_from_serialized_proto(pieces.SerializeToString())  # or raises
        tokenizer = convert_pieces(pieces, prefix_once=stated.settings.get("legacy") is False)
        if description.spec.has_encoder and not stated.added:  # T5's count downwards
            count = stated.settings.get("extra_ids", _T5_SENTINELS)
            if len(pieces.pieces) + count <= description.spec.vocabulary:
                tokenizer.add_special_tokens([f"<extra_id_{n}>" for n in reversed(range(count))])
    else:
        kind = stated.settings.get("tokenizer_class") or config.get("tokenizer_class")
        tokenizer = _from_merges(folder, str(kind or config["model_type"]), stated)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):  # for training: it picks tokens at random
        tokenizer.model.dropout = None
    return tokenizer, pieces


def _from_merges(folder: Path, kind: str, stated: Stated) -> tokenizers.Tokenizer:
    """These two files do not say how text is split into words, so here the class must."""
    from transformers import GPT2Tokenizer, Qwen2Tokenizer  # slow to import

    chosen = Qwen2Tokenizer if kind.lower().startswith("qwen") else GPT2Tokenizer
    rules = chosen(add_prefix_space=bool(stated.settings.get("add_prefix_space"))).backend_tokenizer
    files = (str(folder / name) for name in ("vocab.json", "merges.txt"))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(*files))
    tokenizer.normalizer, tokenizer.pre_tokenizer = rules.normalizer, rules.pre_tokenizer
    tokenizer.decoder = rules.decoder
    usual = [name for names in _USUAL.values() for name in names]
    names = [*stated.named.values(), *stated.listed, *usual]
    tokenizer.add_special_tokens([n for n in names if tokenizer.token_to_id(n) is not None])
    return tokenizer


def _add_stated_tokens(
    tokenizer: tokenizers.Tokenizer, stated: Stated, vocabulary: int, from_pieces: bool
) -> None:
    """Those that only the settings have, each under its own number."""
    present = _added(tokenizer)
    for number, token in stated.added.items():
        found, size = tokenizer.token_to_id(token.content), tokenizer.get_vocab_size()
        if token.content in present:
            if from_pieces and token.special:  # SentencePiece's own symbols have no such mark
                tokenizer.add_tokens([token])
        elif found == number:
            tokenizer.add_tokens([token])
        elif found is None and size <= number < vocabulary:
            gap = (AddedToken(f"<|unused {n}|>", special=True) for n in range(size, number))
            tokenizer.add_tokens([*gap, token])
    if from_pieces:
        names = (name for name in [*stated.named.values(), *stated.listed] if name in present)
        tokenizer.add_special_tokens([name for name in names if name not in _special(tokenizer)])


def _special(tokenizer: tokenizers.Tokenizer) -> set[str]:
    return {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}


def _roles(
    tokenizer: tokenizers.Tokenizer, stated: Stated, pieces: ModelProto | None, template: str
) -> dict[str, str]:
    """The tokens that a chat template knows as `bos_token` and so on."""
    added, roles = _added(tokenizer), {}
    for role, usual in _USUAL.items():
        own = [getattr(pieces.trainer_spec, role.replace("token", "piece"))] if pieces else []
        known = [name for name in [*own, *usual] if name in added]
        if known and stated.settings.get(role, "") is not None:  # null says that there is none
            roles[role] = known[0]
    roles |= {
        r: name for r, name in stated.named.items() if tokenizer.token_to_id(name) is not None
    }
    # One that the template writes must be read as a token, though only the vocabulary has it.
    written = [name for role, name in roles.items() if role in template or name in template]
    tokenizer.add_special_tokens([name for name in written if name not in added and name[1:]])
    return roles


def _frame(
    tokenizer: tokenizers.Tokenizer, specials: dict[str, str], with_bos: bool, with_eos: bool
) -> None:
    """Adds to what the tokenizer itself puts around a text."""
    opening, closing = own = frame_of(tokenizer)
    bos, eos = (tokenizer.token_to_id(specials.get(r, "")) for r in ("bos_token", "eos_token"))
    if with_bos and bos is not None and opening[:1] != [bos]:
        opening = [bos, *opening]
    if with_eos and eos is not None and closing[-1:] != [eos]:
        closing = [*closing, eos]
    if (opening, closing) != own:
        set_frame(tokenizer, opening, closing)
