"""A model that is loaded."""

import asyncio
import math
import time
from collections.abc import Callable

from sluice.engine.engine import Engine, SharedEngine
from sluice.server.models.served import ServedModel
from sluice.server.recovery import Recovery


class Resident:
    """Only the event loop may use it."""

    def __init__(self, served: ServedModel, engine: Engine, recovery: Recovery) -> None:
        self.served, self.engine, self.recovery = served, engine, recovery
        self.max_batch = engine.status().max_batch
        self.plan = engine.plan if isinstance(engine, SharedEngine) else None
        self.keep_alive = served.keep_alive
        self.users, self.last_used = 0, time.time()
        self.leaving: str | None = None  # why it takes no new requests, and is unloaded once it is idle
        self.closed: asyncio.Task[None] | None = None  # It is set when the unloading begins.
        self._timer: asyncio.TimerHandle | None = None

    @property
    def idle(self) -> bool:
        return not self.users and not self.recovery.loading

    @property
    def vram_bytes(self) -> int:
        return self.plan.vram_bytes if self.plan else 0

    @property
    def ram_bytes(self) -> int:
        return self.plan.ram_bytes if self.plan else 0

    @property
    def expires_at(self) -> float:
        """The Unix time at which it will be unloaded if no further request comes. It may be infinite."""
        return (time.time() if self.users else self.last_used) + self.keep_alive

    def on_expiry(self, callback: Callable[[], None] | None) -> None:
        """Call `callback` after the keep-alive time, in place of any earlier one."""
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if callback and self.keep_alive < math.inf:
            self._timer = asyncio.get_running_loop().call_later(self.keep_alive, callback)
