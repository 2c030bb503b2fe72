"""The way from a request that generates to its model, and back.

The model's thread needs the GIL again after every kernel, so the event loop does little for each
token, and is not woken at all for a reply that is not streamed.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from ..generate.generation import Completion, Event, Token
from ..system.errors import BundleChanged, HotcoldError
from ..text.grammar.constraint import GrammarError
from .api import Translation
from .metrics import Metrics
from .models import Models
from .reply import Arrivals, Reply
from .service import Service, log
from .visits import Visit
from .wire import Refusal, json_response

SILENT_SECONDS = 10.0  # after which a stream says that it is still there


def add_generating(
    router: APIRouter, path: str, models: Models, translation: Callable[[str], Translation]
) -> None:
    @router.post(path)
    async def generate(http: HttpRequest) -> Response:
        return Answer(models, Visit.of(http), translation)


class Answer(Response):
    def __init__(
        self,
        models: Models,
        visit: Visit,
        translation: Callable[[str], Translation],
        release: bool = False,
    ) -> None:
        """With `release`, the model is unloaded once it is idle again."""
        super().__init__()
        self._models, self._visit, self._translation = models, visit, translation
        self._release = release

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        models, visit = self._models, self._visit
        asked = await models.reading.run(visit, visit.envelope)
        name = models.offer(asked.model).name
        translation = self._translation(name)
        visit.last_words = translation.failure
        stream = _Stream(send, translation)
        streams = translation.streams_by_default if asked.stream is None else asked.stream
        async with stream.kept_alive(streams), models.use(name) as service:
            if self._release:
                models.release(name)
            reply = await service.prepare(visit, translation.parse)
            async with Exchange(service, visit, reply, models.metrics).running() as arrivals:
                if reply.stream:
                    await stream.write(b"")
                    async for body in translation.streamed(reply, reply.pieces(arrivals)):
                        await stream.write(body)
                    return
                async for index, event in arrivals:
                    reply.choices[index].add(event)
                response = await service.replies.run(
                    visit,
                    lambda: json_response(translation.whole(reply)),
                    large=_scores(reply) > 10_000,
                )
                await response(scope, receive, send)


class _Stream:
    """It begins as late as it can, since until then a refusal can still have its own status."""

    def __init__(self, send: Send, translation: Translation) -> None:
        self._send, self._translation = send, translation
        self._begun, self._spoke = False, time.monotonic()

    async def write(self, body: bytes) -> None:
        if not self._begun:
            self._begun = True
            headers = [
                (b"content-type", self._translation.media_type.encode()),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        if body:
            self._spoke = time.monotonic()
            await self._send({"type": "http.response.body", "body": body, "more_body": True})

    @asynccontextmanager
    async def kept_alive(self, wanted: bool) -> AsyncIterator[None]:
        ticking, last = asyncio.create_task(self._tick()) if wanted else None, b""
        try:
            yield
        except Exception as error:
            if not self._begun:
                raise
            if not isinstance(error, HotcoldError):
                log.exception("A stream failed.")
            last = self._translation.failure(Refusal.of(error))
        finally:
            if ticking:
                ticking.cancel()
        if self._begun:
            await self._send({"type": "http.response.body", "body": last})

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._spoke + SILENT_SECONDS - time.monotonic())
            if time.monotonic() >= self._spoke + SILENT_SECONDS:
                self._spoke = time.monotonic()
                await self.write(self._translation.keep_alive())


class Exchange:
    """Runs one request's jobs for as long as its client is there."""

    def __init__(self, service: Service, visit: Visit, reply: Reply, metrics: Metrics) -> None:
        self._service, self.visit, self._reply, self._metrics = service, visit, reply, metrics
        self._loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
        self._events = deque[tuple[int, Event]]()

    @property
    def scores(self) -> int:
        """How many log-probabilities it holds."""
        return _scores(self._reply, len(self._events))

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Arrivals]:
        service, choices = self._service, self._reply.choices
        generations = [service.submit(c.job, partial(self._listen, c.index)) for c in choices]
        service.exchanges.add(self)
        try:
            yield self._arrivals()
        finally:
            service.exchanges.discard(self)
            for generation in generations:
                generation.cancel()

    def _listen(self, index: int, event: Event) -> None:
        """On the model's thread."""
        if isinstance(event, BundleChanged):
            self._service.failure = event
        self._events.append((index, event))
        if (self._reply.stream or not isinstance(event, Token)) and not self._loop.is_closed():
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
                self._metrics.observe(event)
            yield index, event


def _scores(reply: Reply, unread: int = 0) -> int:
    if not reply.choices or (likeliest := reply.choices[0].job.logprobs) is None:
        return 0
    held = 0 if reply.stream else sum(len(choice.tokens) for choice in reply.choices)
    return (unread + held) * (1 + likeliest)


def _blame(error: Exception) -> Refusal:
    """Once a request has been accepted, only its grammar can be the client's fault."""
    if isinstance(error, GrammarError | BundleChanged):
        return Refusal.of(error)
    if isinstance(error, HotcoldError):
        log.error("%s", error)
        return Refusal(str(error), 500)
    log.error("Generation failed.", exc_info=error)
    return Refusal.of(error)
