"""The thread that runs the model, and the way from a request to it and back.

That thread needs the GIL again after every kernel, so the event loop does little for each token,
and is not woken at all for a reply that is not streamed.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..chat_format import ChatFormat
from ..errors import HotcoldError
from ..generation import Completion, Event, Generation, Job, Token
from ..grammar import GrammarError
from ..runner import Runner
from .metrics import Metrics
from .parameters import Generating
from .replies import Json, Refusal, json_response, server_sent

log = logging.getLogger("hotcold.server")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Writer(Protocol):
    """One route's way to write its answers. It is made off the event loop, so it may tokenise."""

    jobs: list[Job]

    def whole(self, tokens: Sequence[list[Token]], completions: Sequence[Completion]) -> Json: ...

    def token(self, index: int, token: Token) -> bytes: ...

    def ending(self, index: int, completion: Completion) -> bytes: ...

    def closing(self, completions: Sequence[Completion]) -> bytes: ...


class Service:
    def __init__(
        self, runner: Runner, chat_format: ChatFormat, name: str, max_queue: int, dense: bool
    ) -> None:
        self.runner, self.chat_format, self.name, self.dense = runner, chat_format, name, dense
        self.capacity = runner.slots + max_queue
        self.metrics = Metrics(runner)
        self.exchanges = set[Exchange]()
        self._preparing, self._closed = 0, False
        self._compiler = ThreadPoolExecutor(1)  # a slow grammar then delays only other grammars
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._run_model, name="hotcold-model", daemon=True)
        self._thread.start()

    async def generate(
        self, request: Generating, prompts: int, make_writer: Callable[[Job], Writer]
    ) -> Response:
        """`make_writer` is given a job that lacks only its prompt."""
        count = request.n * prompts
        self._check_room(count)
        self._preparing += count
        try:
            job, schema = replace(request.job(self.runner), dense=self.dense), request.schema()
            if request.grammar or schema is not None:
                compile_it = partial(self.runner.constraint, request.grammar or None, schema)
                loop = asyncio.get_running_loop()
                job = replace(
                    job, constraint=await loop.run_in_executor(self._compiler, compile_it)
                )
            writer = await asyncio.to_thread(make_writer, job)
        finally:
            self._preparing -= count
        self._check_room(0)
        return Exchange(self, writer, request.stream)

    def submit(self, job: Job, listen: Callable[[Event], None]) -> Generation:
        generation = self.runner.submit(job, listen)
        self._wanted.set()
        return generation

    def close(self) -> None:
        """Ends every answer that is under way."""
        self._closed = True
        self._wanted.set()
        self._compiler.shutdown(wait=False)
        for exchange in list(self.exchanges):
            exchange.abandon(_shutting_down())

    def join(self) -> None:
        self._thread.join()

    def _check_room(self, count: int) -> None:
        if self._closed:
            raise _shutting_down()
        if count > self.capacity:
            raise Refusal(
                f"This asks for {count:,} completions, and the server holds {self.capacity:,}. "
                "Send fewer at a time, or raise --max-queue."
            )
        if count and self.runner.scheduler.load + self._preparing + count > self.capacity:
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

    def __init__(self, service: Service, writer: Writer, stream: bool) -> None:
        super().__init__()
        self._service, self._writer, self._jobs, self._stream = service, writer, writer.jobs, stream
        self._loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
        self._events = deque[tuple[int, Event]]()
        self._completions = dict[int, Completion]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, jobs = self._service, enumerate(self._jobs)
        generations = [service.submit(job, partial(self._listen, index)) for index, job in jobs]
        watcher = asyncio.create_task(self._watch_client(receive))
        service.exchanges.add(self)
        try:
            if self._stream:
                await self._send_stream(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            service.exchanges.discard(self)
            watcher.cancel()
            for generation in generations:
                generation.cancel()

    def abandon(self, reason: Refusal) -> None:
        self._events.append((0, reason))
        self._arrived.set()

    def _listen(self, index: int, event: Event) -> None:
        """On the model's thread."""
        self._events.append((index, event))
        if (self._stream or not isinstance(event, Token)) and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._arrived.set)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.abandon(Refusal("The client has gone.", 499))

    async def _arrivals(self) -> AsyncIterator[tuple[int, Token | Completion]]:
        while len(self._completions) < len(self._jobs):
            if not self._events:
                await self._arrived.wait()
                self._arrived.clear()
                continue
            index, event = self._events.popleft()
            if isinstance(event, Exception):
                raise _blame(event)
            if isinstance(event, Completion):
                self._completions[index] = event
                self._service.metrics.observe(event)
            yield index, event

    def _in_order(self) -> list[Completion]:
        return [self._completions[index] for index in range(len(self._jobs))]

    async def _whole(self) -> Response:
        tokens: list[list[Token]] = [[] for _ in self._jobs]
        async for index, event in self._arrivals():
            if isinstance(event, Token):
                tokens[index].append(event)
        write = partial(self._writer.whole, tokens, self._in_order())
        return json_response(await asyncio.to_thread(write))  # many logprobs take a while

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for index, event in self._arrivals():
                if isinstance(event, Token):
                    body = self._writer.token(index, event)
                else:
                    body = self._writer.ending(index, event)
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            last = self._writer.closing(self._in_order())
        except Refusal as refusal:
            last = server_sent(refusal.body())
        await send({"type": "http.response.body", "body": last})


def _shutting_down() -> Refusal:
    return Refusal("The server is shutting down. Try again once it is back.", 503)


def _blame(error: Exception) -> Refusal:
    """Once a request has been accepted, only its grammar can be the client's fault."""
    if isinstance(error, Refusal | GrammarError):
        return Refusal.of(error)
    if isinstance(error, HotcoldError):
        log.error("%s", error)
        return Refusal(str(error), 500)
    log.error("Generation failed.", exc_info=error)
    return Refusal.of(error)
