"""Reads a request's body within limits, then parses and validates it off the event loop."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from sluice.server.errors import ApiError, Disconnected, missing
from sluice.server.request_log import Entry
from sluice.server.service import Service
from sluice.text.template.messages import well_formed
from sluice.util.json_values import nests_beyond

MAX_BODY_BYTES = 64 << 20
MAX_TEXT_BYTES = 8 << 20  # the limit on the body without its attachments, unless prompts are compressed
MAX_DEPTH = 128
BODY_SECONDS = 60
# This is base64, as a whole string or in a data URL. Some clients escape its "/" or "+", or wrap it in lines.
_ATTACHMENT = re.compile(rb'[",](?!\\u)[A-Za-z0-9+/\\]{1024,}')
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")

Result = TypeVar("Result")
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # Or each of a million bad items is an error.


class Fields(BaseModel):
    """A JSON object in a request. Types are not coerced, unknown fields are ignored, and null is absent."""

    model_config = ConfigDict(strict=True, extra="ignore", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict) and None in given.values():
            return {name: value for name, value in given.items() if value is not None}
        return given


async def read_body(request: Request, translate: Callable[[dict[str, Any]], Result]) -> Result:
    """Runs `translate` on the parsed body in a worker thread. A `ValidationError` becomes a 400."""
    raw, compresses = await _receive(request), Service.of(request).models.models.compresses

    def work() -> Result:
        if len(raw) > MAX_TEXT_BYTES and not compresses:
            attached = sum(found.end() - found.start() for found in _ATTACHMENT.finditer(raw))
            _check_size(len(raw) - attached, MAX_TEXT_BYTES)
        body = _parse(raw)
        Entry.of(request).asked_model = body.get("model")
        try:
            return translate(body)
        except ValidationError as error:
            raise _explain(error, body) from None

    return await asyncio.to_thread(work)


async def _receive(request: Request) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)), MAX_BODY_BYTES)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "the body is compressed; send it without Content-Encoding")
    raw = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                raw += piece
                _check_size(len(raw), MAX_BODY_BYTES)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s; send it again") from None
    except ClientDisconnect:
        raise Disconnected from None
    return raw


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the body is over {limit >> 20} MiB; send less", "request_too_large")


def _parse(raw: bytearray) -> dict[str, Any]:
    """Parses the body. A lone surrogate, which JavaScript leaves when it cuts an emoji, becomes U+FFFD."""
    try:
        body = json.loads(raw.decode("utf-8-sig"), parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON in UTF-8 ({error}); send a JSON object") from None
    if not isinstance(body, dict):
        raise ApiError(400, f"the body is {body!r:.40}; send a JSON object")
    if raw.count(b"[") + raw.count(b"{") > MAX_DEPTH and nests_beyond(body, MAX_DEPTH, dict):
        raise _too_deep()
    return well_formed(body) if _SURROGATE.search(raw) else body


def _too_deep() -> ApiError:
    return ApiError(400, f"the body is nested over {MAX_DEPTH} levels deep; flatten it")


def _finite(number: str) -> float:
    """Refuses NaN and infinities, which Python's parser lets through but later code cannot handle."""
    if not math.isfinite(value := float(number)):
        raise ApiError(400, f"the body holds the number {value}; give finite numbers")
    return value


def _explain(error: ValidationError, body: dict[str, Any]) -> ApiError:
    """Describes one fault in one line. Of a union's alternatives, it reports those that got furthest."""
    faults = [(_path(fault["loc"], body, fault["type"] == "missing"), fault) for fault in error.errors()]
    path, fault = max(faults, key=lambda entry: len(entry[0]))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in path).lstrip(".")
    if fault["type"] == "missing":
        return missing(param)
    reasons = dict.fromkeys(_reason(other) for other_path, other in faults if other_path == path)
    reason = " or ".join(reasons).replace(" or give ", " or ")
    message = f"{param or 'the body'} is {fault['input']!r:.80}; {reason:.300}"
    return ApiError(400, message, "invalid_value", param or None)


def _reason(fault: Mapping[str, Any]) -> str:
    if fault["type"] in ("model_type", "dict_type"):
        return "give an object"
    reason = fault["msg"].removeprefix("Value error, ")
    reason = re.sub(r"^Input should be (?=a |')", "give ", reason).replace("a valid ", "a ")
    return (reason[:1].lower() + reason[1:]).replace("a integer", "an integer")


def _path(location: tuple[int | str, ...], value: Any, absent: bool) -> list[int | str]:
    """Returns the steps of `location` that lead through the body. The others name a union's alternatives."""
    path = []
    for step in location[:-1] if absent else location:
        indexes = isinstance(value, list) and isinstance(step, int) and step < len(value)
        if indexes or (isinstance(value, dict) and step in value):
            path.append(step)
            value = value[step]
    return [*path, location[-1]] if absent else path
