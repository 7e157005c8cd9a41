"""Gets each step its token masks, in such a way that a slow grammar or filter delays only its own request.

Normally one job computes all the masks while the step's layers run. If that job is slow, each request gets a
job of its own, which shows whose fault it is. That request is detached for a while: its mask is computed
between its steps, and the others go on without it. If a mask is so late that the device stops waiting, the
token that was sampled without it is thrown away and the request is run again.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from sluice.errors import InputError
from sluice.kernels.step import StepBuffers, parents_of
from sluice.runtime.handoff import Task
from sluice.runtime.mask_job import MaskedAnswer, MaskJob
from sluice.runtime.request import Request
from sluice.runtime.runner import Sampled
from sluice.sampling.masks import ALLOW_ALL, copy_masks

POLL_SECONDS = 0.002
HEAD_START_SECONDS = 0.001
SLOW_SECONDS = 0.05  # A mask that takes longer detaches its request.
MAX_SECONDS = 10.0  # A mask that takes longer fails its request.
SOLO_TOKENS = 64  # After a slow job, each of its requests has jobs of its own for this many tokens.
DETACHED_IF_SLOW, DETACHED_IF_LATE = 4, 256  # The request stays detached for this many tokens.

# This returns the tokens that the step before sampled for each request, or None if they cannot be trusted.
Unseen = Callable[[], Mapping[Request, Sampled | None]]


class StepMasks:
    """The masks of one step. It is made on the loop's thread, and filled on the hand-off's worker."""

    def __init__(self, vocabulary: int, sampling: Sequence[Request], unseen: Unseen) -> None:
        self._vocabulary, self._unseen = vocabulary, unseen
        self._known = {request: list(request.generated) for request in sampling if request.masked}
        self._ready = {request: request.mask_job for request in sampling if request.mask_job}
        for request in self._ready:
            request.mask_job = None
        self.jobs: dict[Request, MaskJob] = {}
        self.on_time: set[Request] = set()  # The device sampled these under the right masks.
        self.failures: dict[int, BaseException] = {}  # the error of each row that failed
        self._rows = {request: row for row, request in enumerate(sampling)}  # each request's first row
        self._pending: dict[MaskJob, list[Request]] = {}
        self._unstarted: deque[MaskJob] = deque()
        self._computing, self._finished = threading.Event(), threading.Event()
        self._error: Exception | None = None

    def begin(self, masks: np.ndarray, trees: StepBuffers | None, timed_out: Callable[[], bool]) -> Task:
        """Return the task that writes the masks, until all are there or the device has `timed_out`."""
        try:
            answers = self._read_answers(trees)
            if trees is not None or len(answers) < len(masks):
                masks[:] = ALLOW_ALL
            if not timed_out():  # Otherwise later steps may have overwritten what was just read.
                self.on_time.update(self._rows.keys() - answers.keys())
                self._add_jobs(answers)
        except Exception as error:
            self._keep(error, timed_out)
        work = partial(self._start_jobs, lambda job: job.run(self._computing.set))
        return Task(work, partial(self._finish, masks, timed_out))

    def give_way(self) -> None:
        """Leave the GIL to the task until llguidance is at work. Call it once the step before has ended.

        The device will wait for these masks, whereas the loop has the rest of the step for its own work.
        """
        self._computing.wait(HEAD_START_SECONDS)

    def wait(self, seconds: float) -> bool:
        """Return whether the task has finished within that time."""
        finished = self._finished.wait(seconds)
        if self._error:
            raise self._error
        return finished

    def _keep(self, error: Exception, timed_out: Callable[[], bool]) -> None:
        """The hand-off's worker must not raise, so `wait` raises the error on the loop's thread."""
        self._error = None if timed_out() else error

    def _read_answers(self, trees: StepBuffers | None) -> dict[Request, MaskedAnswer]:
        answers, unseen = {}, self._unseen()
        for request, tokens in self._known.items():
            path = unseen.get(request, ())
            tree: Sequence[tuple[int, int]] = ()
            if path is None or request.finish_reason:
                continue
            for _, token in path:
                tokens.append(token)
            if trees is not None:
                row, count = trees.spans[self._rows[request], :2].tolist()
                if not count:
                    continue
                self._rows[request], rows = row, trees.rows[row : row + count]
                tree = list(zip(rows[:, 0].tolist(), parents_of(rows), strict=True))[1:]
            answers[request] = _masked(request, tokens, tree)
        return answers

    def _add_jobs(self, answers: dict[Request, MaskedAnswer]) -> None:
        """Queue the jobs. A filter gets its own, as a split would ask it about the same tokens twice."""
        shared: list[Request] = []
        groups: list[list[Request]] = []
        for request in answers:
            if ready := self._ready.get(request):
                self._pending[ready], self.jobs[request] = [request], ready
            elif request.token_filter or request.solo_tokens:
                groups.append([request])
            else:
                shared.append(request)
        for group in filter(None, [shared, *groups]):
            job = MaskJob([answers[request] for request in group], self._vocabulary)
            self._pending[job] = group
            self.jobs |= dict.fromkeys(group, job)
            self._unstarted.append(job)

    def _start_jobs(self, start: Callable[[MaskJob], None]) -> None:
        with suppress(IndexError):  # Two threads may be taking jobs.
            while True:
                start(self._unstarted.popleft())

    def _finish(self, masks: np.ndarray, timed_out: Callable[[], bool]) -> None:
        """Copy the masks out. Normally every job is done by now, and any that is not gets a thread."""
        try:
            while self._pending:
                finished = []
                for job, requests in list(self._pending.items()):
                    if job.done:
                        self._copy(job, requests, masks)
                        finished += self._pending.pop(job)
                    elif len(requests) > 1:
                        self._split(job, requests)
                self._start_jobs(_run_apart)
                if timed_out():
                    break
                self.on_time.update(finished)
                if self._pending:
                    time.sleep(POLL_SECONDS)
        except Exception as error:
            self._keep(error, timed_out)
        self._computing.set()
        self._finished.set()

    def _copy(self, job: MaskJob, requests: list[Request], masks: np.ndarray) -> None:
        """Copy a job's masks to the step's rows, with one copy for each run of neighbouring requests."""
        ends = [*job.first_rows[1:], len(job.masks)] if not job.roots_only else [1]
        start = 0
        for at, end in enumerate(ends):
            shift = self._rows[requests[at]] - job.first_rows[at]
            if at + 1 == len(ends) or self._rows[requests[at + 1]] != end + shift:
                copy_masks(job.masks[start:end], masks[start + shift : end + shift])
                self.failures |= {
                    row + shift: job.failures[row] for row in job.failures if start <= row < end
                }
                start = end

    def _split(self, job: MaskJob, requests: list[Request]) -> None:
        """Give each request its own job, and a new constraint, as the shared job cannot be stopped."""
        job.roots_only, answers = True, {}
        del self._pending[job]
        for request, answer in zip(requests, job.answers, strict=True):
            _leave_shared_job(request)
            answers[request] = answer._replace(constraint=request.constraint)
        self._add_jobs(answers)


class Masker:
    """Keeps track of the requests whose masks are slow, on the loop's thread."""

    def __init__(self, vocabulary: int, wake_loop: Callable[[], None]) -> None:
        self.vocabulary, self._wake_loop = vocabulary, wake_loop

    def start_detached(self, running: Iterable[Request]) -> dict[Request, InputError]:
        """Start the masks that detached requests need next. Return those that have waited too long."""
        overdue = {}
        for request in running:
            if job := request.mask_job:
                if not job.done and time.perf_counter() - job.created_at > MAX_SECONDS:
                    cause = "token_filter" if request.token_filter else "the grammar"
                    overdue[request] = InputError(f"{cause} took over {MAX_SECONDS:g} s; make it quicker")
            elif request.detached_tokens and not (request.unseen or request.unsettled):
                request.mask_job = MaskJob([_masked(request, list(request.generated))], self.vocabulary)
                _run_apart(request.mask_job, self._wake_loop)
        return overdue

    @staticmethod
    def observe(request: Request, job: MaskJob, *, on_time: bool, alone: bool) -> None:
        """Detach the request, or let it come back, after a step that needed this job."""
        if not on_time and len(job.answers) > 1:
            _leave_shared_job(request)
        elif not on_time:  # The job goes on, and its first row is the mask that the next attempt needs.
            request.mask_job, job.roots_only, request.detached_tokens = job, True, DETACHED_IF_LATE
        elif job.mask_seconds > SLOW_SECONDS and (request.detached_tokens or not alone):
            request.detached_tokens = max(request.detached_tokens, DETACHED_IF_SLOW)
            request.solo_tokens = SOLO_TOKENS
        elif request.detached_tokens:
            request.detached_tokens -= 1
        elif request.solo_tokens:
            request.solo_tokens -= 1


def _run_apart(job: MaskJob, on_done: Callable[[], None] = lambda: None) -> None:
    """Run the job on a thread of its own, which does not keep the process from exiting."""

    def run() -> None:
        job.run()
        on_done()

    threading.Thread(target=run, name="sluice-masks", daemon=True).start()


def _masked(request: Request, tokens: list[int], tree: Sequence[tuple[int, int]] = ()) -> MaskedAnswer:
    return MaskedAnswer(request.constraint, request.token_filter, request.stop_ids, tokens, tree)


def _leave_shared_job(request: Request) -> None:
    constraint = request.constraint  # It is read once, as the request may end meanwhile.
    request.constraint, request.solo_tokens = constraint and constraint.afresh(), SOLO_TOKENS
