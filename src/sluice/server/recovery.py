"""Detects that the engine has failed, reports it, and reloads the model."""

import asyncio
import math
import time

from sluice.engine.engine import Engine
from sluice.errors import DeviceError, SluiceError, one_line
from sluice.server.errors import ApiError, log
from sluice.util.collector import collect_frozen

FIRST_PAUSE_SECONDS = 1.0  # the pause between two reloads, which doubles with each
LONGEST_PAUSE_SECONDS = 60.0
STABLE_SECONDS = 300.0  # An engine that fails after running this long is reloaded at once.


class Recovery:
    """Tracks the engine's failures and reloads it. Only the event loop may use it.

    It has no timer. A reload starts when a request or a health check finds the engine down and the pause
    after the last reload is over, so a server that nobody calls does not load a broken file again and again.
    """

    def __init__(self, engine: Engine, *, reloads: bool, replaced: bool = False) -> None:
        """An engine that is `replaced` is unloaded by its pool, which loads another when it needs one."""
        self._engine, self._reloads, self._replaced = engine, reloads, replaced
        self._cause: str | None = None  # why the engine is down
        self._load: asyncio.Task[None] | None = None
        self._pause, self._last_load = 0.0, -math.inf
        self.failures = self.loads = self.failed_loads = 0

    @property
    def loading(self) -> bool:
        return self._load is not None

    def check(self) -> ApiError | None:
        """Returns the error for clients while the engine is down, and starts a load if one is due."""
        if self._cause is None and (failure := self._engine.failure) is not None:
            self.failures += 1
            if time.monotonic() - self._last_load > STABLE_SECONDS:
                self._pause = 0.0
            self._report(failure)
        if self._cause is None:
            return None
        if self._reloads and not self.loading and time.monotonic() >= self._last_load + self._pause:
            self._load = asyncio.create_task(self._load_again())
        return self._error()

    async def _load_again(self) -> None:
        try:
            await asyncio.to_thread(_reload, self._engine)
        except Exception as error:
            self.failed_loads += 1
            self._reloads = not isinstance(error, DeviceError)
            self._report(error)
        else:
            self.loads += 1
            self._cause = None
            log.warning(
                "The model is loaded again, with a context of %s tokens.", f"{self._engine.context:,}"
            )
        self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        self._load, self._last_load = None, time.monotonic()

    def _report(self, error: Exception) -> None:
        """Records and logs why the engine is down, unless the cause is the same as last time."""
        text = str(error) if isinstance(error, SluiceError) else f"unexpected {type(error).__name__}: {error}"
        if (cause := one_line(text).removesuffix("; load the model again")) != self._cause:
            self._cause = cause
            log.error("error: %s", self._error().message)

    def _error(self) -> ApiError:
        returns = self._reloads or self._replaced
        remedy = "the server will load the model again" if returns else "this process must be restarted"
        return ApiError(
            503, f"the engine is down, and {remedy}: {self._cause}", "engine_failed", quotes=False
        )


def _reload(engine: Engine) -> None:
    try:
        engine.reload()
        engine.prepare_grammars()
    finally:
        collect_frozen()
