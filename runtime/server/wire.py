"""JSON as it is read from a body and written to a response, and errors in OpenAI's shape."""

import json
import re
from typing import Any, TypeVar

import msgspec
from fastapi import Response

from ..system.errors import BundleChanged, HotcoldError, first_line
from ..text.prompts import PromptTooLong

T = TypeVar("T")
Json = dict[str, Any]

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
        kind = _TYPES.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        response = json_response(self.body(), self.status)
        response.headers.update(_HEADERS.get(self.status, {}))
        return response


def shutting_down() -> Refusal:
    return Refusal("The server is shutting down. Try again once it is back.", 503)


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def server_sent(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def fields_of(body: bytearray) -> dict[str, Any]:
    """A null counts as left out."""
    try:
        fields = msgspec.json.decode(body.decode(json.detect_encoding(body)), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise Refusal(f"The body is not a JSON object ({first_line(error)}). Send one.") from None
    return {name: value for name, value in fields.items() if value is not None}


def convert(fields: dict[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        message = f"{first_line(error).replace('$.', '')}. Correct the request."
        raise Refusal(message, param=named and (named[1] or named[2])) from None
