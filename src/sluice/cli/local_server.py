"""How `run` and `ps` find this user's servers. No port is probed, since any program may be behind one.

A server keeps a record of its address, and holds a lock on it. The lock ends with the process, however that
dies, so a record that nobody holds is stale.
"""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from sluice.errors import InputError
from sluice.portability import locks
from sluice.portability.files import is_own
from sluice.portability.process import user_at_machine
from sluice.util.cache_folder import cache_folder
from sluice.util.json_values import parsed_or_none

HOST_VARIABLE, KEY_VARIABLE = "SLUICE_HOST", "SLUICE_API_KEY"
DEFAULT_PORT = 8080
VERSION = 1


class Server(NamedTuple):
    url: str
    folder: str | None = None  # where its relative paths start, if that is known


@contextmanager
def announced(url: str) -> Iterator[None]:
    """Let `running_servers` find the server at `url` while the block runs."""
    with ExitStack() as cleanup:
        try:
            (folder := _folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".json", f"{os.getpid()}-", folder)
            cleanup.callback(_remove, Path(name))
            cleanup.callback(os.close, descriptor)
            locks.hold(descriptor)
            record = {"version": VERSION, "url": _reachable(url), "folder": str(Path.cwd())}
            os.write(descriptor, json.dumps(record).encode())
        except OSError as error:
            warnings.warn(
                f"cannot record this server in {folder} ({error.strerror}); "
                f"`sluice run` and `sluice ps` need {HOST_VARIABLE}={_reachable(url)} to find it",
                stacklevel=1,
            )
        yield


def running_servers() -> list[Server]:
    """Return the server that $SLUICE_HOST names, or else those that this user is running on this machine."""
    if named := named_url():
        return [Server(named)]
    return sorted(filter(None, map(_live_server, _folder().glob("*.json"))))


def named_url() -> str | None:
    """Read $SLUICE_HOST, which is a URL or HOST[:PORT]."""
    if not (given := os.environ.get(HOST_VARIABLE, "").strip()):
        return None
    with suppress(ValueError):
        parts = urlsplit(given if "://" in given else f"http://{given}")
        port = f":{DEFAULT_PORT}" if parts.port is None and "://" not in given else ""
        if parts.scheme in ("http", "https") and parts.hostname and re.fullmatch(r"[^\s@]+", given):
            path = parts.path.rstrip("/").removesuffix("/v1")
            return _reachable(f"{parts.scheme}://{parts.netloc}{port}{path}")
    raise InputError(f"{HOST_VARIABLE} is {given!r:.80}; give an address such as 127.0.0.1:{DEFAULT_PORT}")


def _folder() -> Path:
    """Machines and users may share a cache folder, and each machine has a 127.0.0.1 of its own."""
    return cache_folder("servers") / user_at_machine()


def _reachable(url: str) -> str:
    """A server that listens on every address is called on loopback."""
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def _live_server(path: Path) -> Server | None:
    """Return the server of a record of this user's that is held, and remove a stale one."""
    with suppress(OSError), path.open("rb") as record:
        # A record is written only once it is locked, so an empty one may be about to be.
        if not is_own(os.fstat(record.fileno())) or not (content := record.read()):
            return None
        if locks.is_held(record.fileno()):
            match parsed_or_none(content.decode(errors="replace")):
                case {"version": version, "url": str(url), "folder": str(folder)} if version == VERSION:
                    return Server(url, folder)
        else:
            record.close()
            _remove(path)
    return None


def _remove(record: Path) -> None:
    """Windows cannot remove a file that another process has open. A later search then does."""
    with suppress(OSError):
        record.unlink()
