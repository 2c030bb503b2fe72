"""A checkpoint's tokenizer in the runtime's form, and the tokens that begin and end its text."""

from pathlib import Path
from typing import Any

from ..runtime.chat_template import ChatTemplateError, render
from ..runtime.errors import HotcoldError, first_line
from ..runtime.files import write_bytes
from ..runtime.manifest import CHAT_TEMPLATE, TOKENIZER, TextSettings
from .download import has_tokenizer, read_settings
from .families.family import Description

_LLAMA_SPECIALS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def export_tokenizer(
    source: Path, config: dict[str, Any], description: Description, target: Path
) -> TextSettings:
    model_type = description.stock_type or config["model_type"]
    tokenizer = _load(source, model_type, config.get("tokenizer_class"))
    if description.needs_bos or _asks_for_bos(source):
        _ensure_bos(tokenizer, config.get("bos_token_id"))
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    write_bytes(target / TOKENIZER, tokenizer.backend_tokenizer.to_str().encode())
    if tokenizer.chat_template:
        write_bytes(target / CHAT_TEMPLATE, tokenizer.get_chat_template().encode())

    generation = _optional(source / "generation_config.json")
    specials = {
        n: text for n, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
    }
    # These often disagree, and a model that passes its true end token rambles on. So all count.
    ends = _listed(generation.get("eos_token_id")) + _listed(tokenizer.eos_token_id)
    ends += _end_of_turn(tokenizer, specials)
    stated = _listed(config.get("eos_token_id"))
    # A config can keep its class's default, which in this vocabulary may be an ordinary word.
    ends += [token for token in stated if token in tokenizer.added_tokens_decoder or not ends]
    starts = (settings.get("decoder_start_token_id") for settings in (generation, config))
    tasks = (config.get("task_specific_params") or {}).values()
    return TextSettings(
        end_tokens=tuple(sorted({t for t in ends if 0 <= t < description.architecture.vocabulary})),
        start_token=next((token for token in starts if token is not None), 0),
        special_tokens=specials,
        task_prefixes=tuple(task["prefix"] for task in tasks if "prefix" in task),
    )


def _optional(path: Path) -> dict[str, Any]:
    return read_settings(path) if path.is_file() else {}


def _listed(tokens: Any) -> list[int]:
    return [t for t in (tokens if isinstance(tokens, list) else [tokens]) if isinstance(t, int)]


def _load(folder: Path, model_type: str, stated_class: str | None) -> Any:
    if not has_tokenizer(folder):
        raise HotcoldError(f"{folder} has no tokenizer. Add the model's tokenizer.json.")
    from transformers import AutoConfig, AutoTokenizer, LlamaTokenizer  # slow to import

    settings = _optional(folder / "tokenizer_config.json")
    # The first Llama conversions left their special tokens blank, and some misspelt their class.
    blank = {name: text for name, text in _LLAMA_SPECIALS.items() if _is_blank(settings.get(name))}
    name = str(settings.get("tokenizer_class"))
    try:
        if name == "LLaMATokenizer" or (blank and name.startswith("LlamaTokenizer")):
            return LlamaTokenizer.from_pretrained(folder, **blank)
        # config.json itself may be of a kind that transformers lacks.
        stock = AutoConfig.for_model(model_type, tokenizer_class=stated_class)
        return AutoTokenizer.from_pretrained(folder, config=stock, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers share no base class
        raise HotcoldError(
            f"Cannot load the tokenizer in {folder} ({first_line(error)}). "
            "Add the model's tokenizer.json."
        ) from None


def _is_blank(token: Any) -> bool:
    return (token.get("content") if isinstance(token, dict) else token) == ""


def _asks_for_bos(folder: Path) -> bool:
    """As transformers 4 read these files. Version 5 ignores the setting or defaults to none."""
    only_pieces = (folder / "tokenizer.model").is_file() and not (folder / TOKENIZER).is_file()
    return bool(_optional(folder / "tokenizer_config.json").get("add_bos_token", only_pieces))


def _ensure_bos(tokenizer: Any, stated: Any) -> None:
    if tokenizer.bos_token is None and isinstance(stated, int) and 0 <= stated < len(tokenizer):
        tokenizer.bos_token = tokenizer.convert_ids_to_tokens(stated)
    if tokenizer.bos_token is not None and tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        tokenizer.add_bos_token = True


def _end_of_turn(tokenizer: Any, specials: dict[str, str]) -> list[int]:
    """The special token with which the chat template closes a reply, if it has one."""
    if not tokenizer.chat_template:
        return []
    reply = "A reply"
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    try:
        template = tokenizer.get_chat_template()
        text = render(template, messages=messages, add_generation_prompt=False, **specials)
    except ChatTemplateError:
        return []
    closing = text.partition(reply)[2].lstrip()
    added = tokenizer.added_tokens_decoder.items()
    return [id for id, token in added if token.content and closing.startswith(token.content)]
