"""A request's body: read within limits, parsed and checked off the event loop."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from sluice.server.errors import ApiError, Disconnected, missing
from sluice.server.service import Service

MAX_BODY_BYTES = 8 << 20
MAX_LONG_BODY_BYTES = 32 << 20  # where prompts are compressed, and so may be many contexts long
MAX_DEPTH = 128
BODY_SECONDS = 60

Result = TypeVar("Result")
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # or a million bad items would make a million errors


class Fields(BaseModel):
    """An object of a request. Types are not coerced, unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(strict=True, extra="ignore", protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given


async def read_body(request: Request, translate: Callable[[dict[str, Any]], Result]) -> Result:
    """What `translate`, on a worker thread, makes of the body's object. A `ValidationError` is a 400."""
    raw = await _receive(request)

    def work() -> Result:
        body = _parse(raw)
        try:
            return translate(body)
        except ValidationError as error:
            raise _explain(error, body) from None

    return await asyncio.to_thread(work)


async def _receive(request: Request) -> bytearray:
    limit = MAX_LONG_BODY_BYTES if Service.of(request).compresses else MAX_BODY_BYTES
    _check_size(int(request.headers.get("content-length", 0)), limit)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "the body is compressed; send it without Content-Encoding")
    raw = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                raw += piece
                _check_size(len(raw), limit)
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} s; send it again") from None
    except ClientDisconnect:
        raise Disconnected from None
    return raw


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the body is over {limit >> 20} MiB; send less", "request_too_large")


def _parse(raw: bytearray) -> dict[str, Any]:
    try:
        body = json.loads(raw.decode("utf-8-sig"))
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise ApiError(400, f"the body is not JSON in UTF-8 ({error}); send a JSON object") from None
    if not isinstance(body, dict):
        raise ApiError(400, f"the body is {body!r:.40}; send a JSON object")
    _check_values(body)
    return body


def _too_deep() -> ApiError:
    return ApiError(400, f"the body is nested over {MAX_DEPTH} levels deep; flatten it")


def _check_values(body: dict[str, Any]) -> None:
    """Refuse what Python's parser lets through but nothing after it can handle."""
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                _check_text(value)
            elif isinstance(value, dict):
                inner += [*value, *value.values()]
            elif isinstance(value, list):
                inner += value
            elif isinstance(value, float) and not math.isfinite(value):
                raise ApiError(400, f"the body holds the number {value}; give finite numbers")
        if not (level := inner):
            return
    raise _too_deep()


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        found = f"U+{ord(text[error.start]):04X}"
        raise ApiError(400, f"the body holds {found}, a lone surrogate; send whole characters") from None


def _explain(error: ValidationError, body: dict[str, Any]) -> ApiError:
    """One line about one fault. Of a union's alternatives, those that got furthest are reported."""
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
    """The steps of `location` that lead through the body. The others name a union's alternatives."""
    path = []
    for step in location[:-1] if absent else location:
        indexes = isinstance(value, list) and isinstance(step, int) and step < len(value)
        if indexes or (isinstance(value, dict) and step in value):
            path.append(step)
            value = value[step]
    return [*path, location[-1]] if absent else path
