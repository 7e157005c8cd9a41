"""Serves the chat page, its files, and the Markdown that it shows."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.responses import FileResponse, PlainTextResponse

from sluice.server.errors import ApiError
from sluice.server.http.bodies import Fields, read_body
from sluice.server.page.renderer import Renderer

MAX_CHARACTERS = 200_000
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE = Path(__file__).with_name("index.html")
_ASSETS = {path.name: path for path in _PAGE.with_name("assets").iterdir() if path.suffix in _MEDIA_TYPES}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types markdown",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cache-control": "no-cache",  # After an upgrade, a browser must not mix old files with new ones.
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
}

router = APIRouter()
_renderer = Renderer()


@router.api_route("/", methods=["GET", "HEAD"])
async def page(request: Request) -> Response:
    """Apps look here for the words that Ollama answers with, and only browsers ask for HTML."""
    is_browser = "text/html" in request.headers.get("accept", "").lower()
    response = _file(_PAGE) if is_browser else PlainTextResponse("Ollama is running")
    response.headers["vary"] = "accept"
    return response


@router.get("/page/assets/{name}")
async def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise ApiError(404, f"the chat page has no file {name!r:.80}; reload the page")
    return _file(_ASSETS[name])


@router.post("/page/markdown")
async def markdown(request: Request) -> Response:
    return Response(await _renderer.render(await read_body(request, _text)), media_type="application/json")


def _file(path: Path) -> Response:
    return FileResponse(path, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


class _MarkdownFields(Fields):
    text: str


def _text(body: dict[str, Any]) -> str:
    if len(text := _MarkdownFields.model_validate(body).text) > MAX_CHARACTERS:
        raise ApiError(413, f"the text is over {MAX_CHARACTERS:,} characters; send less", "request_too_large")
    return text
