"""The socket, and the server's life from start to shutdown."""

import asyncio
import socket
import sys
from collections.abc import Callable, Collection
from types import FrameType

import uvicorn

from ..errors import HotcoldError
from .app import make_app
from .guard import is_loopback
from .service import Service

GRACE_SECONDS = 5  # for answers that are under way when the server is told to stop
_SWITCH_SECONDS = 0.0002


def listen(host: str, port: int) -> socket.socket:
    """Done before the model is loaded, so that a port in use is found at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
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
        service: Service,
        listener: socket.socket,
        api_key: str | None = None,
        allowed_hosts: Collection[str] = (),
    ) -> None:
        hosts = {name.lower() for name in allowed_hosts}
        app = make_app(service, api_key, hosts if hosts or is_private(listener) else None)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=GRACE_SECONDS + 2,  # for clients that do not read
        )
        super().__init__(config)
        self._service, self._listener = service, listener
        self._on_ready: Callable[[], object] = lambda: None
        self._hurry = False

    def run_until_stopped(self, on_ready: Callable[[], object]) -> None:
        self._on_ready, usual = on_ready, sys.getswitchinterval()
        # A busy event loop would otherwise hold the model up for 5 ms after every kernel.
        sys.setswitchinterval(_SWITCH_SECONDS)
        try:
            self.run([self._listener])
        finally:
            sys.setswitchinterval(usual)
            self._service.close()
            self._service.join()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again: a clean stop has status 0."""
        self._hurry, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        closing = asyncio.create_task(self._close_after_grace())
        await super().shutdown(sockets)
        closing.cancel()

    async def _close_after_grace(self) -> None:
        for _ in range(10 * GRACE_SECONDS):
            if not self._hurry:
                await asyncio.sleep(0.1)
        self._service.close()
