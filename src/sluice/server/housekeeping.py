"""The routes that describe the server: its health, its models, what is loaded, and its metrics."""

import asyncio
import math
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from sluice.server.http.wire import json_response
from sluice.server.images import described
from sluice.server.metrics import as_text
from sluice.server.models.adapters import has_adapter
from sluice.server.models.resident import Resident
from sluice.server.models.served import ServedModel
from sluice.server.service import Service

HEALTH_PATH = "/health"
_COUNTS = ("running", "waiting", "prefill_tokens", "decode_tokens", "used_pages", "total_pages")

router = APIRouter()


@router.api_route(HEALTH_PATH, methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    Service.of(request).check_health()
    return json_response({"status": "ok"})


@router.get("/v1/models")
async def models(request: Request) -> Response:
    service = Service.of(request)
    served = await service.models.served()
    entries = await _entries(service, served)
    ids = [entry["id"] for entry in entries] or [None]
    page = {"has_more": False, "first_id": ids[0], "last_id": ids[-1]}
    return json_response({"object": "list", "data": entries, **page})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    service = Service.of(request)
    entries = await _entries(service, [await service.models.find(name)])
    return json_response(entries[0])


@router.get("/status")
async def status(request: Request) -> Response:
    pool = Service.of(request).models
    loading = pool.loading and {"name": pool.loading, "share": pool.loaded_share}
    only = pool.models.only and _identity(pool.models.only)
    return json_response({"models": list(map(_status, pool.residents)), "loading": loading, "only": only})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(as_text(await Service.of(request).figures()), media_type=CONTENT_TYPE_LATEST)


async def _entries(service: Service, served: list[ServedModel]) -> list[dict[str, Any]]:
    """Returns an entry for each name of each model, with its own name first."""
    seeing = [each.engine.sees_images if each else None for each in map(service.models.resident, served)]
    details = await asyncio.to_thread(lambda: list(map(described, served, seeing)))
    return [
        _model(service, each, name) | {"task": own.task, "vision": own.sees_images}
        for each, own in zip(served, details, strict=True)
        for name in each.names
    ]


def _model(service: Service, served: ServedModel, name: str) -> dict[str, Any]:
    """Returns the fields of both OpenAI's and Anthropic's formats. The context is chosen by a load."""
    resident = service.models.resident(served)
    context = resident.engine.context if resident else None
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "sluice",
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started_at, UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_model_len": context,
    }


def _identity(served: ServedModel) -> dict[str, Any]:
    adapters = {"lora": served.settings["lora"]} if has_adapter(served) else {}
    return {"name": served.name, "location": served.location, **adapters}


def _status(resident: Resident) -> dict[str, Any]:
    engine, status, expiry = resident.engine, resident.engine.status(), resident.expires_at
    return {
        **_identity(resident.served),
        "device": engine.device,
        "context": engine.context,
        "vram_bytes": resident.vram_bytes,
        "ram_bytes": resident.ram_bytes,
        "weight_bytes": asdict(engine.tiers().weight_bytes),
        "requests": resident.users,
        **{name: getattr(status, name) for name in _COUNTS},
        "expires_at": None if expiry == math.inf else expiry,
    }
