"""Decides who may call the server, by API key, by the origin of a web page, and by the Host header."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers

from sluice.errors import InputError
from sluice.server.errors import ApiError

_AUTHORITY = r"(?P<host>\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?"
_HOST = re.compile(_AUTHORITY, re.ASCII)
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://(?:{_AUTHORITY})?", re.ASCII)
_APP_SCHEMES = ("app://", "tauri://", "vscode-file://", "vscode-webview://")  # No web page has these.
_CONTAINER_HOSTS = ("host.docker.internal", "host.containers.internal")


class Access:
    def __init__(self, key: str | None = None, origins: Iterable[str] = (), *, loopback: bool = True) -> None:
        """`origins` are allowed besides local ones. `loopback` says that the server is bound to loopback."""
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            raise InputError("the API key is empty or has odd characters; use printable ASCII without spaces")
        self._key_digest = None if key is None else _digest(key)
        self._origins = {_checked_origin(origin) for origin in origins}
        self._checks_host = loopback and key is None

    def allows(self, origin: str) -> bool:
        origin = origin.lower()
        match = _ORIGIN.fullmatch(origin)
        is_local = match and (origin.startswith(_APP_SCHEMES) or (match["host"] and _is_local(match["host"])))
        return bool(is_local or {"*", origin} & self._origins)

    def check_caller(self, headers: Headers) -> None:
        """Refuses a foreign origin or host before any work, since CORS alone would only hide the answer."""
        origin, host = headers.get("origin"), headers.get("host", "localhost")
        if origin is not None and not (self.allows(origin) or self._is_own_page(origin, host)):
            message = f"pages from {origin!r:.80} may not call this server; allow them with --cors-origin"
            raise ApiError(403, message, "origin_not_allowed")
        if self._checks_host and not _cannot_be_rebound(host):
            message = f"the host {host!r:.80} is not this machine; call 127.0.0.1, or serve with --api-key"
            raise ApiError(403, message, "host_not_allowed")

    def _is_own_page(self, origin: str, host: str) -> bool:
        """A page could also share the origin by pointing its name here, but it would not have the key."""
        is_same = origin.lower().partition("://")[2] == host.lower()
        return is_same and (self._key_digest is not None or _cannot_be_rebound(host))

    def check_key(self, headers: Headers) -> None:
        if self._key_digest is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(hmac.compare_digest(_digest(key), self._key_digest) for key in offered):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key`"
            raise ApiError(401, message, "invalid_api_key")


def _digest(key: str) -> bytes:
    """Hashes a key. Digests have one length, so comparing them does not reveal the key's length."""
    return hashlib.sha256(key.encode()).digest()


def _checked_origin(given: str) -> str:
    origin = re.sub(r"(?<!/)/$", "", given.strip().lower())
    if origin != "*" and not _ORIGIN.fullmatch(origin):
        raise InputError(f"--cors-origin is {given!r:.80}; give an origin such as https://example.com, or *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)  # Browsers omit a default port.


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None


def _is_local(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.removesuffix(".").rpartition(".")[2] == "localhost"


def _cannot_be_rebound(authority: str) -> bool:
    """Guards against DNS rebinding, in which a page points its own name at 127.0.0.1 to share the origin."""
    if not (match := _HOST.fullmatch(authority.lower())):
        return False
    host = match["host"]
    return _is_local(host) or _address(host) is not None or host in _CONTAINER_HOSTS
