"""Shares the engine between the routes: it admits jobs, starts them and cancels them."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path

from prometheus_client.core import Metric
from starlette.requests import HTTPConnection
from starlette.types import Receive

from sluice.engine.engine import Engine
from sluice.server.errors import ApiError, Disconnected
from sluice.server.jobs import MAX_CHOICES, Job
from sluice.server.metrics import Metrics
from sluice.server.recovery import Recovery
from sluice.server.runs import Run, Waker

STARTERS = 8  # threads that render, tokenize and compile; bodies use others, so a refusal never waits
SCORERS = 2  # threads that compress: one can tokenize while the other scores
POLL_SECONDS = 0.05
RELOAD_WAIT_SECONDS = 60.0  # the longest that a request waits while the model is being reloaded
_SHUTTING_DOWN = "the server is shutting down; try again later", "shutting_down"


class Service:
    """The server's state. Only the event loop may use it."""

    def __init__(self, engine: Engine, max_queue: int, *, reloads: bool = True) -> None:
        self.engine = engine
        self.model = _short_name(engine.name)
        self.compresses = engine.compress is not None
        self.started_at = int(time.time())
        self._capacity = engine.status().max_batch + max_queue
        self._admitted = 0
        self._runs: set[Run] = set()
        self._starters = ThreadPoolExecutor(STARTERS, "sluice-start")
        self._scorers = ThreadPoolExecutor(SCORERS, "sluice-compress")
        self._closing = False
        self.recovery = Recovery(engine, reloads=reloads)
        self.metrics = Metrics(engine, self.recovery)
        self.metrics.due.set_function(lambda: self._admitted)

    @staticmethod
    def of(request: HTTPConnection) -> "Service":
        return request.app.state.service

    @property
    def description(self) -> str:
        return f"{self.engine.description}, with a context of {self.engine.context:,} tokens"

    async def figures(self) -> list[Metric]:
        return self.metrics.collect()

    def check_health(self) -> None:
        if self._closing:
            raise ApiError(503, *_SHUTTING_DOWN)
        if error := self.recovery.check():
            raise error

    @asynccontextmanager
    async def run(self, job: Job, receive: Receive) -> AsyncIterator[Run]:
        """Admits and starts `job`, and cancels it when its client disconnects or the block is left."""
        self._admit(job)
        run = Run(job, self.model)
        self._runs.add(run)
        watcher = asyncio.create_task(_abort_on_disconnect(run, receive))
        try:
            await self._await_reload(watcher)
            run.start(self.engine, self._waker, self._starters, self._scorers)
            yield run
        except Exception:
            self.check_health()
            raise
        finally:
            watcher.cancel()
            run.cancel()
            self._runs.remove(run)
            self._admitted -= job.choices
            self.metrics.count_run(run)

    async def drain(self, seconds: float) -> None:
        """Admits no more jobs, and gives the running ones `seconds` to finish."""
        self._closing, deadline = True, time.monotonic() + seconds
        while self._runs and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        self.close()

    def close(self) -> None:
        """Ends every job with an error, and admits no more."""
        self._closing = True
        for run in self._runs:
            run.abort(ApiError(503, *_SHUTTING_DOWN))

    async def _await_reload(self, watcher: "asyncio.Task[None]") -> None:
        deadline = time.monotonic() + RELOAD_WAIT_SECONDS
        while self.recovery.loading and not self._closing and time.monotonic() < deadline:
            if watcher.done():
                raise Disconnected
            await asyncio.sleep(POLL_SECONDS)
        if error := self.recovery.check():
            raise error

    @cached_property
    def _waker(self) -> Waker:
        return Waker()

    def _admit(self, job: Job) -> None:
        if self._closing:
            raise ApiError(503, *_SHUTTING_DOWN)
        self.recovery.check()  # This may start a reload, which the job then waits for.
        if job.choices > (most := min(MAX_CHOICES, self._capacity)):
            message = f"the request asks for {job.choices} answers; ask for {most} at most"
            raise ApiError(400, message, "invalid_value", "n")
        if self._admitted + job.choices > self._capacity:
            message = f"the queue is full, with {self._admitted} answers due; try again, or raise --max-queue"
            raise ApiError(429, message, "queue_full")
        self._admitted += job.choices


def _short_name(model: str) -> str:
    """Returns the model name that clients see: a hub model's full name, or the last part of a path."""
    path = Path(model).expanduser()
    if not path.exists():
        return model
    return path.stem if path.is_file() else path.resolve().name


async def _abort_on_disconnect(run: Run, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    run.abort(Disconnected())
