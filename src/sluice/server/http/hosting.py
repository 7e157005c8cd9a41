"""Configures uvicorn, and controls how the server starts and shuts down."""

import asyncio
import gc
import signal
import socket
import sys
import time
from collections.abc import Callable
from types import FrameType

import uvicorn

from sluice.server.app import create_app
from sluice.server.http.access import Access
from sluice.server.http.connections import KEEP_ALIVE_SECONDS, Connection
from sluice.server.http.listener import BACKLOG
from sluice.server.service import POLL_SECONDS, Service

ACCEPTED_AT_ONCE = 16  # This is low, so that old connections close before new ones use up the open files.
FAREWELL_SECONDS = 1.0  # time for the last errors to reach their clients
SWITCH_SECONDS = 0.00025  # the engine thread's longest wait for the GIL; Python's 5 ms is over a step


class HttpServer(uvicorn.Server):
    """Gives running requests `drain_seconds` to finish on SIGTERM, but none on Ctrl-C or a second signal."""

    def __init__(
        self, service: Service, access: Access, drain_seconds: float, on_ready: Callable[[], None]
    ) -> None:
        config = uvicorn.Config(
            create_app(service, access),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=ACCEPTED_AT_ONCE,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service, self._drain_seconds, self._on_ready = service, drain_seconds, on_ready
        self._deadline = 0.0
        self.interrupted = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.interrupted |= sig == signal.SIGINT
        at_once = self.should_exit or self.interrupted
        self._deadline = time.monotonic() + (0 if at_once else self._drain_seconds)
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(BACKLOG)  # asyncio has one setting for this and for how many it accepts at once.
        self._service.models.start()
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown(sockets))
        while not draining.done() and time.monotonic() < self._deadline:
            await asyncio.wait([draining], timeout=POLL_SECONDS)
        self._service.close()
        await asyncio.wait([draining], timeout=FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining


def favour_the_engine() -> None:
    """Keeps the interpreter from stalling the engine's thread. Call it once everything is loaded."""
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # A full collection would otherwise visit all of torch and the vocabulary.
