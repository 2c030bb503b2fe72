"""Puts the routes, the page and the errors together."""

from urllib.parse import quote

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ..system.errors import HotcoldError
from . import chat_page, llama_api, messages_api, ollama_api, openai_api, responses_api
from .api import Api
from .models import Models
from .wire import Refusal, json_response

_APIS = (openai_api.API, llama_api.API, responses_api.API, messages_api.API, ollama_api.API)
_HEALTH = ("/health", "/v1/health")
OPEN_PATHS = {*chat_page.PATHS, *_HEALTH}  # they need no key


def api_at(path: str) -> Api:
    """The one with the longest root that the path is under."""
    above = (api for api in _APIS if f"{path}/".startswith(f"{api.root}/") or not api.root)
    return max(above, key=lambda api: len(api.root))


def make_app(models: Models) -> ASGIApp:
    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from elsewhere
    for api in _APIS:
        app.include_router(api.routes(models))
    app.include_router(chat_page.routes())

    async def health() -> Response:
        return json_response({"status": "ok"})

    for path in _HEALTH:
        app.add_api_route(path, health, methods=["GET", "HEAD"])

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(models.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.exception_handler(Exception)
    @app.exception_handler(HotcoldError)
    async def refuse(request: Request, error: Exception) -> Response:
        return Refusal.of(error).response(request.scope)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        path = request.scope["path"]
        asked = f"{request.method} {quote(path[:80])}"
        message = f"There is no {asked} here. A chat is a POST to {api_at(path).chat}."
        response = Refusal(message, error.status_code).response(request.scope)
        response.headers.update(error.headers or {})
        return response

    return app
