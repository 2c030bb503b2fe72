"""Letting named web pages call the server from a browser."""

from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..system.errors import HotcoldError

_USUAL_PORTS = {"http": 80, "https": 443}


def as_origin(address: str) -> str:
    """As a browser writes it."""
    with suppress(ValueError):
        parts = urlsplit(address.strip().lower())
        origin = f"{parts.scheme}://{parts.netloc}"
        bare = parts.geturl().removesuffix("/") == origin and not {"*", "@"} & set(origin)
        if bare and parts.scheme and parts.hostname and origin.isascii():
            usual = parts.port is not None and parts.port == _USUAL_PORTS.get(parts.scheme)
            return origin.rpartition(":")[0] if usual else origin
    raise HotcoldError(
        f"{address!r} is not one page's origin. Give a scheme, a host and any port, such as "
        "http://localhost:3000, with no path or wildcard."
    )


def open_to(origins: Collection[str], app: ASGIApp) -> ASGIApp:
    """It answers their preflights, which carry no key, and lets them read every reply."""
    return CORSMiddleware(
        app, origins, ["GET", "HEAD", "POST"], allow_headers=["*"], expose_headers=["Retry-After"]
    )
