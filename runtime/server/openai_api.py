"""OpenAI's routes."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct

from ..generation import Completion, Job, PromptTooLong, Token
from ..runner import Prompt
from .logprobs import Logprobs
from .parameters import Generating, Likeliest, Limit
from .replies import Json, Refusal, json_response, server_sent, timings
from .service import Service
from .visits import Visit


class _CompletionRequest(Generating, kw_only=True):
    unsupported: ClassVar = {"n_probs": [0], "top_logprobs": [0]}

    prompt: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    max_tokens: Limit = 16
    echo: bool = False
    logprobs: Likeliest | None = None

    def prompts(self) -> Sequence[Any]:
        kinds = set(map(type, self.prompt)) if isinstance(self.prompt, list) else {int}
        if int in kinds and len(kinds) > 1:
            raise Refusal("A prompt is text or tokens, not both. Send one.", param="prompt")
        return [self.prompt] if int in kinds else self.prompt


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None
    prefix: bool | None = None

    def as_dict(self) -> dict[str, str]:
        if self.prefix:
            message = "A message cannot be continued. Leave out prefix, or use /v1/completions."
            raise Refusal(message, param="messages")
        if self.tool_calls or self.function_call:
            raise Refusal("Tool calls are not supported. Leave them out.", param="messages")
        if self.content is None and self.role != "assistant":
            raise Refusal(f"A {self.role} message has no content. Give some.", param="messages")
        parts = self.content or ""
        content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class _ChatRequest(Generating, kw_only=True):
    unsupported: ClassVar = {"echo": [False], "n_probs": [0]}

    messages: Annotated[list[_Message], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Likeliest = 0
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    truncation: Literal["auto", "disabled"] = "disabled"
    activity: bool = False

    def prompts(self) -> Sequence[Any]:
        return [self.messages]


class _Writer:
    """What completions and chats have in common."""

    jobs: list[Job]

    def __init__(self, service: Service, request: Generating, prefix: str, kind: str) -> None:
        self._logprobs, self._n = Logprobs(service.runner.tokenizer), request.n
        self._with_usage = request.stream and request.stream_options.include_usage
        self._head: Json = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": service.name,
        } | ({"usage": None} if self._with_usage else {})

    def closing(self, completions: Sequence[Completion]) -> bytes:
        usage = self._head | {"choices": [], "usage": self._usage(completions)}
        return (server_sent(usage) if self._with_usage else b"") + b"data: [DONE]\n\n"

    def _reply(self, choices: list[Json], completions: Sequence[Completion]) -> Json:
        totals = {"usage": self._usage(completions), "timings": timings(completions[0])}
        return self._head | {"choices": choices} | totals

    def _chunk(self, choice: Json, **more: Any) -> bytes:
        return server_sent(self._head | {"choices": [choice]} | more)

    def _usage(self, completions: Sequence[Completion]) -> Json:
        firsts = completions[:: self._n]  # a prompt counts once, however many choices it has
        prompt = sum(completion.prompt_tokens for completion in firsts)
        new = sum(len(completion.token_ids) for completion in completions)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in firsts)},
        }


def _choice(index: int, done: Completion | None, logprobs: Json | None, **content: Any) -> Json:
    reason = done and ("stop" if done.finish_reason == "stop" else "length")
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason}


class _CompletionWriter(_Writer):
    def __init__(
        self, service: Service, request: _CompletionRequest, job: Job, visit: Visit
    ) -> None:
        super().__init__(service, request, "cmpl", "text_completion")
        runner, self._scored = service.runner, request.logprobs is not None
        job = replace(job, logprobs=request.logprobs, score_prompt=request.echo and self._scored)
        if job.score_prompt and runner.has_encoder:
            message = "This model gives its input no probabilities. Leave out echo or logprobs."
            raise Refusal(message, param="echo")

        def echo(prompt: Prompt) -> str:
            return prompt if isinstance(prompt, str) else runner.tokenizer.decode(prompt)

        self.jobs, self._echoes = [], list[str]()
        for prompt in request.prompts():
            visit.check()
            self.jobs += request.choices(replace(job, prompt=runner.tokens(prompt)))
            self._echoes += [echo(prompt) if request.echo else ""] * request.n
        self._held: list[list[Token]] = [[] for _ in self.jobs]  # a stream's scored prompt
        self._written = [0] * len(self.jobs)  # characters

    def whole(self, tokens: Sequence[list[Token]], completions: Sequence[Completion]) -> Json:
        choices = [self._next(index, tokens[index], done) for index, done in enumerate(completions)]
        return self._reply(choices, completions)

    def token(self, index: int, token: Token) -> bytes:
        self._held[index].append(token)
        if token.in_prompt or not (token.text or self._scored):
            return b""
        tokens, self._held[index] = self._held[index], []
        return self._chunk(self._next(index, tokens, None))

    def ending(self, index: int, completion: Completion) -> bytes:
        choice = self._next(index, self._held[index], completion)
        return self._chunk(choice, timings=timings(completion))

    def _next(self, index: int, tokens: list[Token], done: Completion | None) -> Json:
        """A choice with these tokens, behind the echo if that has not gone out yet."""
        echo, self._echoes[index] = self._echoes[index], ""
        new, logprobs = "".join(token.text for token in tokens), None
        if self._scored and tokens:
            find, start = self._logprobs.offsets, self._written[index] + len(echo)
            offsets = find([token.id for token in tokens if token.in_prompt], echo)
            later = find([token.id for token in tokens if not token.in_prompt], new)
            logprobs = self._logprobs.as_lists(tokens, offsets + [start + at for at in later])
        self._written[index] += len(echo + new)
        return _choice(index, done, logprobs, text=echo + new)


class _ChatWriter(_Writer):
    def __init__(self, service: Service, request: _ChatRequest, job: Job, visit: Visit) -> None:
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        super().__init__(service, request, "chatcmpl", kind)
        runner, chat, arguments = service.runner, service.chat_format, request.chat_template_kwargs
        if request.top_logprobs and not request.logprobs:
            raise Refusal("top_logprobs needs logprobs. Set that to true.", param="top_logprobs")
        if len(request.messages) > runner.context:
            raise PromptTooLong(None, runner.context)
        messages = [message.as_dict() for message in request.messages]
        if request.truncation == "auto":
            messages = chat.fit(messages, runner.context, arguments)
            self._head["dropped_messages"] = len(request.messages) - len(messages)
        visit.check()
        job = replace(
            chat.as_reply(job),
            prompt=chat.prompt(messages, runner.context, arguments),
            logprobs=request.top_logprobs if request.logprobs else None,
            watch=request.activity and request.stream,
        )
        self.jobs, self._scored, self._begun = request.choices(job), request.logprobs, set[int]()
        self._ends = {*runner.tokenizer.settings.end_tokens, *job.end_tokens}

    def whole(self, tokens: Sequence[list[Token]], completions: Sequence[Completion]) -> Json:
        choices = []
        for index, done in enumerate(completions):
            message = {"role": "assistant", "content": done.text, "refusal": None}
            choices.append(_choice(index, done, self._scores(tokens[index]), message=message))
        return self._reply(choices, completions)

    def token(self, index: int, token: Token) -> bytes:
        opening = self._opening(index)
        if not (token.text or self._scored or token.layers):
            return opening
        choice = _choice(index, None, self._scores([token]), delta={"content": token.text})
        return opening + self._chunk(choice, **{"activity": token.layers} if token.layers else {})

    def ending(self, index: int, completion: Completion) -> bytes:
        choice = _choice(index, completion, None, delta={})
        return self._opening(index) + self._chunk(choice, timings=timings(completion))

    def _opening(self, index: int) -> bytes:
        if index in self._begun:
            return b""
        self._begun.add(index)
        return self._chunk(_choice(index, None, None, delta={"role": "assistant", "content": ""}))

    def _scores(self, tokens: list[Token]) -> Json | None:
        if not self._scored:
            return None
        content = [self._logprobs.as_object(t) for t in tokens if t.id not in self._ends]
        return {"content": content, "refusal": None}


def routes(service: Service) -> APIRouter:
    router, model = APIRouter(), service.runner.bundle.spec
    card = {"id": service.name, "object": "model", "created": int(time.time())} | {
        "owned_by": "hotcold",
        "max_model_len": service.runner.context,
        "meta": {"n_vocab": model.vocabulary, "n_ctx_train": model.max_context},
    }

    @router.get("/v1/models")
    @router.get("/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @router.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != service.name:
            message = f"The only model here is {service.name}. Ask for that."
            raise Refusal(message, 404, "model", "model_not_found")
        return json_response(card)

    @router.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await service.generate(http, _CompletionRequest, _CompletionWriter)

    @router.post("/v1/chat/completions")
    @router.post("/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await service.generate(http, _ChatRequest, _ChatWriter)

    return router
