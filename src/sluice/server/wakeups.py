"""Waking the event loop from the engine's thread: once a step, however many streams got a token."""

import asyncio
from collections import deque
from contextlib import suppress


class Waker:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._scheduled = False

    def wake(self, event: asyncio.Event) -> None:
        """Set `event` soon. Any thread may call this."""
        self._due.append(event)
        if not self._scheduled:
            self._scheduled = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        self._scheduled = False  # first, so that an event added from here on is not missed
        while self._due:
            self._due.popleft().set()
