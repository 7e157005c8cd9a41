"""Shares the models between the routes: it admits jobs, starts them and cancels them."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import TypeVar

from prometheus_client.core import Metric
from starlette.requests import HTTPConnection, Request
from starlette.types import Receive

from sluice.embedding.embedder import Embeddings, Ranking
from sluice.engine.engine import Engine
from sluice.planner.plan import DEFAULT_MAX_BATCH
from sluice.server.errors import ApiError, Disconnected, shutting_down
from sluice.server.jobs import MAX_CHOICES, Job
from sluice.server.metrics import Metrics
from sluice.server.models.pool import Lease, ModelPool
from sluice.server.models.resident import Resident
from sluice.server.models.served import ServedModel
from sluice.server.request_log import Entry, report_prefill
from sluice.server.runs import Run, Waker

STARTERS = 8  # threads that render, tokenize and compile; bodies use others, so a refusal never waits
SCORERS = 2  # threads that compress: one can tokenize while the other scores
ENCODERS = 8  # threads that embed or rerank, whose steps take turns
POLL_SECONDS = 0.05
RELOAD_WAIT_SECONDS = 60.0  # the longest that a request waits while a failed engine is being reloaded

Result = TypeVar("Result")
Encoded = TypeVar("Encoded", Embeddings, Ranking)


class Service:
    """The server's state. Only the event loop may use it."""

    def __init__(self, models: ModelPool, max_queue: int) -> None:
        self.models, self._max_queue = models, max_queue
        self.started_at = int(time.time())
        self._admitted = 0
        self._runs: set[Run] = set()
        self._starters = ThreadPoolExecutor(STARTERS, "sluice-start")
        self._scorers = ThreadPoolExecutor(SCORERS, "sluice-compress")
        self._encoders = ThreadPoolExecutor(ENCODERS, "sluice-embed")
        self._calls: set[Callable[[], None]] = set()  # Each cancels a request that is no `Run`.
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

    async def call(self, request: Request, work: Callable[[Engine, ServedModel], Result]) -> Result:
        """Runs `work` in a worker thread, with the request's model loaded."""
        async with self._holding(request, None, threading.Event()) as resident:
            return await asyncio.to_thread(work, resident.engine, await self.model_of(request))

    async def encode(
        self, request: Request, work: Callable[..., Encoded], keep_alive: float | None = None
    ) -> Encoded:
        """Runs `Engine.embed` or `Engine.rerank`, whose other arguments `work` supplies."""
        cancelled = threading.Event()
        async with self._holding(request, keep_alive, cancelled) as resident:
            call = partial(work, resident.engine, cancelled=cancelled)
            result = await asyncio.get_running_loop().run_in_executor(self._encoders, call)
        self.metrics.count_prompt(result.tokens)
        Entry.of(request).figures = [f"prompt={result.tokens}"]
        return result

    @asynccontextmanager
    async def _holding(
        self, request: Request, keep_alive: float | None, cancelled: threading.Event
    ) -> AsyncIterator[Resident]:
        """Holds the request's model and a place in the queue. A disconnect or a shutdown sets `cancelled`."""
        served, began = await self.model_of(request), time.perf_counter()
        self._check_room(1)
        lease = self.models.lease(served, keep_alive)

        def cancel() -> None:
            cancelled.set()
            lease.granted.cancel()

        watcher = asyncio.create_task(_on_disconnect(request.receive, cancel))
        self._admitted += 1
        self._calls.add(cancel)
        try:
            await asyncio.wait([lease.granted])
            if cancelled.is_set():
                raise Disconnected
            resident = await self._ready(lease)
            Entry.of(request).load_seconds = time.perf_counter() - began
            yield resident
        except Exception:
            self._explain_failure(lease)
            if cancelled.is_set():
                raise Disconnected from None
            raise
        finally:
            watcher.cancel()
            self._admitted -= 1
            self._calls.remove(cancel)
            self.models.release(lease)

    @asynccontextmanager
    async def run(self, job: Job, request: HTTPConnection, receive: Receive) -> AsyncIterator[Run]:
        """Admits and starts `job`, and cancels it when its client disconnects or the block is left."""
        served = await self.model_of(request)
        self._check_room(job.choices)
        lease = self.models.lease(served, job.keep_alive)
        self._admitted += job.choices
        run = Run(job, served)
        self._runs.add(run)
        watching = _on_disconnect(receive, lambda: run.abort(Disconnected())), report_prefill(run)
        watchers = list(map(asyncio.create_task, watching))
        try:
            run.start(partial(self._engine, lease), self._waker, self._starters, self._scorers)
            yield run
        except Exception:
            self._explain_failure(lease)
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
        while self._admitted and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        self.close()

    def close(self) -> None:
        """Ends every job with an error, and admits no more."""
        self._closing = True
        self.models.close()
        for run in self._runs:
            run.abort(shutting_down())
        for cancel in self._calls:
            cancel()

    def _explain_failure(self, lease: Lease) -> None:
        """Raises the cause of a request's failure, if that lies with the server or the engine."""
        if self._closing:
            raise shutting_down() from None
        if (resident := lease.held) and (error := resident.recovery.check()):
            raise error from None

    async def _engine(self, lease: Lease) -> Engine:
        return (await self._ready(lease)).engine

    async def _ready(self, lease: Lease) -> Resident:
        resident = await lease.resident()
        resident.recovery.check()  # This may start a reload, which the job then waits for.
        deadline = time.monotonic() + RELOAD_WAIT_SECONDS
        while resident.recovery.loading and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)
        if error := resident.recovery.check():
            raise error
        return resident

    @cached_property
    def _waker(self) -> Waker:
        return Waker()

    def _check_room(self, choices: int) -> None:
        if self._closing:
            raise shutting_down()
        batches = sum(resident.max_batch for resident in self.models.residents)
        capacity = (batches or DEFAULT_MAX_BATCH) + self._max_queue
        if choices > (most := min(MAX_CHOICES, capacity)):
            message = f"the request asks for {choices} answers; ask for {most} at most"
            raise ApiError(400, message, "invalid_value", "n")
        if self._admitted + choices > capacity:
            message = f"the queue is full, with {self._admitted} answers due; try again, or raise --max-queue"
            raise ApiError(429, message, "queue_full")


async def _on_disconnect(receive: Receive, callback: Callable[[], None]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    callback()
