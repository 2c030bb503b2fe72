"""OpenAI's Responses API: its replies and events. Nothing is stored."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

import msgspec
from fastapi import APIRouter

from ..generate.runner import Runner
from ..text.conversation import ToolCall
from .api import Api, Translation
from .as_chat import add_counting
from .exchange import add_generating
from .models import Models
from .reply import Choice, Reply
from .request import Request
from .responses_body import Target, parse_responses
from .wire import Json, Refusal, fields_of, server_sent

# What a response repeats of its request, and what it says if that was left out.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "reasoning")),
    "metadata": {},
    "text": {"format": {"type": "text"}},
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "truncation": "disabled",
}
_CODES = {400: "invalid_prompt", 404: "invalid_prompt", 429: "rate_limit_exceeded"}


class _Responses(Translation):
    """A whole response is what the stream's last event would hold."""

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._repeated, self._targets = _REPEATED, dict[str, Target]()
        self._output, self._numbers, self._begun = list[Json](), count(), False
        self._part: Json | None = None  # of the last item, while its text is still coming
        self._state: Json = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "store": False,
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def parse(self, body: bytearray, runner: Runner) -> Request:
        fields = fields_of(body)
        request, self._targets = parse_responses(fields, runner)
        self._repeated = {  # as bytes, which are far smaller while the request waits
            name: msgspec.Raw(msgspec.json.encode(fields.get(name, default)))
            for name, default in _REPEATED.items()
        }
        return request

    def whole(self, reply: Reply) -> Json:
        list(self._events(reply.choices[0]))
        return self._state | self._repeated

    async def streamed(self, reply: Reply, pieces: AsyncIterator[Choice]) -> AsyncIterator[bytes]:
        yield self.keep_alive()
        async for piece in pieces:
            yield b"".join(self._events(piece))

    def keep_alive(self) -> bytes:
        """A real event, as Codex does not count comments."""
        opening, self._begun = b"" if self._begun else self._report("created"), True
        return opening + self._report("in_progress")

    def failure(self, refusal: Refusal) -> bytes:
        """The SDK raises on the first event, and Codex reads the second."""
        code = refusal.code or _CODES.get(refusal.status, "server_error")
        error = {"code": code, "message": str(refusal)}
        self._state |= {"status": "failed", "error": error}
        first = self._event("error", **error, param=refusal.param, **refusal.body())
        return first + self._report("failed")

    def _events(self, piece: Choice) -> Iterator[bytes]:
        for kind, text in {"reasoning_text": piece.reasoning, "output_text": piece.text}.items():
            if text:
                yield from self._write(kind, text)
        for call in piece.calls:
            yield from self._end_text("completed")
            yield from self._call(call)
        if piece.done:
            status = "incomplete" if piece.finish == "length" else "completed"
            if not self._output and status == "completed":  # clients expect at least a message
                yield from self._write("output_text", "")
            yield from self._end_text(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._state |= {"status": status, "incomplete_details": details, "usage": _usage(piece)}
            yield self._report(status)

    def _write(self, kind: str, text: str) -> Iterator[bytes]:
        if self._part is None or self._part["type"] != kind:
            yield from self._end_text("completed")
            self._part = {"type": kind, "text": ""}
            if kind == "output_text":
                self._part["annotations"] = []
                yield self._add_item("msg", {"type": "message", "role": "assistant", "content": []})
            else:
                yield self._add_item("rs", {"type": "reasoning", "summary": [], "content": []})
            self._output[-1]["content"].append(self._part)
            yield self._item_event("content_part.added", content_index=0, part=self._part)
        self._part["text"] += text
        yield self._item_event(f"{kind}.delta", content_index=0, delta=text, logprobs=[])

    def _end_text(self, status: str) -> Iterator[bytes]:
        if part := self._part:
            self._part, done = None, f"{part['type']}.done"
            yield self._item_event(done, content_index=0, text=part["text"], logprobs=[])
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._end_item(status)

    def _call(self, call: ToolCall) -> Iterator[bytes]:
        target = self._targets.get(call.name, Target(name=call.name))
        if target.type == "custom":
            prefix, kind, key = "ctc", "custom_tool_call", "input"
            value = str(call.arguments.get("input", ""))
        else:
            prefix, kind, key = "fc", "function_call", "arguments"
            value = msgspec.json.encode(call.arguments).decode()
        item = {"type": kind, "call_id": call.id, "name": target.name, key: ""}
        item |= {"namespace": target.namespace} if target.namespace else {}
        yield self._add_item(prefix, item)
        self._output[-1][key] = value
        yield self._item_event(f"{kind}_{key}.delta", delta=value)
        yield self._item_event(f"{kind}_{key}.done", name=target.name, **{key: value})
        yield self._end_item("completed")

    def _add_item(self, prefix: str, fields: Json) -> bytes:
        self._output.append({"id": _new_id(prefix), **fields, "status": "in_progress"})
        return self._item_event("output_item.added", item=self._output[-1])

    def _end_item(self, status: str) -> bytes:
        self._output[-1]["status"] = status
        return self._item_event("output_item.done", item=self._output[-1])

    def _item_event(self, kind: str, **fields: Any) -> bytes:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(f"response.{kind}", **place, **fields)

    def _report(self, kind: str) -> bytes:
        return self._event(f"response.{kind}", response=self._state | self._repeated)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return server_sent({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _usage(choice: Choice) -> Json:
    done = choice.done
    assert done
    return {
        "input_tokens": done.prompt_tokens,
        "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": len(done.token_ids),
        "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
        "total_tokens": done.prompt_tokens + len(done.token_ids),
    }


def _counted(body: bytearray, runner: Runner) -> Request:
    return parse_responses(fields_of(body), runner)[0]


def _routes(models: Models) -> APIRouter:
    router, counted = APIRouter(), {"object": "response.input_tokens"}
    for path in ("/v1/responses", "/responses"):
        add_generating(router, path, models, _Responses)
        add_counting(router, f"{path}/input_tokens", models, _counted, counted)
    return router


API = Api(_routes)
