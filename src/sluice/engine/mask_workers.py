"""The threads that run mask jobs. Quick jobs share one thread, and a stuck job holds up only its own."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from queue import SimpleQueue

from sluice.engine.mask_job import MaskJob
from sluice.sampling.constraint import MAX_MASK_THREADS


class MaskWorkers:
    """Unlike those of `ThreadPoolExecutor`, its threads do not keep the process from exiting."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[MaskJob, Callable[[], None]]] = deque()
        self._calls: SimpleQueue[bool] = SimpleQueue()  # True wakes a worker, and False ends it.
        self._lock, self._idle = threading.Lock(), 0

    def start(self, jobs: Iterable[MaskJob], on_done: Callable[[], None]) -> None:
        """Have one worker run the jobs in turn, and call `on_done` after each."""
        self._jobs.extend([(job, on_done) for job in jobs])
        self._wake(1)

    def hurry(self) -> None:
        """Give the jobs that have not started workers of their own."""
        self._wake(MAX_MASK_THREADS)

    def close(self) -> None:
        self._calls.put(False)

    def _wake(self, most: int) -> None:
        for _ in range(min(most, len(self._jobs))):
            with self._lock:
                idle, self._idle = self._idle, max(0, self._idle - 1)
            if not idle:
                threading.Thread(target=self._serve, name="sluice-masks", daemon=True).start()
            self._calls.put(True)

    def _serve(self) -> None:
        while self._calls.get():
            self._run_jobs()
            with self._lock:
                self._idle += 1
        self._calls.put(False)  # The next worker ends too.

    def _run_jobs(self) -> None:
        with suppress(IndexError):
            while True:
                job, on_done = self._jobs.popleft()
                job.run()
                on_done()
