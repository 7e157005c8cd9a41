"""Gets each step its token masks, in such a way that a slow grammar or filter delays only its own request.

Normally one job computes all the masks while the step's layers run. If that job is slow, each request gets a
job of its own, which shows whose fault it is. That request is detached for a while: its mask is computed
between its steps, and the others go on without it. If a mask is so late that the device stops waiting, the
token that was sampled without it is thrown away and the request is run again.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sluice.engine.mask_job import MaskedAnswer, MaskJob
from sluice.engine.mask_workers import MaskWorkers
from sluice.engine.request import Request
from sluice.engine.runner import Sampled
from sluice.errors import InputError
from sluice.kernels.step import StepBuffers, parents_of
from sluice.sampling.masks import ALLOW_ALL

POLL_SECONDS = 0.01  # After this long, a step's jobs are spread over more threads.
SLOW_SECONDS = 0.05  # A shared job that takes longer is split, and a mask that does detaches its request.
MAX_SECONDS = 10.0  # A mask that takes longer fails its request.
SOLO_TOKENS = 64  # After either, the request has jobs of its own for this many tokens.
DETACHED_IF_SLOW, DETACHED_IF_LATE = 4, 256  # The request stays detached for this many tokens.

# It gives the tokens that the step before sampled for a request, or None if those cannot be trusted.
Unseen = Callable[[], Mapping[Request, Sampled | None]]


class StepMasks:
    """The masks of one step. It is made on the loop's thread, and filled on the hand-off's worker."""

    def __init__(self, masker: "Masker", sampling: Sequence[Request], unseen: Unseen) -> None:
        self._vocabulary, self._workers = masker.vocabulary, masker.workers
        self._sampling, self._unseen = sampling, unseen
        self._known = {request: list(request.generated) for request in sampling if request.masked}
        self._ready = {request: request.mask_job for request in sampling if request.mask_job}
        for request in self._ready:
            request.mask_job = None
        self.jobs: dict[Request, MaskJob] = {}
        self.on_time: set[Request] = set()  # The device sampled these under the right masks.
        self.failures: dict[int, BaseException] = {}  # by row
        self._rows: dict[Request, int] = {}  # Each request's masks start at this row of the step.
        self._pending: dict[MaskJob, list[Request]] = {}
        self._all_done, self._finished = threading.Event(), threading.Event()
        self._error: Exception | None = None

    def fill(self, masks: np.ndarray, trees: StepBuffers | None, timed_out: Callable[[], bool]) -> None:
        """Write the masks, until all are there or the device has `timed_out`."""
        try:
            masks[:] = ALLOW_ALL
            answers = self._read_answers(trees)
            if not timed_out():  # Otherwise later steps may have overwritten what was just read.
                self.on_time.update(request for request in self._sampling if request not in answers)
                self._start(answers)
                self._collect(masks, timed_out)
        except Exception as error:
            self._error = None if timed_out() else error
        finally:
            self._finished.set()

    def wait(self) -> None:
        self._finished.wait()
        if self._error:
            raise self._error

    def _read_answers(self, trees: StepBuffers | None) -> dict[Request, MaskedAnswer]:
        answers, unseen = {}, self._unseen()
        for at, request in enumerate(self._sampling):
            path, tree = unseen.get(request, []), list[tuple[int, int]]()
            row, count = (at, 1) if trees is None else trees.spans[at, :2].tolist()
            if request not in self._known or path is None or not count or request.finish_reason:
                continue
            if trees is not None:
                rows = trees.rows[row : row + count]
                tree = list(zip(rows[:, 0].tolist(), parents_of(rows), strict=True))[1:]
            tokens, self._rows[request] = self._known[request] + [token for _, token in path], row
            answers[request] = _masked(request, tokens, tree)
        return answers

    def _start(self, answers: dict[Request, MaskedAnswer]) -> None:
        """A filter never shares a job, because a split would ask it about the same tokens twice."""
        shared, groups = list[Request](), list[list[Request]]()
        for request in answers:
            if ready := self._ready.get(request):
                self._pending[ready], self.jobs[request] = [request], ready
            elif request.token_filter or request.solo_tokens:
                groups.append([request])
            else:
                shared.append(request)
        started = []
        for group in filter(None, [shared, *groups]):
            started.append(job := MaskJob([answers[request] for request in group], self._vocabulary))
            self._pending[job] = group
            self.jobs |= dict.fromkeys(group, job)
        self._workers.start(started, self._check_done)
        self._check_done()

    def _check_done(self) -> None:
        if all(job.done for job in list(self._pending)):
            self._all_done.set()

    def _collect(self, masks: np.ndarray, timed_out: Callable[[], bool]) -> None:
        while self._pending:
            if not self._all_done.wait(POLL_SECONDS):
                self._workers.hurry()
            self._all_done.clear()
            finished = []
            for job, requests in list(self._pending.items()):
                if job.done:
                    self._copy(job, requests, masks)
                    finished += self._pending.pop(job)
                elif len(requests) > 1 and time.perf_counter() - job.created_at > SLOW_SECONDS:
                    self._split(job, requests)
            if timed_out():
                return
            self.on_time.update(finished)

    def _copy(self, job: MaskJob, requests: list[Request], masks: np.ndarray) -> None:
        rows: dict[int, int] = {}  # It leads from the job's rows to the step's.
        for request, answer, first in zip(requests, job.answers, job.first_rows, strict=True):
            nodes = range(1 if job.roots_only else 1 + len(answer.tree))
            rows |= {first + node: self._rows[request] + node for node in nodes}
        masks[list(rows.values())] = job.masks[: len(rows)]  # Each copy gives up the GIL, so there is one.
        self.failures |= {rows[row]: error for row, error in job.failures.items() if row in rows}

    def _split(self, job: MaskJob, requests: list[Request]) -> None:
        """The job cannot be stopped and still holds the constraints, so the requests get new ones."""
        job.roots_only, answers = True, {}
        del self._pending[job]
        for request, answer in zip(requests, job.answers, strict=True):
            _leave_shared_job(request)
            answers[request] = replace(answer, constraint=request.constraint)
        self._start(answers)


class Masker:
    """Keeps track of the requests whose masks are slow, on the loop's thread."""

    def __init__(self, vocabulary: int, wake_loop: Callable[[], None]) -> None:
        self.vocabulary, self.workers, self._wake_loop = vocabulary, MaskWorkers(), wake_loop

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
                self.workers.start([request.mask_job], self._wake_loop)
        return overdue

    @staticmethod
    def observe(request: Request, job: MaskJob, *, on_time: bool, alone: bool) -> None:
        """Set the request apart, or let it come back, after a step that needed this job."""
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


def _masked(request: Request, tokens: list[int], tree: Sequence[tuple[int, int]] = ()) -> MaskedAnswer:
    return MaskedAnswer(request.constraint, request.token_filter, request.stop_ids, tokens, tree)


def _leave_shared_job(request: Request) -> None:
    constraint = request.constraint  # It is read once, as the request may end meanwhile.
    request.constraint, request.solo_tokens = constraint and constraint.afresh(), SOLO_TOKENS
