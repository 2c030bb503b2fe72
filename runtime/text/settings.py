"""A tokenizer's files in a bundle, and the tokens that begin and end its text."""

from typing import Annotated

from msgspec import Meta

from ..system.files import Record

TOKENIZER, CHAT_TEMPLATE, PIECES = "tokenizer.json", "chat_template.jinja", "tokenizer.model"
TEXT_FILES = (TOKENIZER, CHAT_TEMPLATE, PIECES)  # only the first is always there

Token = Annotated[int, Meta(ge=0)]


class TextSettings(Record, frozen=True, kw_only=True):
    end_tokens: tuple[Token, ...]
    start_token: Token = 0  # what the decoder starts from, if there is an encoder
    special_tokens: dict[str, str]  # for the chat template
    task_prefixes: tuple[str, ...] = ()
