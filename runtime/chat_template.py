"""Renders a model's chat template as transformers does. Templates are untrusted code."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .errors import HotcoldError, first_line


class _Generation(Extension):
    """`{% generation %}` only marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)


class ChatTemplateError(HotcoldError):
    pass


def render(template: str, **variables: Any) -> str:
    try:
        return _compile(template).render(tools=None, **variables)
    except Exception as error:  # a template can raise anything
        raise ChatTemplateError(
            f"The model's chat template refused this conversation ({first_line(error)}). "
            "Check the roles and their order."
        ) from None
