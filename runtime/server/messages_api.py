"""Anthropic's Messages API: its replies, events and errors."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import msgspec
from fastapi import APIRouter

from ..generate.runner import Runner
from ..text.conversation import ToolCall
from .api import Api, Translation
from .as_chat import add_counting
from .exchange import add_generating
from .messages_body import parse_messages
from .models import Models
from .reply import Choice, Reply
from .request import Request
from .wire import Json, Refusal, fields_of, server_sent

_ROOT = "/v1/messages"
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _Messages(Translation):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._stop_sequences: Sequence[str] = ()
        self._index = 0  # of the block that is open, or else of the next
        self._open: str | None = None  # its type

    def parse(self, body: bytearray, runner: Runner) -> Request:
        request = parse_messages(fields_of(body), runner)
        self._stop_sequences = request.job.stop
        return request

    def whole(self, reply: Reply) -> Json:
        (choice,) = reply.choices
        content = [_prose(kind, text) for kind, text in _texts(choice)]
        content += map(_tool_use, choice.calls)
        return _message(reply, content) | self._ending(choice) | {"usage": _usage(choice)}

    async def streamed(self, reply: Reply, pieces: AsyncIterator[Choice]) -> AsyncIterator[bytes]:
        usage = {"input_tokens": len(reply.choices[0].job.prompt), "output_tokens": 0}
        yield _event("message_start", message=_message(reply, []) | {"usage": usage})
        async for piece in pieces:
            yield b"".join(self._events(piece))

    def keep_alive(self) -> bytes:
        return _event("ping")

    def failure(self, refusal: Refusal) -> bytes:
        return server_sent(_error(refusal), "error")

    def _events(self, piece: Choice) -> Iterator[bytes]:
        for kind, text in _texts(piece):
            if self._open != kind:
                yield from self._start_block(_prose(kind, ""))
            yield self._delta({"type": f"{kind}_delta", kind: text})
        for call in piece.calls:
            yield from self._start_block(_tool_use(call) | {"input": {}})
            arguments = msgspec.json.encode(call.arguments).decode()
            yield self._delta({"type": "input_json_delta", "partial_json": arguments})
            yield from self._stop_block()
        if piece.done:
            yield from self._stop_block()
            yield _event("message_delta", delta=self._ending(piece), usage=_usage(piece))
            yield _event("message_stop")

    def _start_block(self, block: Json) -> Iterator[bytes]:
        yield from self._stop_block()
        self._open = block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _stop_block(self) -> Iterator[bytes]:
        if self._open:
            yield _event("content_block_stop", index=self._index)
            self._index, self._open = self._index + 1, None

    def _ending(self, choice: Choice) -> Json:
        assert choice.done
        sequence = None
        if choice.finish == "tool_calls":
            reason = "tool_use"
        elif choice.finish == "length":
            full = choice.done.finish_reason == "context"
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif choice.done.stop_string in self._stop_sequences:  # and not one of the template's
            reason, sequence = "stop_sequence", choice.done.stop_string
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _texts(choice: Choice) -> list[tuple[str, str]]:
    texts = {"thinking": choice.reasoning, "text": choice.text}
    return [(kind, text) for kind, text in texts.items() if text]


def _prose(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _message(reply: Reply, content: list[Json]) -> Json:
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": content,
        "stop_reason": None,
        "stop_sequence": None,
    }


def _usage(choice: Choice) -> Json:
    done = choice.done
    assert done
    return {
        "input_tokens": done.prompt_tokens - done.cached_tokens,
        "cache_read_input_tokens": done.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(done.token_ids),
    }


def _event(kind: str, **fields: Any) -> bytes:
    return server_sent({"type": kind, **fields}, kind)


def _error(refusal: Refusal) -> Json:
    # Clients know an overflow by these words, as this API has no codes.
    overflow = "prompt is too long: " if refusal.code == "context_length_exceeded" else ""
    kind = _ERRORS.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{overflow}{refusal}"}}


def _counted(body: bytearray, runner: Runner) -> Request:
    return parse_messages({"max_tokens": 0} | fields_of(body), runner)


def _routes(models: Models) -> APIRouter:
    router = APIRouter()
    add_generating(router, _ROOT, models, _Messages)
    add_counting(router, f"{_ROOT}/count_tokens", models, _counted, {})
    return router


API = Api(_routes, _ROOT, _error, chat=_ROOT)
