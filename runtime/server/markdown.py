"""A model's Markdown as HTML that runs nothing and loads nothing."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from msgspec import Struct

from .wire import Refusal

LONGEST_TEXT = 100_000  # characters
MOST_SECONDS = 1.0  # of CPU time, all of it with the GIL that the model's thread needs
_MOST_TOKENS = 50_000  # a table's short rows are filled up, so a little text can make millions
_DEEPEST = 50  # at twice this, the parser would leave text out

_SANITISER = nh3.Cleaner(
    tags={"p", "br", "hr", "blockquote", "pre", "code", "em", "strong", "s", "a", "ul", "ol", "li"}
    | {"h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"},
    attributes={"*": set(), "a": {"href"}, "ol": {"start"}, "code": {"class"}}
    | {"th": {"align"}, "td": {"align"}},
    set_tag_attribute_values={"a": {"target": "_blank"}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
)


class Block(Struct):
    """A paragraph, list or the like. Text added at the end can change only the last two."""

    line: int  # its first, from 0
    html: str


def render(text: str) -> list[Block]:
    if len(text) > LONGEST_TEXT:
        raise Refusal(f"The text is longer than {LONGEST_TEXT:,} characters.", 413, "text")
    env, blocks = {"deadline": time.thread_time() + MOST_SECONDS}, []
    for tokens in _outermost(_PARSER.parse(text, env)):
        first, html = tokens[0], _PARSER.renderer.render(tokens, _PARSER.options, env)
        blocks.append(Block((first.map or [0])[0], _SANITISER.clean(html)))
    return blocks


def _outermost(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if style := token.attrs.pop("style", None):  # the page's policy forbids the attribute
            token.attrs["align"] = str(style).removeprefix("text-align:")
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start:end]
            start = end


def _check_limits(state: StateBlock | StateInline, *_: Any) -> bool:
    """A rule that matches nothing, and so is tried at every step."""
    late = time.thread_time() > state.env["deadline"]
    if late or len(state.tokens) > _MOST_TOKENS or state.level > _DEEPEST:
        raise Refusal("The text is too intricate to format.", 413, "text")
    return False


def _image_as_link(renderer: Any, tokens: Sequence[Token], at: int, options: Any, env: Any) -> str:
    image = tokens[at]
    label = nh3.clean_text(f"Image: {image.content or image.attrs['src']}")
    return f'<a href="{nh3.clean_text(str(image.attrs["src"]))}">{label}</a>'


# HTML stays text. So do link definitions, which would tie each block to all the others.
_PARSER = MarkdownIt("js-default", {"breaks": True}).disable("reference")
_PARSER.block.ruler.before("table", "limits", _check_limits)
_PARSER.inline.ruler.before("text", "limits", _check_limits)
_PARSER.add_render_rule("image", _image_as_link)
