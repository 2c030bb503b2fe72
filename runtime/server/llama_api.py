"""The routes for clients of llama.cpp and PowerInfer, and for lm-eval's remote tokenizer."""

from collections.abc import AsyncIterator, Callable
from functools import cache, partial
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from msgspec import Meta, Struct

from ..generate.runner import Runner
from ..text.tokenizer import Tokenizer
from .api import Api, Translation
from .exchange import add_generating
from .long_text import encode_in_parts
from .models import Models
from .parameters import Likeliest, Parameters
from .reply import Choice, Reply, timings
from .request import Joined, Request
from .service import Service
from .visits import Visit, Workers
from .wire import Json, Refusal, convert, fields_of, json_response, server_sent

_MOST_TOKENS = 2**18  # for /tokenize to describe, or /detokenize to take


class _Completion(Parameters, kw_only=True):
    """With llama.cpp's defaults."""

    unsupported: ClassVar = {"n": [1], "echo": [False], "logprobs": [False], "top_logprobs": [0]}

    prompt: str | Annotated[list[int | str | list[int | str]], Meta(min_length=1)]
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    n_probs: Likeliest = 0

    def request(self, runner: Runner) -> Request:
        """A list with a token in it is one prompt. In any other, each item is."""
        job = self._job(runner, logprobs=self.n_probs or None)
        kinds = set(map(type, self.prompt)) if isinstance(self.prompt, list) else {int}
        if kinds >= {int, list}:
            message = "A list of prompts has a bare token in it. Put that in a list of its own."
            raise Refusal(message, param="prompt")
        given: Any = [self.prompt] if int in kinds else self.prompt
        prompts = [prompt if isinstance(prompt, str) else Joined(prompt) for prompt in given]
        return self._request(prompts, job)


class _Tokenize(Struct):
    content: str | None = None
    add_special: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None  # these two are vLLM's
    add_special_tokens: bool | None = None


class _Detokenize(Struct):
    tokens: list[int]


def _whole(reply: Reply) -> Json | list[Json]:
    each = [_answer(reply, choice) for choice in reply.choices]
    return each if len(each) > 1 else each[0]


def _streamed(reply: Reply, pieces: AsyncIterator[Choice]) -> AsyncIterator[bytes]:
    return (server_sent(_answer(reply, piece)) async for piece in pieces)


def _answer(reply: Reply, choice: Choice) -> Json:
    tokens, done = choice.tokens, choice.done
    part: Json = {"index": choice.index, "content": choice.text, "tokens": [t.id for t in tokens]}
    if choice.scored:
        part["completion_probabilities"] = [reply.logprobs.as_object(token) for token in tokens]
    if not done:
        return part | {"stop": False}
    why = "word" if done.stop_string else "eos" if done.finish_reason == "stop" else "limit"
    return part | {
        "model": reply.model,
        "stop": True,
        "stop_type": why,
        **{f"stopped_{kind}": why == kind for kind in ("eos", "limit", "word")},
        "stopping_word": done.stop_string or "",
        "truncated": done.finish_reason == "context",
        "tokens_evaluated": done.prompt_tokens,
        "tokens_cached": done.cached_tokens,
        "tokens_predicted": len(done.token_ids),
        "timings": timings(done),
    }


class _Translation(Translation):
    parse = staticmethod(_Completion.parse)
    whole = staticmethod(_whole)
    streamed = staticmethod(_streamed)


def _routes(models: Models) -> APIRouter:
    router = APIRouter()
    texts = Workers()  # a long text then delays only other long texts
    add_generating(router, "/completion", models, _Translation)

    async def with_tokenizer(
        task: Callable[[Tokenizer, Visit], Response], visit: Visit
    ) -> Response:
        async with models.use(await models.asked_for(visit)) as service:
            return await texts.run(visit, partial(task, service.runner.tokenizer, visit))

    @router.post("/tokenize")
    async def tokenize(http: HttpRequest) -> Response:
        return await with_tokenizer(_tokenize, Visit.of(http))

    @router.post("/detokenize")
    async def detokenize(http: HttpRequest) -> Response:
        return await with_tokenizer(_detokenize, Visit.of(http))

    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        async with models.use(model) as service:
            return json_response(_specials(service))

    @router.get("/props")
    async def props(model: str | None = None) -> Response:
        async with models.use(model) as service:
            return json_response(_props(service))

    return router


API = Api(_routes)


def _specials(service: Service) -> Json:
    tokens = service.runner.tokenizer.settings.special_tokens
    return tokens | {"chat_template": service.chat_format.template}


def _props(service: Service) -> Json:
    runner = service.runner
    defaults, sampling = _Completion(prompt=""), runner.bundle.manifest.sampling
    names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
    params = {name: getattr(defaults, name) for name in names} | sampling
    facts = {
        "default_generation_settings": {"n_ctx": runner.context, "params": params},
        "model_sampling": sampling,
        "total_slots": runner.slots,
        "model_alias": service.name,
        "weights": runner.bundle.manifest.weights,
        "layers": len(service.spec.decoder),
        "neurons": max(ffn.neurons for ffn in service.spec.ffns),
        "notices": list(filter(None, [runner.notice, service.chat_format.notice])),
    }
    return _specials(service) | facts


def _tokenize(tokenizer: Tokenizer, visit: Visit) -> Response:
    request = convert(fields_of(visit.body), _Tokenize)
    text = request.prompt if request.content is None else request.content
    if text is None:
        raise Refusal("There is nothing to tokenise. Send content or prompt.", param="content")
    choices = (request.add_special, request.add_special_tokens, request.content is None)
    framed = next(choice for choice in choices if choice is not None)

    def encode(text: str, framed: bool) -> list[int]:
        visit.check()
        if request.parse_special:
            return tokenizer.encode(text, framed)
        return tokenizer.encode_escaped(tokenizer.escape(text), framed)

    @cache
    def described(token: int) -> Json:
        return {"id": token, "piece": _piece(tokenizer.token_bytes(token))}

    count, written = 0, []  # as text, in which a token takes a tenth of the memory
    for tokens in filter(None, encode_in_parts(encode, text, framed)):
        count += len(tokens)
        if request.with_pieces:
            _check_count(count)
        items = list(map(described, tokens)) if request.with_pieces else tokens
        written.append(msgspec.Raw(msgspec.json.encode(items)[1:-1]))
    return json_response({"tokens": written, "count": count})


def _detokenize(tokenizer: Tokenizer, visit: Visit) -> Response:
    tokens = convert(fields_of(visit.body), _Detokenize).tokens
    _check_count(len(tokens))
    tokenizer.check(tokens)
    text = tokenizer.decode(tokens, keep_special=True)
    return json_response({"content": text, "prompt": text})


def _check_count(tokens: int) -> None:
    if tokens > _MOST_TOKENS:
        raise Refusal(f"That is more than {_MOST_TOKENS:,} tokens. Send less at a time.")


def _piece(content: bytes) -> str | list[int]:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return list(content)
