"""Renders a model's chat template as transformers does. Templates are untrusted code."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ..system.errors import HotcoldError, first_line

_SEARCHES = {
    *("split", "rsplit", "partition", "rpartition", "replace", "removeprefix", "removesuffix"),
    *("startswith", "endswith", "find", "rfind", "index", "count"),
}


class _Generation(Extension):
    """`{% generation %}` only marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Jinja's own lets a template set the attributes through which Python inspects objects."""

    def __init__(self, /, *arguments: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*arguments, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"setting {name!r} is unsafe")
        super().__setitem__(name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _strftime_now(pattern: str) -> str:
    """Windows has no `%-d` and the like, which leave out the leading zeros."""
    now = datetime.now()

    def unpadded(code: re.Match[str]) -> str:
        return str(int(now.strftime(f"%{code[1]}"))) if code[1] else code[0]

    return now.strftime(re.sub(r"%%|%-([dmyjHIMS])", unpadded, pattern))


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["namespace"] = _Namespace
    environment.globals["dict"] = lambda *arguments, **named: dict(*arguments, **named)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = _strftime_now
    return environment


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    return _environment().from_string(template)


class ChatTemplateError(HotcoldError):
    pass


def render(template: str, /, **variables: Any) -> str:
    try:
        return _compile(template).render({"tools": None, "documents": None} | variables)
    except jinja2.TemplateSyntaxError as error:
        raise ChatTemplateError(
            f"The chat template has a mistake on line {error.lineno} ({first_line(error)}). "
            "Correct it, or choose another with --chat-template."
        ) from None
    except Exception as error:  # a template can raise anything
        raise ChatTemplateError(
            f"The chat template refused this conversation ({first_line(error)}). "
            "Check the roles and their order."
        ) from None


@lru_cache(maxsize=8)
def sought_strings(template: str) -> frozenset[str]:
    """What a template that renders compares text with, or searches it for, such as `</think>`."""
    tree = _environment().parse(template)
    places: list[nodes.Node] = [*tree.find_all(nodes.Compare)]
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            places += call.args[:1]
    for applied in tree.find_all(nodes.Filter):
        if applied.name in _SEARCHES:
            places += applied.args[:1]
    constants = nodes.Tuple(places, "load").find_all(nodes.Const)
    return frozenset(c.value for c in constants if isinstance(c.value, str) and c.value)


def turn_frames(template: str, variables: Mapping[str, Any]) -> str:
    """What a template writes around the turns of a conversation's history."""
    texts = []
    for roles in ("system user assistant user", "user assistant user", "user"):
        messages = [{"role": role, "content": "words"} for role in roles.split()]
        with suppress(ChatTemplateError):  # not every template takes every role
            settings = {"messages": messages, "add_generation_prompt": False}
            texts.append(render(template, **{**variables, **settings}))
    return "\n".join(texts)


def end_of_turn(
    template: str, special_tokens: Mapping[str, str], added: Mapping[str, int]
) -> list[int]:
    """The added token with which a template closes a reply, if it has one."""
    reply = "A reply"
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
    try:
        text = render(template, messages=messages, add_generation_prompt=False, **special_tokens)
    except ChatTemplateError:
        return []
    closing = text.partition(reply)[2].lstrip()
    names = [name for name in added if name and closing.startswith(name)]
    return [added[max(names, key=len)]] if names else []
