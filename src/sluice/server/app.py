"""Builds the FastAPI app from the routers, behind the middleware that every request goes through."""

from collections.abc import Awaitable
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluice.server import embeddings, housekeeping, infill, tokens
from sluice.server.anthropic import routes as anthropic
from sluice.server.errors import ApiError, as_api_error, openai_error
from sluice.server.http.access import Access
from sluice.server.http.wire import json_response
from sluice.server.ollama import routes as ollama
from sluice.server.openai import chat, completions
from sluice.server.page import routes as page
from sluice.server.request_log import ENTRY_KEY, Entry
from sluice.server.responses import routes as responses
from sluice.server.service import Service

ROUTERS = (
    housekeeping.router,
    chat.router,
    completions.router,
    infill.router,
    embeddings.router,
    tokens.router,
    responses.router,
    anthropic.router,
    ollama.router,
    page.router,
)
OPEN_PATHS, OPEN_PREFIX = (housekeeping.HEALTH_PATH, "/"), "/page/assets/"  # These need no API key.

_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "2"},
}


def create_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _no_route})
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router)
    app.add_middleware(Gate, access=access)
    return app


async def _no_route(request: Request, fault: Any) -> Response:
    asked = f"{request.method} {quote(request.scope['path']):.80}"
    remedy = (
        f"use {fault.headers['Allow']}"
        if fault.status_code == 405
        else "see docs/guides/server.md for the routes"
    )
    error = ApiError(fault.status_code, f"there is no route {asked}; {remedy}")
    return _error_response(request, error, fault.headers)


def _error_response(request: HTTPConnection, error: ApiError, headers: dict[str, str] | None) -> Response:
    """Returns the error in the format of the request's protocol."""
    shape = anthropic.anthropic_error if anthropic.is_anthropic(request) else openai_error
    shape = ollama.ollama_error if request.scope["path"].startswith(ollama.PREFIX) else shape
    Entry.of(request).error = error
    response = json_response(shape(error), error.status)
    response.headers.update(headers or {})
    return response


def _route(scope: Scope) -> str:
    return getattr(scope.get("route"), "path", "other")


class Gate:
    """Handles access checks, CORS, metrics, errors and the log for every request.

    This is plain ASGI middleware for speed, since every write of a stream goes through it.
    """

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # Ray Serve sends lifespan events.
            return await self._app(scope, receive, send)
        request, begun = HTTPConnection(scope), False
        entry = scope[ENTRY_KEY] = Entry()

        def marked_send(message: Message) -> Awaitable[None]:
            nonlocal begun
            if not begun:
                begun = True
                message["headers"] = [*message["headers"], *self._cors_headers(request)]
                entry.status = message["status"]
                Service.of(request).metrics.count_response(_route(scope), entry.status)
            return send(message)

        try:
            await self._choose(request)(scope, receive, marked_send)
        except Exception as error:
            if begun:
                raise
            refusal = as_api_error(error)
            response = _error_response(request, refusal, _ERROR_HEADERS.get(refusal.status))
            await response(scope, receive, marked_send)
        finally:
            entry.write(scope["method"], _route(scope))

    def _choose(self, request: HTTPConnection) -> ASGIApp:
        headers = request.headers
        self._access.check_caller(headers)
        if request.scope["method"] == "OPTIONS" and "access-control-request-method" in headers:
            allowed = {
                "access-control-allow-methods": "GET, POST",
                "access-control-allow-headers": headers.get("access-control-request-headers", ""),
                "access-control-allow-private-network": "true",
                "access-control-max-age": "600",
            }
            return Response(status_code=204, headers=allowed)
        if (path := request.scope["path"]) not in OPEN_PATHS and not path.startswith(OPEN_PREFIX):
            self._access.check_key(headers)
        return self._app

    def _cors_headers(self, request: HTTPConnection) -> list[tuple[bytes, bytes]]:
        headers = [(b"vary", b"origin")]
        if (origin := request.headers.get("origin")) is not None and self._access.allows(origin):
            headers.append((b"access-control-allow-origin", origin.encode("latin-1")))
        return headers
