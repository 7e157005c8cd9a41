"""The one generation loop, on a thread of its own: schedule a step, launch it, hand out its tokens.

On an asynchronous back end, step n+1 is launched before the tokens of step n are read. It takes them from
the device, so the device never waits for Python; the price is one unused step when a sequence stops.
With a draft, a step may give a sequence several tokens. Without, every path is one token long.
"""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np

from sluice.engine.handoff import TIMEOUT_SECONDS
from sluice.engine.logprobs import read_score
from sluice.engine.masking import fill_masks
from sluice.engine.request import Assignment, Request
from sluice.engine.runner import Launch, Runner, Sampled
from sluice.engine.scheduler import Schedule, Scheduler
from sluice.engine.speculator import Speculator
from sluice.engine.status import Status
from sluice.engine.tree_masks import MaskedTree, fill_tree_masks
from sluice.errors import DeviceError, InputError, ModelError, SluiceError
from sluice.kernels.backend import NO_TOKEN
from sluice.kernels.step import Step, StepBuffers, parents_of

Result = TypeVar("Result")

QUIET_SECONDS = 0.1  # before idle work starts, as a request that follows at once would have to wait for it


@dataclass(frozen=True)
class _Flight:
    launch: Launch
    sampling: list[Request]  # in the order of `launch.read`
    failures: dict[Request, BaseException]  # what went wrong in making their masks
    tree_size: int = 1
    node_failures: dict[int, BaseException] = field(default_factory=dict)  # the same, by a tree's row
    only_decodes: bool = True


class _Answers:
    """Those of a step's requests that need masks, by their place among the sampling ones."""

    def __init__(self, sampling: list[Request], previous: _Flight | None) -> None:
        self._previous = previous
        self._known = {
            at: (request, list(request.generated)) for at, request in enumerate(sampling) if request.masked
        }

    def read(self) -> dict[int, tuple[Request, list[int]]]:
        """For the hand-off's worker. The step before has sampled, though the loop may not have read that."""
        before, answers = self._previous, {}
        paths = dict(zip(before.sampling, before.launch.read(), strict=False)) if before else {}
        for at, (request, answer) in self._known.items():
            if request.finish_reason is None and not (before and request in before.failures):
                answers[at] = request, answer + [token for _, token in paths.get(request, ())]
        return answers


class Loop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        speculator: Speculator | None,
        vocabulary: int,
        *,
        overlap: bool,
        on_exit: Callable[[], None],
    ) -> None:
        """The loop's thread calls `on_exit` last of all, when it has let go of the scheduler and runner."""
        self._scheduler, self._runner, self._on_exit = scheduler, runner, on_exit
        self._speculator, self._vocabulary, self._overlap = speculator, vocabulary, overlap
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
                    self._await_message()()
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
        del self._scheduler, self._runner, self._speculator, self._flight
        self._on_exit()

    def _await_message(self) -> Callable[[], None]:
        with contextlib.suppress(Empty):
            return self._inbox.get(timeout=QUIET_SECONDS)
        while self._inbox.empty() and self._scheduler.use_idle_moment():
            pass
        return self._inbox.get()

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _advance(self) -> None:
        previous = self._flight
        if previous is None and self._speculator:
            self._speculator.start_clock()
        schedule = self._scheduler.schedule(step_in_flight=previous is not None)
        if schedule.tree_size > 1:
            self._flight = self._launch_trees(schedule, previous)
        else:
            self._flight = self._launch(schedule.assignments, previous) if schedule.assignments else None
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
        backlog = self._speculator.backlog if self._speculator else None
        step = Step(tuple(span for _, span in assignments), backlog.make_room(assignments) if backlog else 0)
        launch = self._runner.launch(
            step,
            self._mask_job(sampling, previous, failures) if filtered else None,
            scored=[output for output, request in enumerate(sampling) if request.top_logprobs is not None],
            timed=any(request.timed for request in sampling),
        )
        if backlog:
            backlog.add(assignments)
        first_row = 0
        for request, span in assignments:
            if request.max_tokens == 0:
                request.hidden.append(self._runner.read_hidden(first_row, len(span.tokens)))
                if not self._survived_reads():
                    break
                if request.kv.length == request.length:
                    self._scheduler.finish(request, "length")
            first_row += len(span.tokens)
        return _Flight(launch, sampling, failures, only_decodes=step.rows == len(sampling))

    def _launch_trees(self, schedule: Schedule, previous: _Flight | None) -> _Flight:
        speculator, size = self._speculator, schedule.tree_size
        assert speculator is not None
        requests, spans = map(list, zip(*schedule.assignments, strict=True))
        answers, failures = _Answers(requests, previous), dict[int, BaseException]()

        def fill(masks: np.ndarray, trees: StepBuffers) -> None:
            masked = []
            for root, (request, answer) in answers.read().items():
                first_row, count = trees.spans[root, :2].tolist()
                if count:
                    rows = trees.rows[first_row : first_row + count]
                    masked.append(
                        MaskedTree(request, answer, first_row, rows[:, 0].tolist(), parents_of(rows))
                    )
            fill_tree_masks(masks, masked, failures)

        speculator.backlog.flush()
        launch = speculator.runner.launch_trees(
            Step(tuple(spans)),
            size,
            speculator.floor(size),
            fill if any(request.masked for request in requests) else None,
            scored=any(request.top_logprobs is not None for request in requests),
        )
        return _Flight(launch, requests, {}, size, failures)

    def _mask_job(
        self, sampling: list[Request], previous: _Flight | None, failures: dict[Request, BaseException]
    ) -> Callable[[np.ndarray], None]:
        answers = _Answers(sampling, previous)
        return lambda masks: fill_masks(masks, answers.read(), self._vocabulary, failures)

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
        paths = flight.launch.read()[: len(flight.sampling)]
        if self._speculator:
            recorded = any(each.launch.recorded for each in (flight, self._flight) if each)
            disturbed, next_size = recorded or not flight.only_decodes, (self._flight or flight).tree_size
            self._speculator.observe(flight.tree_size, paths, next_size, disturbed=disturbed)
        for request, path in zip(flight.sampling, paths, strict=True):
            if request.finish_reason is None:
                self._follow(request, path, flight, now)

    def _follow(self, request: Request, path: Sampled, flight: _Flight, now: float) -> None:
        in_tree = flight.tree_size > 1
        if in_tree:
            request.unsettled += len(path) - flight.tree_size
        else:
            request.unseen -= 1
        request.steps += 1
        request.first_sampled_at = request.first_sampled_at or now
        if request.timed:
            request.stage_seconds.append(flight.launch.stage_seconds)
        for output, token in path:
            if in_tree:
                self._scheduler.settle(request)
            if request.top_logprobs is not None:
                request.scores.append(read_score(flight.launch.scores[output], request.top_logprobs))
            request.error = flight.failures.get(request) or flight.node_failures.get(output)
            if token == NO_TOKEN and request.error is None:
                request.error = ModelError(
                    "no token has a finite logit; the weights are damaged (download them again) "
                    "or every token is banned"
                )
            self._deliver(request, token, now)
            if request.finish_reason is not None:
                return
        request.wake()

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
