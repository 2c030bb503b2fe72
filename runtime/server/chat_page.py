"""Serves the chat page's files, and formats replies for it."""

from importlib import resources

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from .markdown import render
from .visits import Visit, Workers
from .wire import convert, fields_of, json_response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_FILES = {
    "/" + file.name.removesuffix("index.html"): (file, media_type)
    for file in (resources.files(__package__) / "page").iterdir()
    if (media_type := _TYPES.get(file.name.partition(".")[2]))
}
PATHS = set(_FILES)  # they need no key
MARKDOWN = "/markdown"  # not logged, since a reply makes several calls a second
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in a reply would tell its host of itself
    "Cache-Control": "no-cache",
}


class _Markdown(Struct):
    text: str


def routes() -> APIRouter:
    router, workers = APIRouter(), Workers()

    @router.post(MARKDOWN)
    async def markdown(request: Request) -> Response:
        def answer() -> Response:
            text = convert(fields_of(visit.body), _Markdown).text
            return json_response({"blocks": render(text)})

        visit = Visit.of(request)
        return await workers.run(visit, answer)

    for path, (file, media_type) in _FILES.items():
        _add_file(router, path, file.read_bytes(), media_type)
    return router


def _add_file(router: APIRouter, path: str, content: bytes, media_type: str) -> None:
    @router.api_route(path, methods=["GET", "HEAD"])
    async def file() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)
