"""JSON as it is read from a body and written to a response, and errors."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from fastapi import Response
from starlette.types import Scope

from ..system.errors import BundleChanged, HotcoldError, first_line
from ..text.prompts import PromptTooLong

T = TypeVar("T")
Json = dict[str, Any]
ErrorShape = Callable[["Refusal"], Json]

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    431: {"Connection": "close"},
    503: {"Retry-After": "1"},
}


class Refusal(HotcoldError):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @staticmethod
    def of(error: Exception) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if isinstance(error, PromptTooLong):
            return Refusal(str(error), code="context_length_exceeded")
        if isinstance(error, BundleChanged):
            return Refusal(str(error), 503)
        if isinstance(error, HotcoldError):
            return Refusal(str(error))
        return Refusal(f"The server failed ({first_line(error)}). See its log.", 500)

    def body(self) -> Json:
        """In OpenAI's shape."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self, scope: Scope) -> Response:
        """In the shape of the API that was called."""
        response = json_response(scope["error_shape"](self), self.status)
        response.headers.update(_HEADERS.get(self.status, {}))
        return response


def shutting_down() -> Refusal:
    return Refusal("The server is shutting down. Try again once it is back.", 503)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def server_sent(content: Any, event: str | None = None) -> bytes:
    named = f"event: {event}\n".encode() if event else b""
    return named + b"data: " + msgspec.json.encode(content) + b"\n\n"


class Envelope(msgspec.Struct):
    """What must be known of a body before there is a model to parse it for."""

    model: Any = None
    stream: Any = None


def envelope_of(body: bytearray) -> Envelope:
    """What is wrong with a field is left for its API to name."""
    given = _decode(body, Envelope)
    stream = None if given.stream is None else given.stream is True
    return Envelope(given.model if isinstance(given.model, str) else None, stream)


def _decode(body: bytearray, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body.decode(json.detect_encoding(body)), type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refusal(f"The body is not a JSON object ({first_line(error)}). Send one.") from None


def fields_of(body: bytearray) -> dict[str, Any]:
    """A null counts as left out."""
    fields = _decode(body, dict[str, Any])
    return {name: value for name, value in fields.items() if value is not None}


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        message = f"{first_line(error).replace('$.', '')}. Correct the request."
        raise Refusal(message, param=named and (named[1] or named[2])) from None
