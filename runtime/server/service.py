"""The thread that runs the model, and the way from a request to it and back.

That thread needs the GIL again after every kernel, so the event loop does little for each token,
and is not woken at all for a reply that is not streamed.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from ..generate.generation import Completion, Event, Generation, Job, Token
from ..generate.runner import Runner
from ..system.errors import BundleChanged, HotcoldError
from ..text.chat_format import ChatFormat
from ..text.grammar.constraint import GrammarError
from .metrics import Metrics
from .reply import Arrivals, Choice, Reply
from .request import Request
from .visits import Visit, Workers
from .wire import Json, Refusal, json_response, server_sent, shutting_down

if TYPE_CHECKING:
    from ..text.grammar.constraint import Constraint

log = logging.getLogger("hotcold.server")

MOST_SCORES = 2**20  # log-probabilities that wait to be sent, in all replies together
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


@dataclass(frozen=True)
class Translation:
    """All that an API says about a route that generates."""

    parse: Callable[[bytearray, Runner], Request]
    whole: Callable[[Reply], Json | list[Json]]
    streamed: Callable[[Reply, AsyncIterator[Choice]], AsyncIterator[bytes]]


class Service:
    def __init__(
        self, runner: Runner, chat_format: ChatFormat, name: str, max_queue: int, dense: bool
    ) -> None:
        self.runner, self.chat_format, self.name, self.dense = runner, chat_format, name, dense
        self.capacity = runner.slots + max_queue
        self.metrics = Metrics(runner)
        self.exchanges = set[Exchange]()
        self.spec = runner.bundle.spec
        self.failure: BundleChanged | None = None  # after which it can answer nothing
        self._preparing, self._closed = 0, False
        # A slow grammar then delays only other grammars, and so on.
        self._prompts, self._grammars, self.replies = Workers(), Workers(), Workers()
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._run_model, name="hotcold-model", daemon=True)
        self._thread.start()

    def route(self, router: APIRouter, path: str, translation: Translation) -> None:
        @router.post(path)
        async def generate(http: HttpRequest) -> Response:
            return await self._generate(Visit.of(http), translation)

    async def _generate(self, visit: Visit, translation: Translation) -> Response:
        def parse() -> Request:
            """Again for each stage, as a parsed body can be thirty times too large to queue."""
            return translation.parse(visit.body, self.runner)

        def survey() -> tuple[int, bool]:
            request = parse()
            return request.n * len(request.prompts), request.constrained

        def constrain() -> "Constraint | None":
            return parse().constraint(self.runner, self.chat_format, visit.over)

        def prepare() -> Reply:
            request = parse()
            job = replace(request.job, constraint=constraint, dense=self.dense)
            request = replace(request, job=job)
            return request.prepare(self.runner, self.chat_format, self.name, visit)

        constraint = None
        count, constrained = await self._prompts.run(visit, survey)
        self._check_room(count)
        self._preparing += count
        try:
            if constrained:
                constraint = await self._grammars.run(visit, constrain, large=False)
            reply = await self._prompts.run(visit, prepare)
        finally:
            self._preparing -= count
        visit.forget_body()
        self._check_room(0)
        return Exchange(self, visit, reply, translation)

    def submit(self, job: Job, listen: Callable[[Event], None]) -> Generation:
        generation = self.runner.submit(job, listen)
        self._wanted.set()
        return generation

    def check_bundle(self) -> None:
        try:
            self.runner.bundle.check_unchanged()
        except BundleChanged as error:
            self.failure = error

    def limit_scores(self) -> None:
        held = {exchange: exchange.scores for exchange in self.exchanges}
        if sum(held.values()) > MOST_SCORES:
            message = (
                f"More than {MOST_SCORES:,} log-probabilities are waiting to be sent. "
                "Ask for fewer, or stream the reply and read it as it comes."
            )
            max(held, key=held.__getitem__).visit.end(Refusal(message, param="logprobs"))

    def close(self) -> None:
        self._closed = True
        self._wanted.set()

    def join(self) -> None:
        self._thread.join()

    def _check_room(self, count: int) -> None:
        if self._closed:
            raise shutting_down()
        if count > self.capacity:
            raise Refusal(
                f"This asks for {count:,} completions, and the server holds {self.capacity:,}. "
                "Send fewer at a time, or raise --max-queue."
            )
        if count and self.runner.scheduler.wanted + self._preparing + count > self.capacity:
            raise Refusal("The queue is full. Try again shortly.", 429, code="queue_full")

    def _run_model(self) -> None:
        scheduler = self.runner.scheduler
        while not self._closed:
            self._wanted.wait()
            self._wanted.clear()
            while scheduler.load and not self._closed:
                try:
                    scheduler.step()
                except BaseException:  # as a panic in a Rust library is; this thread must go on
                    log.exception("A step failed.")


class Exchange(Response):
    """Runs one request's jobs for as long as its client is there."""

    def __init__(
        self, service: Service, visit: Visit, reply: Reply, translation: Translation
    ) -> None:
        super().__init__()
        self._service, self.visit, self._reply = service, visit, reply
        self._translation, self._stream = translation, reply.stream
        self._loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
        self._events = deque[tuple[int, Event]]()

    @property
    def scores(self) -> int:
        """How many log-probabilities it holds."""
        choices = self._reply.choices
        tokens = len(self._events) + (0 if self._stream else sum(len(c.tokens) for c in choices))
        return 0 if (likeliest := choices[0].job.logprobs) is None else tokens * (1 + likeliest)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, choices = self._service, self._reply.choices
        generations = [service.submit(c.job, partial(self._listen, c.index)) for c in choices]
        service.exchanges.add(self)
        try:
            if self._stream:
                await self._send_stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            service.exchanges.discard(self)
            for generation in generations:
                generation.cancel()

    def _listen(self, index: int, event: Event) -> None:
        """On the model's thread."""
        if isinstance(event, BundleChanged):
            self._service.failure = event
        self._events.append((index, event))
        if (self._stream or not isinstance(event, Token)) and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._arrived.set)

    async def _arrivals(self) -> Arrivals:
        unfinished = len(self._reply.choices)
        while unfinished:
            if not self._events:
                await self._arrived.wait()
                self._arrived.clear()
                continue
            index, event = self._events.popleft()
            if isinstance(event, Exception):
                raise _blame(event)
            if isinstance(event, Completion):
                unfinished -= 1
                self._service.metrics.observe(event)
            yield index, event

    async def _whole(self) -> Response:
        async for index, event in self._arrivals():
            self._reply.choices[index].add(event)

        def write() -> Response:
            return json_response(self._translation.whole(self._reply))

        return await self._service.replies.run(self.visit, write, large=self.scores > 10_000)

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        reply, last = self._reply, b""
        try:
            async for body in self._translation.streamed(reply, reply.pieces(self._arrivals())):
                await send({"type": "http.response.body", "body": body, "more_body": True})
        except Refusal as refusal:
            last = server_sent(refusal.body())
        await send({"type": "http.response.body", "body": last})


def _blame(error: Exception) -> Refusal:
    """Once a request has been accepted, only its grammar can be the client's fault."""
    if isinstance(error, GrammarError | BundleChanged):
        return Refusal.of(error)
    if isinstance(error, HotcoldError):
        log.error("%s", error)
        return Refusal(str(error), 500)
    log.error("Generation failed.", exc_info=error)
    return Refusal.of(error)
