"""JSON replies, and errors in OpenAI's shape."""

from typing import Any

import msgspec
from fastapi import Response

from ..errors import BundleChanged, HotcoldError, first_line
from ..generation import Completion, PromptTooLong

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


def timings(completion: Completion) -> Json:
    """In llama.cpp's terms. The prompt's time includes any wait in the queue."""
    computed, new = completion.prompt_tokens - completion.cached_tokens, len(completion.token_ids)
    seconds, speed = completion.first_token_seconds, completion.tokens_per_second
    return {
        "cache_n": completion.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1000 * seconds,
        "prompt_per_second": computed / seconds if seconds else 0.0,
        "predicted_n": new,
        "predicted_ms": 1000 * new / speed if speed else 0.0,
        "predicted_per_token_ms": 1000 / speed if speed else 0.0,
        "predicted_per_second": speed,
    }
