"""Who may call the server, and the record of who did."""

import ipaddress
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .app import OPEN_PATHS, api_at, make_app
from .chat_page import MARKDOWN
from .connections import LARGEST_HEAD
from .models import Models
from .origins import open_to
from .service import log
from .visits import Visits
from .wire import Refusal

_MOST_HEADERS = 200


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _name_in(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


@dataclass
class Guard:
    visits: Visits
    api_key: str | None
    hosts: Collection[str] | None  # the names it answers to beside loopback's; None is any
    origins: Collection[str] = ()  # of other pages that may call it
    models: Models | None = None  # once it is ready

    def open(self, models: Models) -> None:
        self._app: ASGIApp = make_app(models)
        self.models = models

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        admitted = Headers(scope=scope).get("origin") in self.origins
        answer = open_to(self.origins, self._answer) if admitted else self._answer
        await answer(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.monotonic(), 500

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        scope["error_shape"] = api_at(scope["path"]).error
        models, refusal = self.models, self._refusal(scope)
        if models is None:
            loading = Refusal("The model is loading. Try again shortly.", 503, code="loading")
            return await (refusal or loading).response(scope)(scope, receive, send)
        if models.failure and not refusal:
            refusal = Refusal.of(models.failure)
        try:
            if refusal:
                await refusal.response(scope)(scope, receive, send_noting_status)
            else:
                await self.visits.serve(self._app, scope, receive, send_noting_status)
        finally:
            route = scope["route"].path if "route" in scope else "other"
            models.metrics.requests.labels(route, status).inc()
            if (scope["method"] == "POST" and route != MARKDOWN) or status >= 400:
                path, seconds = quote(scope["path"][:80]), time.monotonic() - start
                log.info("%s %s %d %.2f s", scope["method"], path, status, seconds)

    def _refusal(self, scope: Scope) -> Refusal | None:
        path, headers = scope["path"], Headers(scope=scope)
        size = len(path) + sum(len(name) + len(value) for name, value in headers.raw)
        if size > LARGEST_HEAD or len(headers) > _MOST_HEADERS:
            limit = f"{_MOST_HEADERS} lines or {LARGEST_HEAD // 2**10} KiB"
            return Refusal(f"The headers are more than {limit}. Send fewer.", 431)
        # A web page can point a name of its own at 127.0.0.1, and then counts as the same origin.
        host = headers.get("host", "").lower()
        name = _name_in(host)
        if self.hosts is not None and not is_loopback(name) and name not in self.hosts:
            return Refusal("The Host is not this server's. Use localhost, or --allow-host.", 403)
        # Browsers send some requests to another origin without asking it first.
        if (origin := headers.get("origin")) is not None:
            foreign = origin not in self.origins and origin.lower().partition("://")[2] != host
        else:  # an image's address comes with no origin, and could name a model to load
            cross_site = headers.get("sec-fetch-site") == "cross-site"
            foreign = cross_site and scope["query_string"] and path not in OPEN_PATHS
        if foreign:
            message = "Pages of another origin may not call this server. See --allow-origin."
            return Refusal(message, 403)
        if self.api_key is None or path in OPEN_PATHS:
            return None
        # Anthropic's clients may send both, one of them meant for another server.
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if any(
            secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in given
        ):
            return None
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return Refusal(message, 401, code="invalid_api_key")
