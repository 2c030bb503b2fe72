"""OpenAI's routes."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from msgspec import Meta

from ..generate.runner import Runner
from ..text.conversation import ToolCall
from .api import Api, Translation
from .chat_parameters import ChatParameters
from .exchange import add_generating
from .models import Models, Offer
from .parameters import Likeliest, Limit, Parameters
from .reply import Choice, Reply, timings
from .request import Request
from .wire import Json, Refusal, json_response, server_sent


class _Completion(Parameters, kw_only=True):
    unsupported: ClassVar = {"n_probs": [0], "top_logprobs": [0]}

    prompt: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    max_tokens: Limit = 16
    echo: bool = False
    logprobs: Likeliest | None = None

    def request(self, runner: Runner) -> Request:
        scored = self.echo and self.logprobs is not None
        job = self._job(runner, logprobs=self.logprobs, score_prompt=scored)
        kinds = set(map(type, self.prompt)) if isinstance(self.prompt, list) else {int}
        if int in kinds and len(kinds) > 1:
            raise Refusal("A prompt is text or tokens, not both. Send one.", param="prompt")
        if scored and runner.has_encoder:
            message = "This model gives its input no probabilities. Leave out echo or logprobs."
            raise Refusal(message, param="echo")
        prompts: Any = [self.prompt] if int in kinds else self.prompt
        return self._request(prompts, job, self.echo)


def _whole_text(reply: Reply) -> Json:
    choices = [_text(reply, choice) for choice in reply.choices]
    return _head(reply, "cmpl", "text_completion") | _whole(reply, choices)


async def _streamed_text(reply: Reply, pieces: AsyncIterator[Choice]) -> AsyncIterator[bytes]:
    head = _head(reply, "cmpl", "text_completion")
    async for piece in pieces:
        if piece.text or piece.scored or piece.done:
            yield server_sent(head | {"choices": [_text(reply, piece)]} | _extras(piece))
    yield _closing(reply, head)


def _text(reply: Reply, choice: Choice) -> Json:
    scored = choice.scored and choice.tokens
    scores = reply.logprobs.as_lists(choice.tokens, choice.echo, choice.start) if scored else None
    return _choice(choice, scores, text=choice.text)


def _whole_chat(reply: Reply) -> Json:
    choices = []
    for choice in reply.choices:
        message = {"role": "assistant", "content": None if choice.calls else "", "refusal": None}
        message |= _said(choice)
        choices.append(_choice(choice, _scores(reply, choice), message=message))
    return _head(reply, "chatcmpl", "chat.completion") | _whole(reply, choices)


async def _streamed_chat(reply: Reply, pieces: AsyncIterator[Choice]) -> AsyncIterator[bytes]:
    head, begun = _head(reply, "chatcmpl", "chat.completion.chunk"), set[int]()
    async for piece in pieces:
        if piece.index not in begun:
            begun.add(piece.index)
            opening = _choice(piece, None, delta={"role": "assistant", "content": ""})
            yield server_sent(head | {"choices": [opening | {"finish_reason": None}]})
        said, extras = _said(piece, numbered=True), _extras(piece)
        if piece.done and said:  # some clients read nothing from the chunk that ends a choice
            choice = _choice(piece, None, delta=said) | {"finish_reason": None}
            yield server_sent(head | {"choices": [choice]})
        if extras or said or piece.scored:
            scores = None if piece.done else _scores(reply, piece)
            choice = _choice(piece, scores, delta={} if piece.done else said or {"content": ""})
            yield server_sent(head | {"choices": [choice]} | extras)
    yield _closing(reply, head)


def _said(choice: Choice, numbered: bool = False) -> Json:
    """The fields of a message, or of a piece of one, that are not empty."""
    calls = [
        ({"index": index} if numbered else {}) | _call(call)
        for index, call in enumerate(choice.calls, choice.calls_before)
    ]
    fields = {"reasoning_content": choice.reasoning, "content": choice.text, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function}


def _scores(reply: Reply, choice: Choice) -> Json | None:
    if not choice.scored:
        return None
    ends = {*reply.logprobs.end_tokens, *choice.job.end_tokens}
    content = [reply.logprobs.as_object(token) for token in choice.tokens if token.id not in ends]
    return {"content": content, "refusal": None}


def _head(reply: Reply, prefix: str, kind: str) -> Json:
    name, dropped = f"{prefix}-{secrets.token_hex(12)}", reply.dropped_messages
    head: Json = {"id": name, "object": kind, "created": reply.created, "model": reply.model}
    head |= {"usage": None} if reply.stream_usage else {}
    return head if dropped is None else head | {"dropped_messages": dropped}


def _choice(choice: Choice, scores: Json | None, **content: Any) -> Json:
    return {"index": choice.index, **content, "logprobs": scores, "finish_reason": choice.finish}


def _extras(piece: Choice) -> Json:
    if piece.done:
        return {"timings": timings(piece.done)}
    return {"activity": layers} if (layers := piece.tokens[-1].layers) else {}


def _whole(reply: Reply, choices: list[Json]) -> Json:
    return {"choices": choices, "usage": _usage(reply)} | _extras(reply.choices[0])


def _closing(reply: Reply, head: Json) -> bytes:
    usage = head | {"choices": [], "usage": _usage(reply)}
    return (server_sent(usage) if reply.stream_usage else b"") + b"data: [DONE]\n\n"


def _usage(reply: Reply) -> Json:
    each = [choice.done for choice in reply.choices if choice.done]
    firsts = each[:: reply.n]  # a prompt counts once, however many choices it has
    prompt = sum(done.prompt_tokens for done in firsts)
    generated = sum(len(done.token_ids) for done in each)
    reasoned = sum(choice.reasoning_tokens for choice in reply.choices)
    details = {"completion_tokens_details": {"reasoning_tokens": reasoned}} if reasoned else {}
    return details | {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
    }


class _TextTranslation(Translation):
    parse = staticmethod(_Completion.parse)
    whole = staticmethod(_whole_text)
    streamed = staticmethod(_streamed_text)


class _ChatTranslation(Translation):
    parse = staticmethod(ChatParameters.parse)
    whole = staticmethod(_whole_chat)
    streamed = staticmethod(_streamed_chat)


def _routes(models: Models) -> APIRouter:
    router, started = APIRouter(), int(time.time())

    def card(offer: Offer) -> Json:
        spec = offer.manifest.spec
        return {"id": offer.name, "object": "model", "created": started} | {
            "owned_by": "hotcold",
            "max_model_len": offer.context,
            "meta": {"n_vocab": spec.vocabulary, "n_ctx_train": spec.max_context},
        }

    @router.get("/v1/models")
    @router.get("/models")
    async def every_model() -> Response:
        return json_response({"object": "list", "data": list(map(card, models.offers()))})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        offer = models.offer(name)
        if offer.name.lower() not in (name.lower(), name.lower().removesuffix(":latest")):
            message = f"The model here is named {offer.name}. Ask for that."
            raise Refusal(message, 404, "model", "model_not_found")
        return json_response(card(offer))

    add_generating(router, "/v1/completions", models, _TextTranslation)
    for path in ("/v1/chat/completions", "/chat/completions"):
        add_generating(router, path, models, _ChatTranslation)
    return router


API = Api(_routes)
