"""What is kept beside a tokenizer's files: the tokens that begin and end its text."""

from typing import Annotated

from msgspec import Meta

from .files import Record

Token = Annotated[int, Meta(ge=0)]


class TextSettings(Record, frozen=True, kw_only=True):
    end_tokens: tuple[Token, ...]
    start_token: Token = 0  # what the decoder starts from, if there is an encoder
    special_tokens: dict[str, str]  # for the chat template
    task_prefixes: tuple[str, ...] = ()
