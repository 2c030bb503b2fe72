"""How a byte-level tokenizer cuts text into words. A file holds only the name of its rule."""

from dataclasses import dataclass

from ....runtime.system.errors import HotcoldError
from .header import GgufHeader

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class WordRule:
    patterns: tuple[str, ...]  # each cuts what the one before has left
    whole_words: bool = False  # a word in the vocabulary is a token, whatever the merges say
    adds_bos: bool = False  # unless the file says


def _by_letters(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (f"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}|{others}|{_SPACES}",)


def _by_case(digits: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum": WordRule((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": WordRule((_DIGIT, GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": WordRule(
        _by_letters(_THREE_DIGITS), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": WordRule(_by_letters(_THREE_DIGITS)),
    "glm4": WordRule(_by_letters(_THREE_DIGITS), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo": WordRule(_by_letters(_DIGIT)),
    "qwen35": WordRule(_by_letters(_DIGIT, r"\p{L}\p{M}")),
    "tekken pixtral": WordRule(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "gpt-4o llama4": WordRule(_by_case(_THREE_DIGITS, f"{_ENDINGS}?")),
}
WORD_RULES = {name: rule for names, rule in _NAMES.items() for name in names.split()}


def word_rule(header: GgufHeader) -> WordRule:
    name = header.get("tokenizer.ggml.pre", str, "default")
    if name == "default":  # llama.cpp warns that it then guesses
        raise HotcoldError(
            f"{header.file} does not name its pre-tokenizer, so how it splits text is unknown. "
            "Download a newer conversion, or give the model's Hugging Face checkpoint."
        )
    if name not in WORD_RULES:
        raise HotcoldError(
            f"{header.file} has the pre-tokenizer {name[:40]!r}, which hotcold does not know, and "
            "a guess would give wrong tokens. Give the model's Hugging Face checkpoint."
        )
    return WORD_RULES[name]
