"""Serves the routes under /api/."""

import asyncio
from functools import partial

from fastapi import APIRouter, Request, Response

from sluice.server.answers import StreamedResponse, WholeResponse
from sluice.server.errors import ApiError
from sluice.server.http.bodies import Fields, read_body
from sluice.server.http.wire import dumps, json_response
from sluice.server.ollama import listings
from sluice.server.ollama.replies import LineWriter, ollama_error, reply, whole_reply
from sluice.server.ollama.request import Asked, Chat, Generate
from sluice.server.request_log import Entry
from sluice.server.service import Service

__all__ = ["PREFIX", "ollama_error", "router"]

PREFIX = "/api/"
VERSION = "0.24.0"  # the release of Ollama that these routes follow, which apps check before using a feature

_BY_CONFIG = "give one a name and options of its own in the file of `sluice serve --config`"
_BY_UPLOAD = "use `hf upload`, or `ollama push` with Ollama's own server"
_REFUSED = {
    "POST pull": "a request cannot download a model; run `sluice pull MODEL` on the server's machine",
    "DELETE delete": "a request cannot delete a model; run `sluice rm MODEL` on the server's machine",
    "POST create": f"a request cannot create a model; {_BY_CONFIG}",
    "POST blobs/{digest}": f"a request cannot upload a model; {_BY_CONFIG}",
    "POST copy": f"a request cannot copy a model; {_BY_CONFIG}",
    "POST push": f"a request cannot publish a model; {_BY_UPLOAD}",
    "POST me": f"Sluice has no accounts; to publish a model, {_BY_UPLOAD}",
}

router = APIRouter()


@router.post("/api/chat")
async def chat(request: Request) -> Response:
    return await _answer(request, Chat)


@router.post("/api/generate")
async def generate(request: Request) -> Response:
    return await _answer(request, Generate)


async def _answer(request: Request, form: type[Asked]) -> Response:
    service, arrived = Service.of(request), Entry.of(request).began
    asked = await read_body(request, form.model_validate)
    served = await service.model_of(request)
    asked.model = asked.model or listings.tagged(served.name)
    job = await asyncio.to_thread(asked.job, partial(listings.longest_context, served))
    if job and asked.stream:
        return StreamedResponse(job, partial(LineWriter, asked, arrived), "application/x-ndjson")
    if job:
        return WholeResponse(job, partial(whole_reply, asked, arrived))
    if asked.keep_alive == 0:
        await service.models.unload(served)
        return _one_line(reply(asked, reason="unload"))
    async with service.models.use(served, asked.keep_alive):
        return _one_line(reply(asked, reason="load"))


def _one_line(body: object) -> Response:
    """A client that expects a stream may drop a last line that has no line break."""
    return Response(dumps(body) + "\n", media_type="application/json")


@router.api_route("/api/tags", methods=["GET", "HEAD"])
async def tags(request: Request) -> Response:
    served = await Service.of(request).models.served()
    return json_response({"models": await asyncio.to_thread(listings.available, served)})


@router.get("/api/ps")
async def ps(request: Request) -> Response:
    residents = Service.of(request).models.residents
    return json_response({"models": await listings.loaded(residents)})


class _Named(Fields):
    model: str = ""
    name: str = ""  # the older spelling


@router.post("/api/show")
async def show(request: Request) -> Response:
    asked = await read_body(request, _Named.model_validate)
    pool = Service.of(request).models
    served = await pool.find(asked.model or asked.name)
    resident = pool.resident(served)
    loaded = (resident.engine.context, resident.engine.sees_images) if resident else (None, None)
    return json_response(await asyncio.to_thread(listings.shown, served, *loaded))


@router.api_route("/api/version", methods=["GET", "HEAD"])
async def version() -> Response:
    return json_response({"version": VERSION})


def _refuse(route: str, message: str) -> None:
    async def refusal() -> Response:
        raise ApiError(400, message, quotes=False)

    method, path = route.split()
    router.add_api_route(PREFIX + path, refusal, methods=[method])


for refused in _REFUSED.items():
    _refuse(*refused)
