"""A GGUF's tokenizer, chat templates, end tokens and sampling, as the files of a checkpoint."""

import json
import re
from functools import partial
from typing import Any

import gguf
import tokenizers
from gguf import TokenType

from ....runtime.system.errors import HotcoldError, first_line
from ....runtime.text.settings import TOKENIZER
from ..tokenizing.framing import set_frame
from .header import GgufHeader
from .translation import decimal
from .vocabulary import add_whole_tokens, from_bytes, from_merged_pieces, from_scores, tokens_of
from .word_rules import word_rule

_KEY = gguf.Keys.Tokenizer
_ROLES = {"bos": _KEY.BOS_ID, "eos": _KEY.EOS_ID, "unk": _KEY.UNK_ID, "pad": _KEY.PAD_ID}
# A file has room for three end tokens, and many state only one. These end a reply in any model.
_ENDS = re.compile(
    r"<\|(endoftext|end_of_text|im_end|eot_id|eom_id|end|return|call)\|>"
    r"|<eos>|<end_of_turn>|<turn\|>|<\|tool_response>|<\uff5cend▁of▁sentence\uff5c>"
)
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_UNSUPPORTED = ("remove_extra_whitespaces", "normalizer.lowercase", "metaspace.prepend_scheme")


class Text:
    """Opening this refuses an unknown kind of tokenizer. Building one is left until `files`."""

    def __init__(self, header: GgufHeader) -> None:
        self._header, self._defaults = header, dict[str, int]()
        kind = header.get(_KEY.MODEL, str, "none")
        if kind == "gpt2":
            rule = word_rule(header)
            self._build: Any = partial(from_bytes, rule=rule)
            self._adds_bos = header.get(_KEY.ADD_BOS, bool, rule.adds_bos)
        elif kind == "llama":
            self._build, self._defaults = from_scores, {"unk": 0, "bos": 1, "eos": 2}
            self._adds_bos = header.get(_KEY.ADD_BOS, bool, True)
        elif kind == "gemma4":  # its first files said wrongly that it needs no first token
            self._build, self._adds_bos = from_merged_pieces, True
        else:
            raise self._refuse(f"a tokenizer of the kind {kind[:40]!r}")
        for key in (f"tokenizer.ggml.{name}" for name in _UNSUPPORTED):
            if header.settings.get(key) not in (None, False, "never"):
                raise self._refuse(f"the setting {key}")
        self._tokens = tokens_of(header)

    def files(self) -> dict[str, str]:
        header, tokens = self._header, self._tokens
        roles = {role: self._number(key, self._defaults.get(role)) for role, key in _ROLES.items()}
        ends = self._ends(roles["eos"])
        try:
            tokenizer = self._build(header, tokens)
            add_whole_tokens(tokenizer, header, tokens, self._named_ends() & {*ends})
        except HotcoldError:
            raise
        except Exception as error:  # tokenizers raises the base class
            raise header.damaged(f"its tokenizer: {first_line(error)}") from None
        if re.search("phi-?3", header.get("general.name", str, "").lower()):
            _absorb_spaces(tokenizer)
        if header.get("tokenizer.ggml.normalizer.nfc", bool, False):
            steps = filter(None, [tokenizers.normalizers.NFC(), tokenizer.normalizer])
            tokenizer.normalizer = tokenizers.normalizers.Sequence(list(steps))
        # A last token that the file asks for is left out: it would end every prompt.
        if self._adds_bos and roles["bos"] is not None:
            set_frame(tokenizer, [roles["bos"]], [])
        named = {f"{role}_token": None if n is None else tokens[n] for role, n in roles.items()}
        settings = named | {"tokenizer_class": "PreTrainedTokenizerFast"} | self._templates()
        return {
            TOKENIZER: tokenizer.to_str(),
            "tokenizer_config.json": json.dumps(settings),
            "generation_config.json": json.dumps({"eos_token_id": ends} | self._sampling()),
        }

    def _number(self, key: str, default: int | None = None) -> int | None:
        """Some conversions write -1 for none."""
        number = self._header.get(key, int, default)
        return number if number is not None and 0 <= number < len(self._tokens) else None

    def _named_ends(self) -> set[int]:
        return {number for number, token in enumerate(self._tokens) if _ENDS.fullmatch(token)}

    def _ends(self, eos: int | None) -> list[int]:
        kinds = self._header.list_of(_KEY.TOKEN_TYPE, int, [])
        ordinary = {number for number, kind in enumerate(kinds) if kind == TokenType.NORMAL}
        named = {self._tokens[n]: n for n in self._named_ends() - ordinary}
        if "<|return|>" in named:  # in Harmony, it only closes one message of a reply
            named.pop("<|end|>", None)
        stated = (eos, self._number(_KEY.EOT_ID), self._number(_KEY.EOM_ID))
        return sorted({*named.values(), *(number for number in stated if number is not None)})

    def _templates(self) -> dict[str, Any]:
        keys = [k for k in self._header.settings if f"{k}.".startswith(f"{_KEY.CHAT_TEMPLATE}.")]
        names = (key.removeprefix(_KEY.CHAT_TEMPLATE)[1:] or "default" for key in keys)
        templates = [
            {"name": name, "template": self._header.get(key, str)}
            for name, key in zip(names, keys, strict=True)
        ]
        return {"chat_template": templates} if templates else {}

    def _sampling(self) -> dict[str, Any]:
        stated = self._header.settings
        keys = {name: f"general.sampling.{key}" for name, key in _SAMPLING.items()}
        sampling = {name: decimal(stated[key]) for name, key in keys.items() if key in stated}
        return sampling and sampling | {"do_sample": True}

    def _refuse(self, what: str) -> HotcoldError:
        return HotcoldError(
            f"{self._header.file} has {what}, which hotcold does not read. "
            "Give the model's Hugging Face checkpoint."
        )


def _absorb_spaces(tokenizer: tokenizers.Tokenizer) -> None:
    """Most of Phi-3's added tokens take the whitespace after them. Only the model's name tells."""
    plain = ("<unk>", "<s>", "<|endoftext|>")
    for token in tokenizer.get_added_tokens_decoder().values():
        own = {"special": token.special, "normalized": False, "rstrip": token.content not in plain}
        tokenizer.add_tokens([tokenizers.AddedToken(token.content, **own)])
