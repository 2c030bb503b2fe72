"""The routes for clients of llama.cpp and PowerInfer, and for lm-eval's remote tokenizer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Any, ClassVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from ..generation import Completion, Job, PromptTooLong, Token, check_length
from ..runner import Runner
from ..tokenizer import Tokenizer
from .logprobs import Logprobs
from .long_text import encode_in_parts
from .parameters import Generating, Likeliest, read
from .replies import Json, Refusal, json_response, server_sent, timings
from .service import Service
from .visits import Visit, Workers

_MOST_TOKENS = 2**18  # for /tokenize to describe, or /detokenize to take


class _Request(Generating, kw_only=True):
    """With llama.cpp's defaults."""

    unsupported: ClassVar = {"n": [1], "echo": [False], "logprobs": [False], "top_logprobs": [0]}

    prompt: str | Annotated[list[int | str | list[int | str]], Meta(min_length=1)]
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    n_probs: Likeliest = 0

    def prompts(self) -> Sequence[Any]:
        """A list with a token in it is one prompt. In any other, each item is."""
        kinds = set(map(type, self.prompt)) if isinstance(self.prompt, list) else {int}
        if kinds >= {int, list}:
            message = "A list of prompts has a bare token in it. Put that in a list of its own."
            raise Refusal(message, param="prompt")
        return [self.prompt] if int in kinds else self.prompt


class _Tokenize(Struct):
    content: str | None = None
    add_special: bool | None = None
    parse_special: bool = True
    with_pieces: bool = False
    prompt: str | None = None  # these two are vLLM's
    add_special_tokens: bool | None = None


class _Detokenize(Struct):
    tokens: list[int]


class _Writer:
    def __init__(self, service: Service, request: _Request, job: Job, visit: Visit) -> None:
        runner, self._name, self._scored = service.runner, service.name, request.n_probs > 0
        self._logprobs, self.jobs = Logprobs(runner.tokenizer), list[Job]()
        for prompt in request.prompts():
            tokens = runner.tokens(
                prompt if isinstance(prompt, str) else _join(prompt, runner, visit)
            )
            self.jobs.append(replace(job, prompt=tokens, logprobs=request.n_probs or None))
            visit.check()

    def whole(
        self, tokens: Sequence[list[Token]], completions: Sequence[Completion]
    ) -> Json | list[Json]:
        each = [self._part(i, tokens[i]) | self._summary(c) for i, c in enumerate(completions)]
        return each if len(each) > 1 else each[0]

    def token(self, index: int, token: Token) -> bytes:
        return server_sent(self._part(index, [token]) | {"stop": False})

    def ending(self, index: int, completion: Completion) -> bytes:
        return server_sent(self._part(index, []) | self._summary(completion))

    def closing(self, completions: Sequence[Completion]) -> bytes:
        return b""

    def _part(self, index: int, tokens: list[Token]) -> Json:
        text = "".join(token.text for token in tokens)
        part: Json = {"index": index, "content": text, "tokens": [token.id for token in tokens]}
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

    texts = Workers()  # a long text then delays only other long texts

    @router.post("/completion")
    async def completion(http: Request) -> Response:
        return await service.generate(http, _Request, _Writer)

    @router.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        return await texts.run(Visit.of(http), partial(_tokenize, tokenizer, Visit.of(http)))

    @router.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        return await texts.run(Visit.of(http), partial(_detokenize, tokenizer, Visit.of(http)))

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(specials)

    @router.get("/props")
    async def props() -> Response:
        defaults = _Request(prompt="")
        names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
        params = {name: getattr(defaults, name) for name in names} | service.sampling
        model = runner.bundle.manifest.architecture
        facts = {
            "default_generation_settings": {"n_ctx": runner.context, "params": params},
            "model_sampling": service.sampling,
            "total_slots": runner.slots,
            "model_alias": service.name,
            "weights": runner.bundle.manifest.weights,
            "layers": model.layers,
            "neurons": model.neurons,
            "notices": list(filter(None, [runner.notice, service.chat_format.notice])),
        }
        return json_response(specials | facts)

    return router


def _join(parts: list[int | str], runner: Runner, visit: Visit) -> list[int]:
    tokens = list[int]()
    for part in parts:
        visit.check()
        if isinstance(part, str):
            check_length(part, runner.tokenizer, runner.context)
        tokens += [part] if isinstance(part, int) else runner.tokenizer.encode(part, not tokens)
        if len(tokens) > runner.context:
            raise PromptTooLong(None, runner.context)
    return tokens


def _tokenize(tokenizer: Tokenizer, visit: Visit) -> Response:
    request = read(visit.body, _Tokenize)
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
    tokens = read(visit.body, _Detokenize).tokens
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
