"""Lets a recording ask the host for something in mid-step, without leaving the graph.

The recording calls `signal` once the host has what it needs, does other work, and calls `wait` before it
uses the answer. One job is queued for each such replay; a worker runs it between the two.
"""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from sluice.kernels.backend import Backend
from sluice.kernels.operands import Flag

TIMEOUT_SECONDS = 1.0  # A desktop driver kills a kernel that runs for about 2 s.
POLL_SECONDS = 2e-5

Job = Callable[[Callable[[], bool]], None]
"""It is given a function that says whether the device has stopped waiting for it."""


class HandOff:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._flags = backend.allocate_shared(len(Flag))
        self._words = self._flags.numpy()
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._closed, self._fence = False, threading.Lock()
        self._worker = threading.Thread(target=self._serve, name="sluice-handoff", daemon=True)
        self._worker.start()

    def signal(self) -> None:
        self._backend.signal(self._flags)

    def wait(self) -> None:
        self._backend.wait(self._flags, TIMEOUT_SECONDS)

    def expect(self, job: Job) -> None:
        """Queue the job for the next signal. It must not raise."""
        self._jobs.put(job)

    def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        self._worker.join(TIMEOUT_SECONDS)

    def _timed_out(self) -> bool:
        with self._fence:  # Taking a lock makes the job's writes visible before the flag is read.
            return self._closed or bool(self._words[Flag.TIMED_OUT] > self._words[Flag.ANSWERED])

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            while self._words[Flag.REQUESTED] == self._words[Flag.ANSWERED]:
                if self._closed:
                    return
                time.sleep(POLL_SECONDS)
            job(self._timed_out)
            self._words[Flag.ANSWERED] += 1
