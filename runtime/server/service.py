"""The thread that runs the model, and the way from a request to it and back.

That thread needs the GIL again after every kernel, so the event loop does little for each token,
and is not woken at all for a reply that is not streamed.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Protocol, TypeVar

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from ..chat_format import ChatFormat
from ..errors import BundleChanged, HotcoldError
from ..generation import Completion, Event, Generation, Job, Token
from ..grammar import GrammarError
from ..runner import Runner
from .metrics import Metrics
from .parameters import Generating
from .replies import Json, Refusal, json_response, server_sent, shutting_down
from .visits import Visit, Workers

if TYPE_CHECKING:
    from ..grammar import Constraint

log = logging.getLogger("hotcold.server")

R = TypeVar("R", bound=Generating)

MOST_SCORES = 2**20  # log-probabilities that wait to be sent, in all replies together
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Writer(Protocol):
    """One route's way to write its answers. It is made off the event loop, so it may tokenise."""

    jobs: list[Job]

    def whole(
        self, tokens: Sequence[list[Token]], completions: Sequence[Completion]
    ) -> Json | list[Json]: ...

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
        self.sampling = runner.bundle.manifest.sampling
        self.failure: BundleChanged | None = None  # after which it can answer nothing
        self._preparing, self._closed = 0, False
        # A slow grammar then delays only other grammars, and so on.
        self._prompts, self._grammars, self.replies = Workers(), Workers(), Workers()
        self._wanted = threading.Event()
        self._thread = threading.Thread(target=self._run_model, name="hotcold-model", daemon=True)
        self._thread.start()

    async def generate(
        self,
        http: Request,
        kind: type[R],
        make_writer: Callable[["Service", R, Job, Visit], Writer],
    ) -> Response:
        """`make_writer` is given a job that lacks only its prompt."""
        visit = Visit.of(http)

        def read() -> R:
            """Again for each stage, as a parsed body can be thirty times too large to queue."""
            return kind.read(visit.body, self.sampling)

        def survey() -> tuple[int, Job, bool, bool]:
            request = read()
            job = replace(request.job(self.runner), dense=self.dense)
            constrained = bool(request.grammar) or request.schema() is not None
            return request.n * len(request.prompts()), job, constrained, request.stream

        def constrain() -> "Constraint | None":
            request = read()
            return self.runner.constraint(request.grammar or None, request.schema(), visit.over)

        count, job, constrained, stream = await self._prompts.run(visit, survey)
        self._check_room(count)
        self._preparing += count
        try:
            if constrained:
                constraint = await self._grammars.run(visit, constrain, large=False)
                job = replace(job, constraint=constraint)
            writer = await self._prompts.run(visit, lambda: make_writer(self, read(), job, visit))
        finally:
            self._preparing -= count
        visit.forget_body()
        self._check_room(0)
        return Exchange(self, visit, writer, stream)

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

    def __init__(self, service: Service, visit: Visit, writer: Writer, stream: bool) -> None:
        super().__init__()
        self._service, self._writer, self._jobs, self._stream = service, writer, writer.jobs, stream
        self._loop, self._arrived = asyncio.get_running_loop(), asyncio.Event()
        self._events = deque[tuple[int, Event]]()
        self._completions, self.visit = dict[int, Completion](), visit
        self._tokens: list[list[Token]] = [
            [] for _ in self._jobs
        ]  # of a reply that is not streamed

    @property
    def scores(self) -> int:
        """How many log-probabilities it holds."""
        likeliest, tokens = self._jobs[0].logprobs, len(self._events) + sum(map(len, self._tokens))
        return 0 if likeliest is None else tokens * (1 + likeliest)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, jobs = self._service, enumerate(self._jobs)
        generations = [service.submit(job, partial(self._listen, index)) for index, job in jobs]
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
        async for index, event in self._arrivals():
            if isinstance(event, Token):
                self._tokens[index].append(event)

        def write() -> Response:
            return json_response(self._writer.whole(self._tokens, self._in_order()))

        return await self._service.replies.run(self.visit, write, large=self.scores > 10_000)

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


def _blame(error: Exception) -> Refusal:
    """Once a request has been accepted, only its grammar can be the client's fault."""
    if isinstance(error, GrammarError | BundleChanged):
        return Refusal.of(error)
    if isinstance(error, HotcoldError):
        log.error("%s", error)
        return Refusal(str(error), 500)
    log.error("Generation failed.", exc_info=error)
    return Refusal.of(error)
