"""Opens the listening socket. That happens before the model loads, so a taken port is reported at once."""

import errno
import ipaddress
import socket

from sluice.errors import InputError, SluiceError
from sluice.portability.process import socket_error_text
from sluice.util.arguments import whole_number

BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Opens the socket. Connections wait in its backlog until the server runs. Port 0 picks a free port."""
    whole_number("--port", port, 0, 65535)
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(
            f"--host {host!r:.80} is not a known name; give an address such as 127.0.0.1"
        ) from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"port {port} on {host} is taken; stop what is using it, or choose another with --port"
        else:
            reason = socket_error_text(error.errno or 0)
            message = f"cannot listen on port {port} of {host} ({reason}); choose another --host or --port"
        raise SluiceError(message) from None


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
