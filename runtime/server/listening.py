"""The socket, and the server's life from start to shutdown."""

import asyncio
import socket
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType

import uvicorn

from ..system.errors import HotcoldError
from .connections import LARGEST_HEAD, Connection, Connections
from .guard import Guard, is_loopback
from .models import Models
from .visits import Visits
from .wire import Refusal, shutting_down

GRACE_SECONDS = 5  # for answers that are under way when the server is told to stop
_SWITCH_SECONDS = 0.0002
_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 8  # each takes a file before an idle one can be dropped for it


def listen(host: str, port: int) -> socket.socket:
    """Done before the model is loaded, so that a port in use is found at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise HotcoldError(
            f"Cannot listen on {host} port {port} ({cause}). Give another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small write
    return listener


def is_private(listener: socket.socket) -> bool:
    return is_loopback(listener.getsockname()[0])


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(
        self,
        models: Models | None,
        listener: socket.socket,
        api_key: str | None = None,
        allowed_hosts: Collection[str] = (),
        origins: Collection[str] = (),
    ) -> None:
        """With no models, all is a 503 until `open` gives it some."""
        hosts = {name.lower() for name in allowed_hosts}
        self._connections = Connections()
        self._visits = Visits(self._connections)
        names = hosts if hosts or is_private(listener) else None
        self._guard = Guard(self._visits, api_key, names, origins)
        config = uvicorn.Config(
            self._guard,
            http=partial(Connection, self._connections),  # type: ignore[arg-type]
            backlog=_ACCEPTED_AT_ONCE,
            h11_max_incomplete_event_size=LARGEST_HEAD,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        super().__init__(config)
        self._listener = listener
        self._on_ready: Callable[[], object] = lambda: None
        self._hurry = False
        if models:
            self.open(models)

    def open(self, models: Models) -> None:
        """From any thread."""
        self._connections.allow_for(models.capacity)
        self._guard.open(models)

    @contextmanager
    def in_background(self) -> Iterator[threading.Thread]:
        """It answers while the caller loads the model, and is stopped when the caller leaves."""
        thread = threading.Thread(target=self.run_until_stopped, daemon=True)
        thread.start()
        try:
            yield thread
        finally:
            self.should_exit = True
            thread.join()

    def run_until_stopped(self, on_ready: Callable[[], object] = lambda: None) -> None:
        self._on_ready, usual = on_ready, sys.getswitchinterval()
        # A busy event loop would otherwise hold the model up for 5 ms after every kernel.
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            # The usual loop on Windows stops listening if a client hangs up while being accepted.
            with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
                runner.run(self.serve([self._listener]))
        finally:
            sys.setswitchinterval(usual)
            if models := self._guard.models:
                models.close()
                models.join()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._listener.listen(_BACKLOG)  # asyncio has one setting for this and the other
        self._on_ready()

    async def on_tick(self, counter: int) -> bool:
        """Ten times a second."""
        self._connections.drop_stalled()
        self._visits.end_late()
        if models := self._guard.models:
            models.tend(check_files=counter % 10 == 0)
            if models.failure:
                self._visits.end(Refusal.of(models.failure))
                self._hurry = self.should_exit = True
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: a clean stop has status 0."""
        self._hurry, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._visits.end(shutting_down(), only_arriving=True)
        closing = asyncio.create_task(self._close_after_grace())
        await super().shutdown(sockets)
        closing.cancel()

    async def _close_after_grace(self) -> None:
        for _ in range(10 * GRACE_SECONDS):
            if not self._hurry:
                await asyncio.sleep(0.1)
        self._visits.end(shutting_down())
        if models := self._guard.models:
            models.close()
        await asyncio.sleep(1)
        self._connections.drop_all()  # of clients that do not read
