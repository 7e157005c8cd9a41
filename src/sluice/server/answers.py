"""The two responses that run a job: one JSON object at its end, or server-sent events as it goes."""

import asyncio
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sluice.engine.events import Event, Logprob
from sluice.server.errors import ApiError, as_api_error
from sluice.server.http.wire import json_response, long_json_response
from sluice.server.jobs import Job
from sluice.server.request_log import Entry
from sluice.server.runs import Run
from sluice.server.service import Service

SILENCE_SECONDS = 5.0  # After this long, a stream sends its headers or a keep-alive.
_STREAM_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx would hold the events back.
)


class PackedLogprobs:
    """The log-probabilities of a whole answer, held in a few bytes each until its response is written."""

    def __init__(self) -> None:
        self._ids, self._values = array("i"), array("f")  # each token, followed by its alternatives
        self._alternatives = array("B")  # the number of alternatives of each token
        self._spellings: dict[int, bytes] = {}

    def append(self, score: Logprob) -> None:
        self._alternatives.append(len(score.top))
        for each in (score, *score.top):
            self._ids.append(each.token_id)
            self._values.append(each.logprob)
            self._spellings[each.token_id] = each.token

    def __iter__(self) -> Iterator[Logprob]:
        entries = zip(self._ids, map(self._spellings.__getitem__, self._ids), self._values, strict=True)
        for count in self._alternatives:
            chosen = next(entries)
            yield Logprob(*chosen, tuple(Logprob(*other) for other in islice(entries, count)))


@dataclass
class Answer:
    """All the events of one choice. Its log-probabilities are stored apart from the others."""

    events: list[Event] = field(default_factory=list)
    scores: PackedLogprobs = field(default_factory=PackedLogprobs)

    def add(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Logprob):
                self.scores.append(event)
            else:
                self.events.append(event)


class WholeResponse(Response):
    """A non-streaming response, whose body `render` builds on a worker thread.

    Log-probabilities take ten times the memory as JSON, so `render` returns them as iterators, and such a
    body is sent while it is being serialized.
    """

    def __init__(self, job: Job, render: Callable[[Run, list[Answer]], object]) -> None:
        super().__init__()
        self._job, self._render = job, render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        async with Service.of(request).run(self._job, request, receive) as run:
            answers = [Answer() for _ in range(self._job.choices)]
            while not run.done:
                for choice, events in await run.news():
                    answers[choice].add(events)
        response = await asyncio.to_thread(self._response, run, answers)
        await response(scope, receive, send)

    def _response(self, run: Run, answers: list[Answer]) -> Response:
        body = self._render(run, answers)
        if self._job.options.get("logprobs") is None:
            return json_response(body)
        return long_json_response(body)


class StreamWriter(Protocol):
    """Formats a protocol's events (see `wire.sse`). It runs on the event loop, so `write` must be quick."""

    def opening(self) -> str:
        """Returns the start of the stream. It may be called before the run has any generations."""

    def keep_alive(self) -> str:
        """Returns text that the protocol's clients take as a sign of life, and that changes nothing."""

    def write(self, choice: int, events: list[Event]) -> str:
        """Returns the text for one choice's events. An `End` among them never has an error."""

    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str:
        """Returns the text that ends a failed stream, in place of `closing`."""


class StreamedResponse(Response):
    """An event stream. Its headers wait briefly for the first event, so most errors get an HTTP status."""

    def __init__(
        self,
        job: Job,
        writer: Callable[[Run], StreamWriter],
        media_type: str = "text/event-stream; charset=utf-8",
    ) -> None:
        super().__init__()
        self._job, self._writer, self._type = job, writer, (b"content-type", media_type.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, begun, now = HTTPConnection(scope), False, asyncio.get_running_loop().time
        deadline = now() + SILENCE_SECONDS
        try:
            async with Service.of(request).run(self._job, request, receive) as run:
                news = await run.news(deadline)
                writer = self._writer(run)
                text = writer.opening()
                headers = [self._type, *_stream_headers(run)]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                begun = True
                while True:
                    for choice, events in news:
                        text += writer.write(choice, events)
                    if run.done:
                        break
                    if not text and (not news or now() >= deadline):
                        text = writer.keep_alive()
                    if text:
                        await send(_body(text, more=True))  # This waits while the client is not reading.
                        text, deadline = "", now() + SILENCE_SECONDS
                    news = await run.news(deadline)
                text += writer.closing()
        except Exception as error:
            if not begun:
                raise
            Entry.of(request).error = failure = as_api_error(error)
            text += writer.failure(failure)
        await send(_body(text, more=False))


def _stream_headers(run: Run) -> list[tuple[bytes, bytes]]:
    """Adds a header that reports prompt compression, since a stream may have no `usage` to report it in."""
    kept = run.usage.kept
    return [*_STREAM_HEADERS, *([] if kept is None else [(b"x-kept-tokens", b"%d" % kept)])]


def _body(text: str, *, more: bool) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": more}
