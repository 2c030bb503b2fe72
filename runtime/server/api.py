"""What a module states in order to be one of the server's APIs."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from fastapi import APIRouter

from ..generate.runner import Runner
from .models import Models
from .reply import Choice, Reply
from .request import Request
from .wire import ErrorShape, Json, Refusal, server_sent


@dataclass(frozen=True)
class Api:
    routes: Callable[[Models], APIRouter]
    root: str = ""  # at this path and below it, every error is in its shape
    error: ErrorShape = Refusal.body
    chat: str = "/v1/chat/completions"  # where a lost client is sent


class Translation:
    """One request to a route that generates, and its reply, in an API's own words.

    Each request gets a new one, which may keep what the reply must repeat of the request.
    """

    media_type = "text/event-stream; charset=utf-8"
    streams_by_default = False

    def __init__(self, model: str) -> None:
        self.model = model

    def parse(self, body: bytearray, runner: Runner) -> Request:
        """It is called several times, on other threads."""
        raise NotImplementedError

    def whole(self, reply: Reply) -> Json | list[Json]:
        raise NotImplementedError

    def streamed(self, reply: Reply, pieces: AsyncIterator[Choice]) -> AsyncIterator[bytes]:
        raise NotImplementedError

    def keep_alive(self) -> bytes:
        """For a stream that has been silent. While a model loads, this comes before `parse`."""
        return b":\n\n"

    def failure(self, refusal: Refusal) -> bytes:
        """The end of a stream that has begun, if only with `keep_alive`."""
        return server_sent(refusal.body())
