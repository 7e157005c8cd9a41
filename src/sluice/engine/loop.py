"""The one generation loop, on a thread of its own: schedule a step, launch it, hand out its tokens.

On an asynchronous back end, step n+1 is launched before the tokens of step n are read. It takes them from
the device, so the device never waits for Python; the price is one unused step when a sequence stops.
"""

import copy
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

import numpy as np

from sluice.engine.handoff import TIMEOUT_SECONDS
from sluice.engine.logprobs import read_score
from sluice.engine.masking import fill_masks
from sluice.engine.request import Request
from sluice.engine.runner import Launch, Runner
from sluice.engine.scheduler import Assignment, Scheduler
from sluice.engine.status import Status
from sluice.errors import DeviceError, InputError, ModelError, SluiceError
from sluice.kernels.backend import NO_TOKEN
from sluice.kernels.step import Step

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Flight:
    launch: Launch
    sampling: list[Request]  # in the order of `launch.tokens`
    failures: dict[Request, BaseException]  # what went wrong in making their masks


class Loop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        vocabulary: int,
        *,
        overlap: bool,
        on_exit: Callable[[], None],
    ) -> None:
        """The loop's thread calls `on_exit` last of all, when it has let go of the scheduler and runner."""
        self._scheduler, self._runner, self._on_exit = scheduler, runner, on_exit
        self._vocabulary, self._overlap = vocabulary, overlap
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.Lock()  # nothing enters the inbox once `_stopped` is set
        self._stopped: SluiceError | None = None
        self._flight: _Flight | None = None
        self._thread = threading.Thread(target=self._run, name="sluice-loop", daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request]) -> None:
        self._post(lambda: self._scheduler.waiting.extend(requests))

    def call(self, function: Callable[[Runner], Result]) -> Result:
        """Run `function` on the loop's thread, between two steps."""
        future: Future[Result] = Future()

        def run() -> None:
            try:
                future.set_result(function(self._runner))
            except Exception as error:
                future.set_exception(error)

        self._post(run)
        return future.result()

    @property
    def failure(self) -> SluiceError | None:
        return self._stopped

    def status(self) -> Status:
        with self._lock:  # the scheduler is there until `_stopped` is set
            return Status(self._stopped) if self._stopped else self._scheduler.status()

    def close(self) -> None:
        """End every unfinished request with an error, and wait for the thread."""
        self._stop(InputError("the engine is closed; load a model first"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, message: Callable[[], None]) -> None:
        with self._lock:
            if self._stopped is not None:
                raise copy.copy(self._stopped) from self._stopped.__cause__
            self._inbox.put(message)

    def _stop(self, cause: SluiceError) -> None:
        with self._lock:
            self._stopped = self._stopped or cause
            self._inbox.put(lambda: None)

    def _run(self) -> None:
        try:
            while self._stopped is None:
                if self._scheduler.idle and self._flight is None:
                    self._inbox.get()()
                self._read_inbox()
                self._advance()
            if self._flight is not None:
                self._flight.launch.wait()
        except Exception as error:
            failure = DeviceError(
                f"the engine failed ({type(error).__name__}: {error}); load the model again"
            )
            failure.__cause__ = error
            self._stop(error if isinstance(error, SluiceError) else failure)
        self._read_inbox()
        for request in [*self._scheduler.running, *self._scheduler.waiting]:
            request.error = self._stopped
            request.end("cancelled")
        self._runner.close()
        del self._scheduler, self._runner, self._flight
        self._on_exit()

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _advance(self) -> None:
        previous = self._flight
        assignments = self._scheduler.schedule(step_in_flight=previous is not None)
        self._flight = self._launch(assignments, previous) if assignments else None
        if not self._overlap:
            previous, self._flight = self._flight, None
        if previous is not None:
            self._land(previous)

    def _survived_reads(self) -> bool:
        """False if a read of weights has failed. No step under way can be trusted then, so all end here."""
        failure = self._runner.take_read_failure()
        if failure is not None:
            self._scheduler.abandon(ModelError(failure))
        return failure is None

    def _launch(self, assignments: list[Assignment], previous: _Flight | None) -> _Flight:
        sampling = [request for request, span in assignments if span.slot is not None]
        filtered = any(request.masked for request in sampling)
        failures: dict[Request, BaseException] = {}
        launch = self._runner.launch(
            Step(tuple(span for _, span in assignments)),
            self._mask_job(sampling, previous, failures) if filtered else None,
            scored=[output for output, request in enumerate(sampling) if request.top_logprobs is not None],
            timed=any(request.timed for request in sampling),
        )
        first_row = 0
        for request, span in assignments:
            if request.max_tokens == 0:
                request.hidden.append(self._runner.read_hidden(first_row, len(span.tokens)))
                if not self._survived_reads():
                    break
                if request.kv.length == request.length:
                    self._scheduler.finish(request, "length")
            first_row += len(span.tokens)
        return _Flight(launch, sampling, failures)

    def _mask_job(
        self, sampling: list[Request], previous: _Flight | None, failures: dict[Request, BaseException]
    ) -> Callable[[np.ndarray], None]:
        answers = {
            row: (request, list(request.generated)) for row, request in enumerate(sampling) if request.masked
        }

        def fill(masks: np.ndarray) -> None:
            """By now the step before has sampled, though the loop may not have read its tokens."""
            for row, (request, answer) in list(answers.items()):
                if request.finish_reason is not None or (previous and request in previous.failures):
                    del answers[row]
                elif previous and request in previous.sampling:
                    answer.append(int(previous.launch.tokens[previous.sampling.index(request)]))
            fill_masks(masks, answers, self._vocabulary, failures)

        return fill

    def _land(self, flight: _Flight) -> None:
        flight.launch.wait()
        self._survived_reads()
        now = time.perf_counter()
        if self._runner.handoff.take_timeout():
            # Either step may be the one that gave up, and so sampled without its masks.
            for late in filter(None, (flight, self._flight)):
                for request in late.sampling:
                    if request.masked:
                        cause = "token_filter" if request.token_filter else "the grammar"
                        message = f"{cause} took over {TIMEOUT_SECONDS:g} s; make it quicker"
                        late.failures[request] = InputError(message)
        for output, (request, token) in enumerate(
            zip(flight.sampling, flight.launch.tokens.tolist(), strict=False)
        ):
            if request.finish_reason is not None:
                continue
            request.unseen -= 1
            request.first_sampled_at = request.first_sampled_at or now
            if request.timed:
                request.stage_seconds.append(flight.launch.stage_seconds)
            if request.top_logprobs is not None:
                request.scores.append(read_score(flight.launch.scores[output], request.top_logprobs))
            request.error = flight.failures.get(request)
            if token == NO_TOKEN and request.error is None:
                request.error = ModelError(
                    "no token has a finite logit; the weights are damaged (download them again) "
                    "or every token is banned"
                )
            self._deliver(request, token, now)

    def _deliver(self, request: Request, token: int, now: float) -> None:
        if request.error is not None:
            self._scheduler.finish(request, "cancelled")
        elif token in request.stop_ids:
            request.stop_token = token
            self._scheduler.finish(request, "stop")
        else:
            request.token_times.append(now)
            request.generated.append(token)
            if finder := request.stop_finder:
                finder.push(token)
            if finder and finder.stop_string is not None:
                self._scheduler.finish(request, "stop")
            elif len(request.generated) == request.max_tokens:
                self._scheduler.finish(request, "length")
            else:
                request.wake()
