"""Finds the server that has a model. A name is never simply tried, as a server of one model takes any."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from sluice.cli import terminal
from sluice.cli.local_server import Server, named_url, running_servers
from sluice.cli.server_client import Client
from sluice.errors import SluiceError
from sluice.util.arguments import name_key


class Served(NamedTuple):
    server: Server
    name: str  # as the server calls the model
    loaded: bool

    def confirm(self) -> None:
        """During a chat the server may end, and another one or another program may take its port."""
        if self.server not in running_servers() or not _Offer(self.server).named(self.name):
            raise SluiceError(
                f"the server at {self.server.url} no longer serves {self.name}; "
                "start it again, or load a model with /model NAME"
            )


def find_served(name: str) -> Served | None:
    """Prefer a server that has the model loaded. One that fails is an error only if the user named it."""
    found = []
    for server in running_servers():
        try:
            served = next(filter(None, _Offer(server).matches(name)), None)
        except SluiceError as error:
            if named_url():
                raise
            terminal.warning(f"{error} (it is not used)")
            continue
        if served:
            found.append(served)
        elif named_url():
            terminal.note(f"The server at {server.url} does not serve {name}, so it is loaded here.")
    return max(found, key=lambda served: served.loaded, default=None)


class _Offer:
    """The models of a server. It tells the location of those that are loaded, and of an only one."""

    def __init__(self, server: Server) -> None:
        self._server, self._client = server, Client(server.url)
        status = self._client.call("/status", expect="models")
        self._loaded = [model["name"] for model in status["models"]]
        self._located = [*status["models"], *filter(None, [status.get("only")])]

    def matches(self, name: str) -> Iterator[Served | None]:
        """Try the ways to find a model, the quickest first. As in a load, a path that exists comes first."""
        if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (pathlib's may raise)
            yield self._at(Path(path))
            return
        yield self.named(name)
        from sluice.catalog import local

        if stored := local.locate(name):  # The name is another spelling, or it leaves the tag open.
            yield self._at(stored)
            yield from (self.named(entry.name) for entry in local.entries() if entry.path == stored)

    def named(self, name: str) -> Served | None:
        """/v1/models may have to search the disk, so it is asked last."""
        for model in self._located:
            if name_key(model["name"]) == name_key(name):
                return self._served(model["name"])
        return next(
            (self._served(each["id"]) for each in self._listed if name_key(each["id"]) == name_key(name)),
            None,
        )

    @cached_property
    def _listed(self) -> list[dict[str, Any]]:
        return list(self._client.call("/v1/models", expect="data")["data"])

    def _at(self, path: Path) -> Served | None:
        for model in self._located:
            place = Path(self._server.folder or "", os.path.expanduser(model["location"]))  # noqa: PTH111
            with suppress(OSError):
                if "lora" not in model and place.is_absolute() and place.samefile(path):
                    return self._served(model["name"])
        return None

    def _served(self, name: str) -> Served:
        return Served(self._server, name, name in self._loaded)
