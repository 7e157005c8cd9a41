"""Keeps the prefix cache's entries on disk, and resumes requests from there.

Other threads do all that waits for the disk. They have the loop copy a batch of pages at a time, between two
steps. The writer holds no page, so it saves only what the prefix cache still has when its turn comes. A
request that is being fetched counts as running: it has its slot and its pages, and takes no part in steps.
"""

import contextlib
import logging
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from sluice.cache.disk_prefixes import Batch, DiskPrefixes
from sluice.cache.keys import PrefixKey
from sluice.cache.kv import pages_for
from sluice.cache.prefixes import MAX_ENTRIES
from sluice.kernels.step import PAGE_TOKENS
from sluice.runtime.cache_manager import CacheManager
from sluice.runtime.request import Request

if TYPE_CHECKING:
    from sluice.engine.scheduler import Scheduler

Result = TypeVar("Result")
Message = Callable[[], None]

MIN_TOKENS = PAGE_TOKENS  # Fewer tokens are not worth saving, or fetching.
MAX_FETCHES = 4  # A request tries again after a damaged file or a lack of room, up to this many times in all.
PATIENCE_SECONDS = 2.0  # A request waits this long at most, rather than evict what is not saved yet.
CLOSE_SECONDS = 5.0  # Closing waits this long at most for what is not saved yet.
POLL_SECONDS = 0.05


class _Unsaved(NamedTuple):
    key: PrefixKey
    resumable: bool


class _ClosedError(Exception):
    """The loop serves no more calls."""


class PromptCache:
    """The public methods are for the loop's thread."""

    def __init__(self, disk: DiskPrefixes, memory: CacheManager) -> None:
        self._disk, self._memory = disk, memory
        self._unsaved: deque[_Unsaved] = deque(maxlen=MAX_ENTRIES)  # The first is being saved.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._one_reader = threading.Lock()  # It bounds the memory for reading to one batch.
        self._writer = threading.Thread(target=self._write, name="sluice-prompt-write", daemon=True)
        self._warned: set[str] = set()
        self._stopping = self._closed = False

    def start(self, scheduler: "Scheduler", inbox: SimpleQueue[Message], settle: Message) -> None:
        """The loop runs what enters `inbox`. `settle` waits for its steps, and evicts any spoiled state."""
        self._scheduler, self._inbox, self._settle = scheduler, inbox, settle
        self._memory.on_publish = self._note
        self._writer.start()

    def fetch(self, request: Request) -> None:
        """Start looking for more of an admitted request's tokens than it has. It waits in the meantime."""
        known = request.state.kv.length
        if request.skippable - known >= MIN_TOKENS and request.fetches < MAX_FETCHES:
            request.fetches += 1
            request.fetching = True
            job = partial(self._fetch, request, request.fetches, request.key().head(request.skippable), known)
            threading.Thread(target=job, name="sluice-prompt-fetch", daemon=True).start()

    def holds_back(self, request: Request) -> bool:
        """Say whether admitting the request now could evict a prefix that is about to be saved."""
        if not (unsaved := list(self._unsaved)) or self._memory.cache.pool.spills:
            return False
        requests = [*self._scheduler.running, request]
        pages = _distinct_pages([*(each.key for each in unsaved), *(each.prompt_key for each in requests)])
        pages += sum(pages_for(len(each.generated) + 1) for each in requests)
        if pages <= self._memory.cache.total_pages:
            return False
        request.held_since = request.held_since or time.monotonic()
        return time.monotonic() - request.held_since < PATIENCE_SECONDS

    def drain(self) -> None:
        """Serve the writer until all is saved, or until that has taken too long."""
        self._stopping, deadline = True, time.monotonic() + CLOSE_SECONDS
        while self._unsaved and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(Empty):
                self._inbox.get(timeout=left)()
        if self._unsaved:
            self._warn("is too slow, so the latest prompts are not all saved; put it on a faster drive")

    def close(self) -> None:
        """A thread that is stuck on the disk may outlive this, but it keeps nothing of the model alive."""
        self._stopping = self._closed = True
        self._wakeups.put(None)
        self._writer.join(2 * POLL_SECONDS)
        del self._memory, self._scheduler, self._settle

    def _on_loop(self, work: Callable[[], Result]) -> Result:
        """An error in `work` is the device's, and stops the loop as one in a step does."""
        reply: SimpleQueue[Result] = SimpleQueue()
        self._inbox.put(lambda: None if self._closed else reply.put(work()))
        while not self._closed:
            with contextlib.suppress(Empty):
                return reply.get(timeout=POLL_SECONDS)
        raise _ClosedError

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            message = f"the prompt cache in {self._disk.folder.root.parent} {problem}"
            with contextlib.suppress(RuntimeWarning):  # A filter may turn it into an error.
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    # Saving

    def _note(self, key: PrefixKey, resumable: bool) -> None:
        if len(key) >= MIN_TOKENS:
            self._unsaved.append(_Unsaved(key, resumable))
            self._wakeups.put(None)

    def _write(self) -> None:
        failed = False
        while self._wakeups.get() is None and not self._closed:
            if not (unsaved := list(self._unsaved)):
                continue
            try:
                self._save(*unsaved)
            except _ClosedError:
                return
            except (OSError, MemoryError) as error:
                if not failed:
                    reason = getattr(error, "strerror", None) or type(error).__name__
                    self._warn(f"cannot be written ({reason}); make room there, or give another folder")
                failed = True
            with contextlib.suppress(ValueError):
                self._unsaved.remove(unsaved[0])
            self._inbox.put(lambda: None)

    def _save(self, first: _Unsaved, *later: _Unsaved) -> None:
        key, resumable = first
        if not resumable and any(key.agrees_until(each.key, len(key)) for each in later):
            return

        def export(batch: Batch) -> int:
            self._settle()
            return self._memory.export(key, batch)

        if not self._disk.save(key, lambda batch: self._on_loop(partial(export, batch)), resumable=resumable):
            self._warn("is too small for a whole conversation; raise --prompt-cache-size")

    # Fetching

    def _fetch(self, request: Request, attempt: int, key: PrefixKey, known: int) -> None:
        def current() -> bool:
            """A request that has ended or been preempted no longer has its pages."""
            return request.fetching and request.fetches == attempt and not self._stopping

        def on_loop(work: Callable[[], bool]) -> bool:
            return self._on_loop(lambda: current() and work())

        length, whole = 0, True
        with contextlib.suppress(_ClosedError):
            try:
                if length := self._disk.longest(key, known + MIN_TOKENS):
                    whole = False
                    with self._one_reader:
                        whole = on_loop(lambda: self._begin(request, length)) and self._disk.load(
                            key.head(length),
                            known,
                            lambda batch: on_loop(partial(self._take, request, batch)),
                        )
            except (OSError, MemoryError, RuntimeError):
                logging.getLogger("sluice").exception("The prompt cache could not be read")
            finally:
                on_loop(partial(self._finish, request, length, whole))

    def _begin(self, request: Request, length: int) -> bool:
        return self._memory.begin_restore(request, length) or self._wait_for_room(request)

    def _take(self, request: Request, batch: Batch) -> bool:
        if not self._memory.restore(request, batch):
            return self._wait_for_room(request)
        request.read_tokens = min(request.state.kv.length, len(request.prompt))
        return True

    def _wait_for_room(self, request: Request) -> bool:
        self._scheduler.requeue(request, needs_room=True)
        return False

    def _finish(self, request: Request, length: int, whole: bool) -> bool:
        if not whole:
            self._scheduler.requeue(request, needs_room=False)
            return False
        request.fetching = False
        if length:
            self._memory.finish_restore(request)
            request.note_resumed()
        return True


def _distinct_pages(keys: list[PrefixKey]) -> int:
    """Count the pages that these prefixes take together. When sorted, neighbours have most in common."""
    pairs = pairwise(sorted(keys, key=lambda key: key.ids))
    shared = sum(first.common_length(second) // PAGE_TOKENS for first, second in pairs)
    return sum(pages_for(len(key)) for key in keys) - shared
