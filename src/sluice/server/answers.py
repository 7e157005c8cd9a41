"""The two responses that run a job: one JSON object at its end, or server-sent events as it goes."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sluice.engine.events import Event
from sluice.server.errors import ApiError, as_api_error
from sluice.server.jobs import Job
from sluice.server.runs import Run
from sluice.server.service import Service
from sluice.server.wire import json_response

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
)


class Whole(Response):
    """`render` makes the body from each choice's events, on a worker thread."""

    def __init__(self, job: Job, render: Callable[[Run, list[list[Event]]], object]) -> None:
        super().__init__()
        self._job, self._render = job, render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with Service.of(HTTPConnection(scope)).run(self._job, receive) as run:
            choices: list[list[Event]] = [[] for _ in range(self._job.choices)]
            while not run.done:
                for choice, events in await run.news():
                    choices[choice] += events
        response = await asyncio.to_thread(lambda: json_response(self._render(run, choices)))
        await response(scope, receive, send)


class StreamWriter(Protocol):
    """A protocol's events as text (see `wire.sse`). It runs on the event loop, so `write` must be quick."""

    def opening(self) -> str: ...

    def write(self, choice: int, events: list[Event]) -> str:
        """An `End` among the events never has an error."""

    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str:
        """Written in place of `closing`."""


class Streamed(Response):
    """Nothing is sent before the first event, so that an error up to then has its own status."""

    def __init__(self, job: Job, writer: Callable[[Run], StreamWriter]) -> None:
        super().__init__()
        self._job, self._writer = job, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        begun = False
        try:
            async with Service.of(HTTPConnection(scope)).run(self._job, receive) as run:
                news = await run.news()
                writer = self._writer(run)
                text = writer.opening()
                await send({"type": "http.response.start", "status": 200, "headers": _stream_headers(run)})
                begun = True
                while True:
                    for choice, events in news:
                        text += writer.write(choice, events)
                    if run.done:
                        break
                    if text:
                        await send(_body(text, more=True))  # waits while the client is not reading
                        text = ""
                    news = await run.news()
                text += writer.closing()
        except Exception as error:
            if not begun:
                raise
            text += writer.failure(as_api_error(error))
        await send(_body(text, more=False))


def _stream_headers(run: Run) -> list[tuple[bytes, bytes]]:
    """A stream need not have `usage`, and should still tell that its prompt was compressed."""
    kept = run.usage.kept
    return [*_STREAM_HEADERS, *([] if kept is None else [(b"x-kept-tokens", b"%d" % kept)])]


def _body(text: str, *, more: bool) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": more}
