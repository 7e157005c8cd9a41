"""Shares the models between the routes: it admits jobs, starts them and cancels them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import TypeVar

from prometheus_client.core import Metric
from starlette.requests import HTTPConnection
from starlette.types import Receive

from sluice.engine.engine import Engine
from sluice.planner.plan import DEFAULT_MAX_BATCH
from sluice.server.errors import ApiError, Disconnected, shutting_down
from sluice.server.jobs import MAX_CHOICES, Job
from sluice.server.metrics import Metrics
from sluice.server.models.pool import Lease, ModelPool
from sluice.server.models.served import ServedModel
from sluice.server.request_log import Entry, report_prefill
from sluice.server.runs import Run, Waker

STARTERS = 8  # threads that render, tokenize and compile; bodies use others, so a refusal never waits
SCORERS = 2  # threads that compress: one can tokenize while the other scores
POLL_SECONDS = 0.05
RELOAD_WAIT_SECONDS = 60.0  # the longest that a request waits while a failed engine is being reloaded

Result = TypeVar("Result")


class Service:
    """The server's state. Only the event loop may use it."""

    def __init__(self, models: ModelPool, max_queue: int) -> None:
        self.models, self._max_queue = models, max_queue
        self.started_at = int(time.time())
        self._admitted = 0
        self._runs: set[Run] = set()
        self._starters = ThreadPoolExecutor(STARTERS, "sluice-start")
        self._scorers = ThreadPoolExecutor(SCORERS, "sluice-compress")
        self._closing = False
        self.metrics = Metrics(models)
        self.metrics.due.set_function(lambda: self._admitted)

    @staticmethod
    def of(request: HTTPConnection) -> "Service":
        return request.app.state.service

    async def figures(self) -> list[Metric]:
        return self.metrics.collect()

    def check_health(self) -> None:
        if self._closing:
            raise shutting_down()
        if error := self.models.failure():
            raise error

    async def model_of(self, request: HTTPConnection) -> ServedModel:
        """Returns the model that the request's body names."""
        entry = Entry.of(request)
        served = await self.models.find(entry.asked_model)
        entry.model = served.name
        return served

    async def call(self, request: HTTPConnection, work: Callable[[Engine, ServedModel], Result]) -> Result:
        """Runs `work` in a worker thread, with the request's model loaded."""
        async with self.models.use(await self.model_of(request)) as resident:
            return await asyncio.to_thread(work, resident.engine, resident.served)

    @asynccontextmanager
    async def run(self, job: Job, request: HTTPConnection, receive: Receive) -> AsyncIterator[Run]:
        """Admits and starts `job`, and cancels it when its client disconnects or the block is left."""
        served = await self.model_of(request)
        self._check_room(job)
        lease = self.models.lease(served, job.keep_alive)
        self._admitted += job.choices
        run = Run(job, served)
        self._runs.add(run)
        tasks = map(asyncio.create_task, (_abort_on_disconnect(run, receive), report_prefill(run)))
        watchers = list(tasks)
        try:
            run.start(partial(self._engine, lease), self._waker, self._starters, self._scorers)
            yield run
        except Exception:
            if self._closing:
                raise shutting_down() from None
            if (resident := lease.held) and (error := resident.recovery.check()):
                raise error from None
            raise
        finally:
            for watcher in watchers:
                watcher.cancel()
            run.cancel()
            self._runs.remove(run)
            self._admitted -= job.choices
            self.metrics.count_run(run)
            Entry.of(request).note_run(run)
            self.models.release(lease)

    async def drain(self, seconds: float) -> None:
        """Admits no more jobs, and gives the running ones `seconds` to finish."""
        self._closing, deadline = True, time.monotonic() + seconds
        while self._runs and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        self.close()

    def close(self) -> None:
        """Ends every job with an error, and admits no more."""
        self._closing = True
        self.models.close()
        for run in self._runs:
            run.abort(shutting_down())

    async def _engine(self, lease: Lease) -> Engine:
        resident = await lease.resident()
        resident.recovery.check()  # This may start a reload, which the job then waits for.
        deadline = time.monotonic() + RELOAD_WAIT_SECONDS
        while resident.recovery.loading and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        if error := resident.recovery.check():
            raise error
        return resident.engine

    @cached_property
    def _waker(self) -> Waker:
        return Waker()

    def _check_room(self, job: Job) -> None:
        if self._closing:
            raise shutting_down()
        batches = sum(resident.max_batch for resident in self.models.residents)
        capacity = (batches or DEFAULT_MAX_BATCH) + self._max_queue
        if job.choices > (most := min(MAX_CHOICES, capacity)):
            message = f"the request asks for {job.choices} answers; ask for {most} at most"
            raise ApiError(400, message, "invalid_value", "n")
        if self._admitted + job.choices > capacity:
            message = f"the queue is full, with {self._admitted} answers due; try again, or raise --max-queue"
            raise ApiError(429, message, "queue_full")


async def _abort_on_disconnect(run: Run, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    run.abort(Disconnected())
