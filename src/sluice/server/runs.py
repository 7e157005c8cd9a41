"""A job under way, as the event loop sees it."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from sluice.engine.events import End, Event
from sluice.server.jobs import Job
from sluice.server.wakeups import Waker

if TYPE_CHECKING:
    from sluice import Engine, Generation


@dataclass(frozen=True)
class Usage:
    """A prompt counts once, however many choices it has. `prompt` includes `cached`."""

    prompt: int
    cached: int
    completion: int


class Run:
    def __init__(self, job: Job, model: str) -> None:
        self.job, self.model = job, model
        self.generations: list[Generation] = []
        self.ends: dict[int, End] = {}  # by choice
        self._news = asyncio.Event()
        self._error: BaseException | None = None

    @property
    def done(self) -> bool:
        return len(self.ends) == self.job.choices

    @property
    def usage(self) -> Usage:
        """The prompt's figures hold from the first event on, and `completion` counts the ended choices."""
        firsts = self.generations[:: self.job.n]
        return Usage(
            sum(generation.prompt_tokens for generation in firsts),
            sum(generation.cached_tokens for generation in firsts),
            sum(end.tokens for end in self.ends.values()),
        )

    def start(self, engine: "Engine", waker: Waker) -> None:
        """Called on a worker thread. The run may have been aborted while it waited for one."""
        if self._error is None:
            self.generations = self.job.start(engine)
            for generation in self.generations:
                generation.notify(partial(waker.wake, self._news))

    async def news(self) -> list[tuple[int, list[Event]]]:
        """Wait for events, and give all there are, by choice. An error that ended a choice is raised.

        It always waits for a wake-up first, so a stream that is never short of events lets others run.
        """
        while True:
            await self._news.wait()
            self._news.clear()
            if self._error is not None:
                raise self._error
            found = []
            for choice, generation in enumerate(self.generations):
                if choice in self.ends or not (events := generation.poll()):
                    continue
                if isinstance(end := events[-1], End):
                    self.ends[choice] = end
                    if end.error is not None:
                        raise end.error
                found.append((choice, events))
            if found:
                return found

    def abort(self, error: BaseException) -> None:
        """Stop the work, and make `news` raise `error`."""
        self._error = self._error or error
        self.cancel()
        self._news.set()

    def cancel(self) -> None:
        for generation in self.generations:
            generation.cancel()
