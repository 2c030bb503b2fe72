"""The routes for clients of llama.cpp and PowerInfer, and for lm-eval's remote tokenizer."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from ..generation import Completion, Job, PromptTooLong, Token, check_length
from .logprobs import Logprobs
from .parameters import Generating, Likeliest, read
from .replies import Json, Refusal, json_response, server_sent, timings
from .service import Service

_MOST_TOKENS = 2**18  # for /tokenize to describe, or /detokenize to take


class _Request(Generating, kw_only=True):
    """With llama.cpp's defaults."""

    prompt: str | list[int | str]
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    n_probs: Likeliest = 0


class _Tokenize(Struct):
    content: str | None = None
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None  # these two are vLLM's
    add_special_tokens: bool = True


class _Detokenize(Struct):
    tokens: list[int]


class _Writer:
    def __init__(self, service: Service, request: _Request, job: Job) -> None:
        runner, self._name, self._scored = service.runner, service.name, request.n_probs > 0
        self._logprobs, tokenizer = Logprobs(runner.tokenizer), runner.tokenizer
        prompt: str | list[int] = request.prompt if isinstance(request.prompt, str) else []
        if isinstance(prompt, list):
            for part in request.prompt:
                if isinstance(part, str):
                    check_length(part, tokenizer, runner.context)
                prompt += [part] if isinstance(part, int) else tokenizer.encode(part, not prompt)
                if len(prompt) > runner.context:
                    raise PromptTooLong(None, runner.context)
        self.jobs = [replace(job, prompt=runner.tokens(prompt), logprobs=request.n_probs or None)]

    def whole(self, tokens: Sequence[list[Token]], completions: Sequence[Completion]) -> Json:
        return self._part(tokens[0]) | self._summary(completions[0])

    def token(self, index: int, token: Token) -> bytes:
        return server_sent(self._part([token]) | {"stop": False})

    def ending(self, index: int, completion: Completion) -> bytes:
        return server_sent(self._part([]) | self._summary(completion))

    def closing(self, completions: Sequence[Completion]) -> bytes:
        return b""

    def _part(self, tokens: list[Token]) -> Json:
        part: Json = {"content": "".join(t.text for t in tokens), "tokens": [t.id for t in tokens]}
        if self._scored:
            part["completion_probabilities"] = [self._logprobs.as_object(t) for t in tokens]
        return part

    def _summary(self, done: Completion) -> Json:
        why = "word" if done.stop_string else "eos" if done.finish_reason == "stop" else "limit"
        return {
            "model": self._name,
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


def routes(service: Service) -> APIRouter:
    router, runner, tokenizer = APIRouter(), service.runner, service.runner.tokenizer
    specials = tokenizer.settings.special_tokens | {"chat_template": service.chat_format.template}

    tokenizing = ThreadPoolExecutor(1)  # a long text then delays only other texts

    @router.post("/completion")
    async def completion(http: Request) -> Response:
        request = await read(http, _Request, n=[1], n_cmpl=[1], echo=[False], logprobs=[False])
        return await service.generate(request, 1, partial(_Writer, service, request))

    @router.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        request, loop = await read(http, _Tokenize), asyncio.get_running_loop()
        return json_response(await loop.run_in_executor(tokenizing, tokens_of, request))

    def tokens_of(request: _Tokenize) -> Json:
        text, framed = request.content, request.add_special
        if text is None:
            text, framed = request.prompt, request.add_special_tokens
        if text is None:
            raise Refusal("There is nothing to tokenise. Send content or prompt.", param="content")
        if request.parse_special:
            tokens = tokenizer.encode(text, framed)
        else:
            tokens = tokenizer.encode_escaped(tokenizer.escape(text), framed)
        if not request.with_pieces:
            return {"tokens": tokens, "count": len(tokens)}
        _check_count(tokens)
        pieces = {token: _piece(tokenizer.token_bytes(token)) for token in set(tokens)}
        return {"tokens": [{"id": t, "piece": pieces[t]} for t in tokens], "count": len(tokens)}

    @router.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        tokens = (await read(http, _Detokenize)).tokens
        _check_count(tokens)
        tokenizer.check(tokens)
        text = await asyncio.to_thread(tokenizer.decode, tokens, keep_special=True)
        return json_response({"content": text, "prompt": text})

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(specials)

    @router.get("/props")
    async def props() -> Response:
        defaults = _Request(prompt="")
        names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
        params = {name: getattr(defaults, name) for name in names}
        model = runner.bundle.architecture
        facts = {
            "default_generation_settings": {"n_ctx": runner.context, "params": params},
            "total_slots": runner.slots,
            "model_alias": service.name,
            "weights": runner.bundle.manifest.weights,
            "layers": model.layers,
            "neurons": model.neurons,
            "notices": list(filter(None, [runner.notice, service.chat_format.notice])),
        }
        return json_response(specials | facts)

    return router


def _check_count(tokens: list[int]) -> None:
    if len(tokens) > _MOST_TOKENS:
        raise Refusal(f"That is more than {_MOST_TOKENS:,} tokens. Send less at a time.")


def _piece(content: bytes) -> str | list[int]:
    try:
        return content.decode()
    except UnicodeDecodeError:
        return list(content)
