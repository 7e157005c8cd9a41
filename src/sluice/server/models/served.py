"""The models that a request may name. A name is only ever looked up, so it cannot open a path."""

import asyncio
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from sluice.catalog import Details, describe
from sluice.catalog.names import local_path
from sluice.errors import InputError, SluiceError
from sluice.server.errors import ApiError
from sluice.text.template.capabilities import SWITCHES
from sluice.util.arguments import name_key

MAX_LISTED = 40  # the names in an error
REASONING_OPTIONS = ("reasoning", "reasoning_effort", "reasoning_budget")

path_of = cache(local_path)  # To resolve a name that was given to -m takes a look at every store.


@dataclass(frozen=True)
class ServedModel:
    name: str
    location: str
    aliases: Sequence[str] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # the keywords of `Engine`
    defaults: Mapping[str, Any] = field(default_factory=dict)  # options for requests that leave them out
    keep_alive: float = math.inf  # the seconds that it stays loaded while idle
    guests: Sequence["ServedModel"] = ()  # the models that its engine serves too, each with its own adapter
    adapter: str | None = None  # what that engine calls a guest's adapter

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases]

    @property
    def engine_settings(self) -> Mapping[str, Any]:
        adapters = {each.adapter: each.settings.get("lora") for each in (self, *self.guests)}
        return {**self.settings, "lora": adapters} if self.guests else self.settings

    def options(self, given: Mapping[str, Any], *, chat: bool) -> dict[str, Any]:
        """Add the defaults to a request's options. No default overrides its choice of whether to reason."""
        unused = () if chat else REASONING_OPTIONS
        defaults = {name: value for name, value in self.defaults.items() if name not in unused}
        given = {name: value for name, value in given.items() if value is not None}
        switched = any(switch in given.get("template_options", ()) for switch in SWITCHES)
        if switched or "reasoning" in given or "reasoning_effort" in given:
            defaults.pop("reasoning", None)
            if switched or defaults.get("reasoning_effort") == "none":
                defaults.pop("reasoning_effort", None)
        return defaults | given | ({"lora": self.adapter} if self.adapter else {})


class ServedModels:
    """Each of `named` has an engine. `discover` lists further models, which may come and go meanwhile."""

    def __init__(
        self,
        named: Sequence[ServedModel],
        discover: Callable[[], list[ServedModel]] | None = None,
        discovered_settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.named, self._discover = named, discover
        self.only = named[0] if len(named) == 1 and discover is None else None
        self._offered = [each for host in named for each in (host, *host.guests)]
        self._hosts = {guest.name: host for host in named for guest in host.guests}
        self.discovered_settings = discovered_settings
        settings = [discovered_settings or {}, *(model.settings for model in named)]
        self.compresses = any(each.get("compress") for each in settings)
        keys = [name_key(name) for each in self._offered for name in each.names]
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise InputError(f"two models are called {repeated!r}; give them names of their own in --config")

    def host(self, served: ServedModel) -> ServedModel:
        """Return the model whose engine answers for this one."""
        return self._hosts.get(served.name, served)

    async def all(self) -> list[ServedModel]:
        found = await asyncio.to_thread(self._discover) if self._discover else []
        taken = {name_key(name) for each in self._offered for name in each.names}
        return [*self._offered, *(each for each in found if name_key(each.name) not in taken)]

    async def find(self, name: object, loaded: Iterable[ServedModel]) -> ServedModel:
        """A model that is `loaded` is found without a look at the disk. Any name means a lone model."""
        if self.only and not self.only.guests:
            return self.only
        if isinstance(name, str) and (found := called(name, [*self._offered, *loaded])):
            return found
        known = await self.all()
        if isinstance(name, str) and (found := called(name, known)):
            return found
        names = [each for model in known for each in model.names]
        remedy = f"name one of {', '.join(names[:MAX_LISTED])}" if names else "get one with `sluice pull`"
        remedy += ", or another from /v1/models" * (len(names) > MAX_LISTED)
        if name in (None, ""):
            raise ApiError(400, f"model is missing; {remedy}", "missing_required_parameter", "model")
        raise ApiError(404, f"model {name!r:.120} not found; {remedy}", "model_not_found", "model")


def details_of(served: ServedModel) -> Details:
    """A model that is damaged, or not downloaded yet, is still listed. Loading it says what is wrong."""
    try:
        return describe(path_of(served.location))
    except SluiceError:
        digest = hashlib.sha256(ascii(served.location).encode()).hexdigest()
        return Details(format="", family="", parameters=0, quantization="", context=0, digest=digest)


def called(name: str, models: Iterable[ServedModel]) -> ServedModel | None:
    key = name_key(name)
    return next((model for model in models if key in map(name_key, model.names)), None)


def short_name(model: str) -> str:
    """Return the name that clients see: a hub or local name in full, or the last part of a path."""
    path = Path(model).expanduser()
    if not path.exists():
        return model
    return path.stem if path.is_file() else path.resolve().name
