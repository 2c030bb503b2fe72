"""Ollama's routes that describe the models. None of them loads one."""

import hashlib
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from pathlib import Path

import msgspec
from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest

from .models import Models, Offer, Resident
from .visits import Visit, Workers
from .wire import Json, Refusal, convert, fields_of, json_response

_FOLLOWED = "0.24.0"  # the Ollama that this was checked against: clients choose features by it
_FOR_EVER = timedelta(days=100 * 365)  # as Ollama has no other way to say so


class _Show(msgspec.Struct):
    model: str | None = None
    name: str | None = None  # its older spelling


def routes(models: Models) -> APIRouter:
    router, showing = APIRouter(), Workers()
    shown = dict[Path, Json]()  # for each bundle, as reading a tokenizer is slow

    @router.api_route("/api/version", methods=["GET", "HEAD"])
    async def versions() -> Response:
        return json_response({"version": _FOLLOWED, "hotcold": version("hotcold")})

    @router.api_route("/api/tags", methods=["GET", "HEAD"])
    async def tags() -> Response:
        return json_response({"models": list(map(_listed, models.offers()))})

    @router.get("/api/ps")
    async def running() -> Response:
        return json_response({"models": list(map(_running, models.residents.values()))})

    @router.post("/api/show")
    async def show(http: HttpRequest) -> Response:
        visit = Visit.of(http)
        asked = await models.reading.run(visit, lambda: convert(fields_of(visit.body), _Show))
        offer = models.offer(asked.model or asked.name)
        if offer.folder not in shown:
            shown[offer.folder] = await showing.run(visit, lambda: _shown(models, offer))
        return json_response(shown[offer.folder])

    @router.post("/api/pull")
    async def pull() -> Response:
        """`ollama run` comes here when it does not find a model."""
        raise Refusal(
            "This server downloads nothing. `hotcold run MODEL` on its machine stores a model, "
            "and `ollama list` shows those that it has.",
            403,
        )

    return router


def _details(offer: Offer) -> Json:
    manifest = offer.manifest
    family, count = (
        str(manifest.source_config.get("model_type", "unknown")),
        manifest.spec.parameters,
    )
    return {
        "parent_model": "",
        "format": "hotcold",
        "family": family,
        "families": [family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": manifest.weights.upper(),
    }


def _listed(offer: Offer) -> Json:
    name, files = offer.name if ":" in offer.name else f"{offer.name}:latest", offer.manifest.files
    return {
        "name": name,
        "model": name,
        "modified_at": offer.modified,
        "size": sum(file.bytes for file in files.values()),
        "digest": hashlib.sha256(msgspec.json.encode(files)).hexdigest(),
        "details": _details(offer),
    }


def _running(resident: Resident) -> Json:
    return _listed(resident.offer) | {
        "size": resident.ram + resident.vram,
        "size_vram": resident.vram,
        "context_length": resident.offer.context,
        "expires_at": datetime.now(UTC) + (timedelta() if resident.released else _FOR_EVER),
    }


def _shown(models: Models, offer: Offer) -> Json:
    chat, details, spec = models.chat_format(offer), _details(offer), offer.manifest.spec
    family, settings = details["family"], {"num_ctx": offer.context} | offer.manifest.sampling
    return {
        "modified_at": offer.modified,
        "template": chat.template,
        "parameters": "\n".join(f"{name} {value}" for name, value in settings.items()),
        "details": details,
        "model_info": {
            "general.architecture": family,
            "general.basename": offer.name,
            "general.parameter_count": spec.parameters,
            # As served, and not as trained: clients fill whatever this says.
            f"{family}.context_length": offer.context,
            f"{family}.embedding_length": spec.hidden,
            f"{family}.block_count": len(spec.decoder),
        },
        "capabilities": ["completion", "tools", *["thinking"] * chat.reasons],
    }
