"""Ollama's routes that generate, put into the words of a chat completion."""

import re
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from msgspec import Struct

from ..generate.generation import Job
from ..generate.runner import Runner
from . import ollama_models
from .api import Api, Translation
from .chat_parameters import ChatParameters
from .exchange import Answer
from .models import Models
from .parameters import Likeliest, Parameters
from .reply import Choice, Reply, timings
from .request import Request
from .visits import Visit
from .wire import Json, Refusal, convert, fields_of, json_response

_USUAL_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
# Options with the same name in a chat completion, which refuses the last three unless they are
# neutral. Those such as num_ctx and num_gpu are settled when the server starts.
_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop", "repeat_penalty", "repeat_last_n"),
    *("presence_penalty", "frequency_penalty", "typical_p", "tfs_z", "mirostat"),
)
_NO_TIME = re.compile(r"0+(\.0*)?(ns|us|ms|s|m|h)?")


class _Body(Struct, kw_only=True):
    stream: bool = True
    options: dict[str, Any] = {}
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: Likeliest = 0

    def request(self, runner: Runner) -> Request | None:
        """None if it only asks for the model to be loaded."""
        raise NotImplementedError

    def _fields(self, runner: Runner) -> Json:
        given = {name: _whole(value) for name, value in self.options.items() if value is not None}
        options = {name: given[name] for name in _OPTIONS if name in given}
        effort = self.think if isinstance(self.think, str) else None
        return {
            **_USUAL_SAMPLING | runner.bundle.manifest.sampling | options,
            "max_tokens": given.get("num_predict") or None,
            "stream": self.stream,
            "json_schema": {"type": "object"} if self.format == "json" else self.format or None,
            "reasoning": None if self.think is None else {"enabled": bool(self.think)},
            "reasoning_effort": "high" if effort == "max" else effort,
            "truncation": "auto" if self.truncate else "disabled",
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
        }


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[Any] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def as_fields(self) -> Json:
        _refuse_any(images=self.images)
        return {
            "role": self.role.lower(),
            "content": self.content or "",
            "reasoning_content": self.thinking,
            "tool_calls": self.tool_calls,
            "name": self.tool_name,
            "tool_call_id": self.tool_call_id,
        }


class _ChatBody(_Body, kw_only=True):
    messages: list[_Message] = []
    tools: list[Any] = []

    def request(self, runner: Runner) -> Request | None:
        if not self.messages:
            return None
        asked = {"messages": [one.as_fields() for one in self.messages], "tools": self.tools}
        return ChatParameters.from_fields(self._fields(runner) | asked, runner)


class _RawPrompt(Parameters, kw_only=True):
    prompt: str
    logprobs: bool
    top_logprobs: int

    def request(self, runner: Runner) -> Request:
        likeliest = self.top_logprobs if self.logprobs else None
        return self._request([self.prompt], self._job(runner, logprobs=likeliest))


class _GenerateBody(_Body, kw_only=True):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    suffix: str = ""
    template: str = ""
    context: list[Any] | None = None
    images: list[Any] | None = None

    def request(self, runner: Runner) -> Request | None:
        _refuse_any(suffix=self.suffix, template=self.template, context=self.context)
        _refuse_any(images=self.images)
        if not self.prompt:
            return None
        fields = self._fields(runner)
        if self.raw:
            if self.system:
                raise Refusal("A raw prompt has no system message. Leave one of them out.")
            bare = {"prompt": self.prompt, "reasoning": None, "reasoning_effort": None}
            return _RawPrompt.from_fields(fields | bare, runner)
        turns = {"system": self.system, "user": self.prompt}
        messages = [{"role": role, "content": text} for role, text in turns.items() if text]
        return ChatParameters.from_fields(fields | {"messages": messages}, runner)


def _whole(number: Any) -> Any:
    """Ollama takes 40.0 for 40."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _refuse_any(**fields: Any) -> None:
    for name in filter(fields.get, fields):
        raise Refusal(f"{name} is not supported here, and would change the answer. Leave it out.")


class _Lines(Translation):
    media_type = "application/x-ndjson"
    streams_by_default = True
    body: type[_Body]

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._began, self._loading = time.monotonic_ns(), 0

    def parse(self, body: bytearray, runner: Runner) -> Request:
        self._loading = self._loading or time.monotonic_ns() - self._began
        asked = convert(fields_of(body), self.body)
        return asked.request(runner) or Request(
            [], Job(prompt=[], max_tokens=0), stream=asked.stream
        )

    def whole(self, reply: Reply) -> Json:
        return self._piece(reply, reply.choices[0]) if reply.choices else self.empty("load")

    async def streamed(self, reply: Reply, pieces: AsyncIterator[Choice]) -> AsyncIterator[bytes]:
        if not reply.choices:
            yield _line(self.empty("load"))
        async for piece in pieces:
            if piece.text or piece.reasoning or piece.calls or piece.scored or piece.done:
                yield _line(self._piece(reply, piece))

    def keep_alive(self) -> bytes:
        return _line(self.empty())

    def failure(self, refusal: Refusal) -> bytes:
        return _line(_error(refusal))

    def empty(self, reason: str | None = None) -> Json:
        head = {"model": self.model, "created_at": datetime.now(UTC), **self._said("", {})}
        return head | ({"done": True, "done_reason": reason} if reason else {"done": False})

    def _said(self, text: str, more: Json) -> Json:
        raise NotImplementedError

    def _piece(self, reply: Reply, choice: Choice) -> Json:
        calls = [
            {
                "id": call.id,
                "function": {"index": i, "name": call.name, "arguments": call.arguments},
            }
            for i, call in enumerate(choice.calls, choice.calls_before)
        ]
        more = {"thinking": choice.reasoning, "tool_calls": calls}
        piece = self.empty(choice.finish and ("length" if choice.finish == "length" else "stop"))
        piece |= self._said(choice.text, {name: value for name, value in more.items() if value})
        if choice.scored and choice.tokens:
            piece["logprobs"] = list(map(reply.logprobs.as_object, choice.tokens))
        if not choice.done:
            return piece
        took = timings(choice.done)
        return piece | {
            "total_duration": time.monotonic_ns() - self._began,
            "load_duration": self._loading,
            "prompt_eval_count": choice.done.prompt_tokens,
            "prompt_eval_duration": round(took["prompt_ms"] * 1e6),
            "eval_count": took["predicted_n"],
            "eval_duration": round(took["predicted_ms"] * 1e6),
        }


class _Chat(_Lines):
    body = _ChatBody

    def _said(self, text: str, more: Json) -> Json:
        return {"message": {"role": "assistant", "content": text} | more}


class _Generate(_Lines):
    body = _GenerateBody

    def _said(self, text: str, more: Json) -> Json:
        return {"response": text} | more


def _line(content: Json) -> bytes:
    return msgspec.json.encode(content) + b"\n"


def _error(refusal: Refusal) -> Json:
    return {"error": str(refusal)}


def _unloading(visit: Visit) -> tuple[bool, bool]:
    """Whether the model is to be unloaded, and whether there is anything to answer first."""
    fields = fields_of(visit.body)
    stay = fields.get("keep_alive")
    unload = isinstance(stay, str | int | float) and bool(_NO_TIME.fullmatch(str(stay)))
    return unload, bool(fields.get("prompt") or fields.get("messages"))


def _routes(models: Models) -> APIRouter:
    router = ollama_models.routes(models)

    async def answer(visit: Visit, translation: type[_Lines]) -> Response:
        unload, asks = await models.reading.run(visit, partial(_unloading, visit))
        if asks or not unload:
            return Answer(models, visit, translation, release=unload)
        name = models.offer(await models.asked_for(visit)).name
        models.release(name)
        return json_response(translation(name).empty("unload"))

    @router.post("/api/chat")
    async def chat(http: HttpRequest) -> Response:
        return await answer(Visit.of(http), _Chat)

    @router.post("/api/generate")
    async def generate(http: HttpRequest) -> Response:
        return await answer(Visit.of(http), _Generate)

    return router


API = Api(_routes, "/api", _error, chat="/api/chat")
