"""A request from its first byte to its last. Its work stops wherever it is when it is ended."""

import asyncio
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .connections import Connections
from .wire import Envelope, Refusal, envelope_of

LARGEST_BODY = 4 * 2**20
BODY_SECONDS = 30
MOST_HELD = 64 * 2**20  # bytes, of all the bodies that are arriving or waiting to be read
GONE = 499  # nginx's status for a client that left
_SILENT_SECONDS = 1
_SMALL_BODY = 2**16

T = TypeVar("T")


class Visit:
    def __init__(self, timeout: asyncio.Timeout) -> None:
        self.body, self.arriving = bytearray(), False
        self.began = self.heard = time.monotonic()
        self.over = threading.Event()  # for work on other threads to look at
        self.refusal: Refusal | None = None
        self.last_words: Callable[[Refusal], bytes] = lambda _: b""  # if its stream is cut short
        self._timeout = timeout

    @staticmethod
    def of(request: Request) -> "Visit":
        return request.scope["visit"]

    @property
    def is_large(self) -> bool:
        return len(self.body) > _SMALL_BODY

    def envelope(self) -> Envelope:
        return envelope_of(self.body)

    def forget_body(self) -> None:
        self.body = bytearray()

    def end(self, refusal: Refusal) -> None:
        """Interrupts whatever it is waiting for, and answers with this."""
        if not self.over.is_set():
            self.refusal = refusal
            self.over.set()
            self.forget_body()
            self._timeout.reschedule(0)

    def check(self) -> None:
        """Between the parts of a long task."""
        if self.over.is_set():
            raise Refusal("The request has ended.", GONE)


class Workers:
    """One thread for each size of task bounds their memory, and the small pass the large."""

    def __init__(self) -> None:
        self._threads = {large: ThreadPoolExecutor(1) for large in (False, True)}

    async def run(self, visit: Visit, task: Callable[[], T], large: bool | None = None) -> T:
        def run() -> T:
            visit.check()
            try:
                return task()
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # they hold what was parsed
                raise

        thread = self._threads[visit.is_large if large is None else large]
        return await asyncio.wrap_future(thread.submit(run))


class Visits:
    """The requests under way."""

    def __init__(self, connections: Connections) -> None:
        self._connections, self._visits = connections, set[Visit]()

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        begun = streamed = False

        async def send_noting_progress(message: Message) -> None:
            nonlocal begun, streamed
            await send(message)
            if message["type"] == "http.response.start":
                begun, streamed = True, b"content-length" not in dict(message["headers"])
            elif not message.get("more_body"):
                visit.over.set()
                visit.refusal = None

        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            visit.end(_gone())

        watcher = None
        try:
            async with asyncio.timeout(None) as timeout:
                visit = scope["visit"] = Visit(timeout)
                self._visits.add(visit)
                if scope["method"] == "POST":
                    await self._read_body(visit, Headers(scope=scope), receive)
                watcher = asyncio.create_task(watch_client())
                if not visit.refusal:
                    await app(scope, receive, send_noting_progress)
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            visit.over.set()
            visit.forget_body()
            self._visits.discard(visit)
            if watcher:
                watcher.cancel()
        if visit.refusal and streamed:
            await send({"type": "http.response.body", "body": visit.last_words(visit.refusal)})
        elif visit.refusal and not begun:
            await visit.refusal.response(scope)(scope, receive, send)

    def end(self, refusal: Refusal, only_arriving: bool = False) -> None:
        for visit in self._visits:
            if visit.arriving or not only_arriving:
                visit.end(refusal)

    def end_late(self) -> None:
        for visit in self._visits:
            if visit.arriving and time.monotonic() > visit.began + BODY_SECONDS:
                message = f"The body did not come in {BODY_SECONDS} s. Send it again."
                visit.end(Refusal(message, 408))

    async def _read_body(self, visit: Visit, headers: Headers, receive: Receive) -> None:
        if int(headers.get("content-length", 0)) > LARGEST_BODY:
            return visit.end(_too_large())
        visit.arriving = True
        while visit.arriving:
            message = await receive()
            visit.body += message.get("body", b"")
            visit.arriving, visit.heard = message.get("more_body", False), time.monotonic()
            if message["type"] == "http.disconnect":
                visit.end(_gone())
            elif len(visit.body) > LARGEST_BODY:
                visit.end(_too_large())
            while sum(len(one.body) for one in self._visits) > MOST_HELD:
                self._give_up_a_body()
        # These connections cannot be dropped, and some must stay free for /health.
        if sum(not one.arriving for one in self._visits) > 0.75 * self._connections.most:
            visit.end(_busy("requests"))

    def _give_up_a_body(self) -> None:
        """One whose client has fallen silent, or else the largest."""
        lately = time.monotonic() - _SILENT_SECONDS
        visit = max(
            (one for one in self._visits if one.body),
            key=lambda one: (one.arriving and one.heard < lately, len(one.body), one.began),
        )
        visit.end(_busy("large requests"))
        visit.forget_body()  # it may have ended already


def _gone() -> Refusal:
    return Refusal("The client has gone.", GONE)


def _too_large() -> Refusal:
    message = f"The body is larger than {LARGEST_BODY // 2**20} MiB. Send less at a time."
    return Refusal(message, 413)


def _busy(what: str) -> Refusal:
    return Refusal(f"Too many {what} are under way. Try again shortly.", 429, code="server_busy")
