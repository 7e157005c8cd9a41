"""Tracks a running job on the event loop, which the engine's thread wakes when there are new tokens."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from sluice.engine.engine import Engine
from sluice.engine.events import End, Event
from sluice.engine.generation import Generation
from sluice.engine.prompts import PreparedPrompt
from sluice.server.jobs import Job, Trimmer
from sluice.server.models.served import ServedModel

# Writing to many streams after every step of a fast card would keep the GIL from the engine's threads. So
# after each round of wake-ups there is a pause, in which tokens gather for the next write.
PAUSE_SECONDS_PER_STREAM, MAX_PAUSE_SECONDS = 0.0004, 0.008
PROMPT_SCORES_AT_ONCE = 128  # Writing this many tokens' log-probabilities holds up the other streams briefly.

Ready = Callable[[], Awaitable[Engine]]  # It returns once the model is loaded.


class Waker:
    """Wakes the event loop from the engine's thread, at most once a step however many streams got tokens."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._scheduled = False

    def wake(self, event: asyncio.Event) -> None:
        """Sets `event` soon. Any thread may call this."""
        self._due.append(event)
        if not self._scheduled:
            self._scheduled = True
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        events = {self._due.popleft(): None for _ in range(len(self._due))}
        for event in events:
            event.set()
        pause = min(MAX_PAUSE_SECONDS, PAUSE_SECONDS_PER_STREAM * (len(events) - 1))
        self._loop.call_later(pause, self._end_pause)

    def _end_pause(self) -> None:
        self._scheduled = False  # This comes first, so that an event added from here on is not missed.
        if self._due:
            self._scheduled = True
            self._flush()


@dataclass(frozen=True)
class Usage:
    """A run's token counts. A prompt counts once however many choices it has, and includes `cached`.

    `kept` is the number of prompt tokens that the model read, if any prompt was compressed.
    """

    prompt: int
    cached: int
    completion: int
    kept: int | None = None

    @property
    def kept_field(self) -> dict[str, int]:
        return {} if self.kept is None else {"kept_tokens": self.kept}


class Run:
    def __init__(self, job: Job, served: ServedModel) -> None:
        self.job, self.model = job.with_defaults(served), served.name
        self.load_seconds = 0.0  # how long it waited for its model
        self.context = 0  # the model's, once it is loaded
        self.prepared: list[PreparedPrompt] = []
        self.generations: list[Generation] = []
        self.ends: dict[int, End] = {}  # end events, by choice
        self._news = asyncio.Event()
        self._error: BaseException | None = None
        self._cancelled = False
        self._starting: asyncio.Task[None] | None = None
        self._turn: asyncio.Future[Any] | None = None  # the wait for the model, or for a compression thread
        self._trimmers: list[Trimmer] = []
        self._scores_given = Counter[int]()  # the number of its prompt's log-probabilities, by choice
        self._alarm: asyncio.TimerHandle | None = None

    @property
    def done(self) -> bool:
        return len(self.ends) == self.job.choices

    @property
    def usage(self) -> Usage:
        """The token counts. Prompt counts hold from the first event; `completion` counts ended choices."""
        firsts = self.generations[:: self.job.n]
        kept = sum(generation.kept_tokens or generation.prompt_tokens for generation in firsts)
        return Usage(
            sum(generation.prompt_tokens for generation in firsts),
            sum(generation.cached_tokens for generation in firsts),
            sum(end.tokens for end in self.ends.values()),
            kept if any(generation.kept_tokens for generation in firsts) else None,
        )

    def start(self, ready: Ready, waker: Waker, starters: Executor, scorers: Executor) -> None:
        """Starts the job in the background, so a stream can send keep-alives. `news` raises any failure."""
        self._starting = asyncio.create_task(self._start(ready, waker, starters, scorers))

    async def _start(self, ready: Ready, waker: Waker, starters: Executor, scorers: Executor) -> None:
        """Starts the job. Compression has its own threads, so that it never holds up other requests."""
        loop, began = asyncio.get_running_loop(), time.perf_counter()
        try:
            if engine := await self._unless_cancelled(ready):
                self.load_seconds = time.perf_counter() - began
                if await loop.run_in_executor(starters, self._start_unless_slow, engine, waker):
                    submit = partial(loop.run_in_executor, scorers, self._submit, engine, waker)
                    await self._unless_cancelled(submit)
        except Exception as error:
            self.abort(error)
        self._starting = None
        self._news.set()

    async def _unless_cancelled(self, begin: Callable[[], Awaitable[Any]]) -> Any:
        """Returns the result of the work, or None as soon as the run is cancelled."""
        if self._cancelled:
            return None
        self._turn = turn = asyncio.ensure_future(begin())
        await asyncio.wait([turn])
        return None if turn.cancelled() else turn.result()

    def _start_unless_slow(self, engine: Engine, waker: Waker) -> bool:
        """Prepares the job unless it was aborted. Returns True if it compresses, and else submits it."""
        if self._cancelled:
            return False
        self.prepared, self.context = self.job.prepare(engine), engine.context
        if not (is_slow := any(prompt.compresses for prompt in self.prepared)):
            self._submit(engine, waker)
        return is_slow

    def _submit(self, engine: Engine, waker: Waker) -> None:
        self.generations = self.job.start(engine, self.prepared)
        self._trimmers = list(map(self.job.trimmer, self.generations))
        for generation in self.generations:
            generation.notify(partial(waker.wake, self._news))
            if self._cancelled:
                generation.cancel()

    async def news(self, deadline: float | None = None) -> list[tuple[int, list[Event]]]:
        """Waits for events and returns all of them, by choice. Raises an error that ended a choice.

        The log-probabilities of a prompt that is scored come before its answer's.

        It always waits for a wake-up first, so a stream that is never short of events lets others run. If the
        event loop's clock passes `deadline` first, the result is empty.
        """
        loop = asyncio.get_running_loop()
        while True:
            if deadline is not None and self._alarm is None:  # One timer serves many calls.
                self._alarm = loop.call_at(deadline, self._ring)
            await self._news.wait()
            self._news.clear()
            found = self._poll() if self._starting is None else []
            if found or (deadline is not None and loop.time() >= deadline):
                return found

    def _ring(self) -> None:
        self._alarm = None
        self._news.set()

    def _poll(self) -> list[tuple[int, list[Event]]]:
        if self._error is not None:
            raise self._error
        found: list[tuple[int, list[Event]]] = []
        scores_prompts = self.job.options.get("prompt_logprobs") is not None
        for choice, generation in enumerate(self.generations):
            if choice in self.ends:
                continue
            if scores_prompts:
                is_scored = generation.steps or generation.finish_reason
                if scores := self._prompt_scores(choice):
                    return [*found, (choice, scores)]
                if not is_scored:
                    continue
            if not (events := self._trimmers[choice](generation.poll())):
                continue
            if isinstance(end := events[-1], End):
                self.ends[choice] = end
                generation.cancel()
                if end.error is not None:
                    raise end.error
                # Evaluation harnesses drop the last entry as the answer's, even if that was a stop token.
                if scores_prompts and (stop := generation.stop_logprob):
                    events.insert(-1, stop)
            found.append((choice, events))
        return found

    def _prompt_scores(self, choice: int) -> list[Event]:
        """Returns the next few log-probabilities of a choice's prompt, and asks for another round."""
        given = self._scores_given[choice]
        scores = self.generations[choice].prompt_logprobs[given : given + PROMPT_SCORES_AT_ONCE]
        if scores:
            self._scores_given[choice] += len(scores)
            asyncio.get_running_loop().call_soon(self._news.set)
        return list(scores)

    def abort(self, error: BaseException) -> None:
        """Stops the work, and makes `news` raise `error`."""
        self._error = self._error or error
        self.cancel()
        self._news.set()

    def cancel(self) -> None:
        self._cancelled = True
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        if self._turn is not None:
            self._turn.cancel()
        for prompt in self.prepared:
            prompt.cancelled.set()
        for generation in self.generations:
            generation.cancel()
