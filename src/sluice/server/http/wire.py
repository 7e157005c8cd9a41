"""Serializes JSON and server-sent events."""

import json
from collections.abc import Iterator

from starlette.responses import Response, StreamingResponse

# The output is ASCII, because some clients would take U+2028 or U+0085 for the end of an event's line.
dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

WRITE_CHARACTERS = 1 << 16
LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def json_response(body: object, status: int = 200) -> Response:
    return Response(dumps(body), status, media_type="application/json")


def long_json_response(body: object) -> Response:
    """Sends a body while a worker thread serializes it. Its long arrays should be iterators."""

    def writes() -> Iterator[str]:
        text = ""
        for piece in json_pieces(body):
            text += piece
            if len(text) >= WRITE_CHARACTERS:
                yield text
                text = ""
        yield text

    return StreamingResponse(writes(), media_type="application/json")


def json_pieces(value: object) -> Iterator[str]:
    """Yields JSON in pieces. An iterator becomes an array, whose items are made as they are written."""
    if isinstance(value, dict):
        yield "{"
        for at, (name, member) in enumerate(value.items()):
            yield f"{',' if at else ''}{dumps(name)}:"
            yield from json_pieces(member)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for at, item in enumerate(value):
            yield "," if at else ""
            yield from json_pieces(item) if isinstance(value, list) else [dumps(item)]
        yield "]"
    else:
        yield dumps(value)


def sse(data: object, event: str | None = None) -> str:
    return f"data: {dumps(data)}\n\n" if event is None else f"event: {event}\ndata: {dumps(data)}\n\n"


def finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB
