"""Gets each step its token masks, in such a way that a slow grammar or filter delays only its own request.

Masks are normally computed while the step's layers run. A request whose masks are slow is detached for a
while: its mask is computed between its steps, and other requests go on without it. If a mask is so late that
the device stops waiting, the token that was sampled without it is thrown away and the request is run again.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from sluice.engine.mask_job import MaskJob
from sluice.engine.mask_workers import MaskWorkers
from sluice.engine.request import Request
from sluice.engine.runner import Sampled
from sluice.errors import InputError
from sluice.kernels.step import StepBuffers, parents_of
from sluice.sampling.masks import ALLOW_ALL

HURRY_SECONDS = 1e-3  # After this long, a step's jobs are spread over more threads.
SLOW_SECONDS = 0.05  # A mask that takes longer detaches its request.
MAX_SECONDS = 10.0  # A mask that takes longer fails its request.
DETACHED_IF_SLOW, DETACHED_IF_LATE = 4, 256  # The request stays detached for this many tokens.

# It gives the tokens that the step before sampled for a request, or None if those cannot be trusted.
Unseen = Callable[[], Mapping[Request, Sampled | None]]


class StepMasks:
    """The masks of one step. It is made on the loop's thread, and filled on the hand-off's worker."""

    def __init__(self, masker: "Masker", sampling: Sequence[Request], unseen: Unseen) -> None:
        self._masker, self._sampling, self._unseen = masker, sampling, unseen
        self._answers = {request: list(request.generated) for request in sampling if request.masked}
        self._ready = {request: request.mask_job for request in sampling if request.mask_job}
        for request in self._ready:
            request.mask_job = None
        self.jobs: dict[Request, MaskJob] = {}
        self.on_time: set[Request] = set()  # The device sampled these under the right masks.
        self.failures: dict[int, BaseException] = {}  # by row
        self._finished, self._error = threading.Event(), list[Exception]()

    def fill(self, masks: np.ndarray, trees: StepBuffers | None, timed_out: Callable[[], bool]) -> None:
        """Write the masks, until all are there or the device has `timed_out`."""
        try:
            masks[:] = ALLOW_ALL
            pending = self._plan(trees)
            if not timed_out():  # Otherwise later steps may have overwritten what the plan was read from.
                self._collect(masks, pending, timed_out)
        except Exception as error:
            if not timed_out():
                self._error.append(error)
        finally:
            self._finished.set()

    def wait(self) -> None:
        self._finished.wait()
        if self._error:
            raise self._error[0]

    def _plan(self, trees: StepBuffers | None) -> dict[Request, tuple[int, MaskJob]]:
        """Return the first row and the job of each request that needs masks."""
        pending, unseen = {}, self._unseen()
        for at, request in enumerate(self._sampling):
            path, tree = unseen.get(request, []), list[tuple[int, int]]()
            row, count = (at, 1) if trees is None else trees.spans[at, :2].tolist()
            if request not in self._answers or path is None or not count or request.finish_reason:
                continue
            if trees is not None:
                rows = trees.rows[row : row + count]
                tree = list(zip(rows[:, 0].tolist(), parents_of(rows), strict=True))[1:]
            answer = self._answers[request] + [token for _, token in path]
            pending[request] = row, self._ready.get(request) or self._masker.new_job(request, answer, tree)
        return pending

    def _collect(
        self, masks: np.ndarray, pending: dict[Request, tuple[int, MaskJob]], timed_out: Callable[[], bool]
    ) -> None:
        jobs = self.jobs = {request: job for request, (_, job) in pending.items()}
        self.on_time.update(request for request in self._sampling if request not in pending)
        all_done, workers = threading.Event(), self._masker.workers

        def check() -> None:
            if all(job.done for job in jobs.values()):
                all_done.set()

        workers.start([job for job in jobs.values() if not job.done], check)
        check()
        while pending:
            if not all_done.wait(HURRY_SECONDS):
                workers.hurry()
            finished = {request: place for request, place in pending.items() if place[1].done}
            for row, job in finished.values():
                rows = 1 if job.root_only else len(job.masks)
                masks[row : row + rows] = job.masks[:rows]
                self.failures |= {row + node: error for node, error in job.failures.items() if node < rows}
            if timed_out():
                return
            self.on_time.update(finished)
            pending = {request: place for request, place in pending.items() if request not in finished}


class Masker:
    """Keeps track of the detached requests. Only `new_job` and `workers` are used off the loop's thread."""

    def __init__(self, vocabulary: int, wake_loop: Callable[[], None]) -> None:
        self._vocabulary, self._wake_loop = vocabulary, wake_loop
        self.workers = MaskWorkers()

    def new_job(self, request: Request, answer: list[int], tree: Sequence[tuple[int, int]] = ()) -> MaskJob:
        return MaskJob(
            request.constraint, request.token_filter, request.stop_ids, self._vocabulary, answer, tree
        )

    def start_detached(self, running: Iterable[Request]) -> dict[Request, InputError]:
        """Start the masks that detached requests need next. Return those that have waited too long."""
        overdue = {}
        for request in running:
            if job := request.mask_job:
                if not job.done and time.perf_counter() - job.created_at > MAX_SECONDS:
                    overdue[request] = InputError(
                        f"{job.culprit} took over {MAX_SECONDS:g} s; make it quicker"
                    )
            elif request.detached_tokens and not (request.unseen or request.unsettled):
                request.mask_job = self.new_job(request, list(request.generated))
                self.workers.start([request.mask_job], self._wake_loop)
        return overdue

    @staticmethod
    def observe(request: Request, job: MaskJob, *, on_time: bool, alone: bool) -> None:
        """Detach the request, or let it come back, after a step that needed this job."""
        if not on_time:  # The job goes on, and its first row is the mask that the next attempt needs.
            request.mask_job, job.root_only, request.detached_tokens = job, True, DETACHED_IF_LATE
        elif job.mask_seconds > SLOW_SECONDS and (request.detached_tokens or not alone):
            request.detached_tokens = max(request.detached_tokens, DETACHED_IF_SLOW)
        else:
            request.detached_tokens = max(0, request.detached_tokens - 1)
