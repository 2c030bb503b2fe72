"""Serves the chat page's files."""

import mimetypes
from importlib import resources

from fastapi import APIRouter, Response

_FOLDER = resources.files(__package__) / "page"
_FILES = {"/" + file.name.removesuffix("index.html"): file for file in _FOLDER.iterdir()}
PATHS = set(_FILES)  # they need no key
# Windows lets any program change what the module's own functions answer for `.js`.
_TYPES = mimetypes.MimeTypes()
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> APIRouter:
    router = APIRouter()
    for path, file in _FILES.items():
        _add_file(router, path, file.read_bytes(), _TYPES.guess_type(file.name)[0])
    return router


def _add_file(router: APIRouter, path: str, content: bytes, media_type: str | None) -> None:
    @router.api_route(path, methods=["GET", "HEAD"])
    async def file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)
