"""Limits how long a connection may keep the server waiting, and closes old ones when there are too many.

A timeout runs only while it is the client's turn, so a long answer or a long wait for one is never cut off.
"""

import asyncio
import math
import socket
from typing import Any

import h11
from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.protocols.http.h11_impl import H11Protocol

from sluice.portability.process import file_limit, raise_file_limit

HEAD_SECONDS = 30.0  # time for a request's headers, from its first byte or the opening of the connection
REST_SECONDS = 65.0  # time for a request's body; a route that reads the body has sent its 408 by then
KEEP_ALIVE_SECONDS = 120  # This outlasts clients' idle timeouts, or they would reuse a closing connection.
STALL_SECONDS = 60.0  # time for a client to read any part of an answer that is backed up
FILE_SHARE = 0.75  # Beyond this share of the open-file limit, a new connection closes an old one.


class Connection(H11Protocol):
    """Sends each write at once, and drops a client that does not finish its request or stops reading."""

    waiting_since = math.inf  # when the client's turn began; infinite while it is the server's turn
    _awaited: object = None
    _deadline: asyncio.TimerHandle | None = None
    _stall: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().connection_made(transport)
        self._time_the_client()
        if len(self.connections) > FILE_SHARE * file_limit():
            others = (other for other in self.connections if isinstance(other, Connection))
            min(others, key=lambda other: other.waiting_since).hang_up()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._time_the_client()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._time_the_client()
        self._watch_unsent()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_unsent()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch_unsent()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._deadline)
        _cancel(self._stall)

    def hang_up(self) -> None:
        """Closes the connection. What has been written is still delivered."""
        self.waiting_since = math.inf
        self.transport.close()

    def _time_the_client(self) -> None:
        """Sets one deadline for each part of a request, which the arrival of more bytes does not move."""
        if self.transport.is_closing():
            self.waiting_since = math.inf
            return
        state = self.conn.their_state
        between_requests = state is h11.IDLE and self.cycle is not None and not self.conn.trailing_data[0]
        if (awaited := (self.cycle, state, between_requests)) == self._awaited:
            return
        self._awaited, self.waiting_since = awaited, math.inf
        _cancel(self._deadline)
        if state is h11.IDLE or state is h11.SEND_BODY:
            seconds = HEAD_SECONDS if state is h11.IDLE else REST_SECONDS
            self.waiting_since = self.loop.time()
            self._deadline = self.loop.call_later(
                KEEP_ALIVE_SECONDS if between_requests else seconds, self.hang_up
            )

    def _watch_unsent(self, earlier: float = math.inf) -> None:
        """Drops the client if no buffered byte has been sent since the last check."""
        _cancel(self._stall)
        unsent = self.transport.get_write_buffer_size()
        if unsent == earlier:
            self.transport.abort()
        elif unsent:
            self._stall = self.loop.call_later(STALL_SECONDS, self._watch_unsent, unsent)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer is not None:
        timer.cancel()


def prepare_ray_proxy() -> None:
    """Makes Ray Serve's proxy use `Connection` before it opens the port. Ray has no option for that."""
    raise_file_limit()
    HTTP_PROTOCOLS["auto"] = f"{Connection.__module__}:{Connection.__name__}"
