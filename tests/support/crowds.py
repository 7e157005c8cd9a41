"""Crowds of connections that send a test's own server nothing, or only the start of a request."""

import socket
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice

from sluice.portability.process import raise_file_limit

HALF_SENT = (
    b"",
    b"GET /health HTTP/1.1\r\nhost: loc",
    b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n\r\n{",
)


@contextmanager
def crowd(port, count=1100):
    raise_file_limit()
    with ExitStack() as cleanup:
        connections = []
        for opening in islice(cycle(HALF_SENT), count):
            connections.append(cleanup.enter_context(socket.create_connection(("127.0.0.1", port))))
            with suppress(ConnectionError):
                connections[-1].sendall(opening)
        yield connections


def is_closed(connection, drip=b""):
    """Sends `drip`, and discards whatever the server has answered."""
    connection.setblocking(False)
    try:
        connection.send(drip)
        while connection.recv(1 << 16):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True
