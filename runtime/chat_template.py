"""Renders a model's chat template as transformers does. Templates are untrusted code."""

import json
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from .errors import HotcoldError, first_line


class _Generation(Extension):
    """`{% generation %}` only marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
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


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals["namespace"] = _Namespace
    environment.globals["dict"] = lambda *arguments, **named: dict(*arguments, **named)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(template)


class ChatTemplateError(HotcoldError):
    pass


def render(template: str, /, **variables: Any) -> str:
    try:
        return _compile(template).render({"tools": None} | variables)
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
