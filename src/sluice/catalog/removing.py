"""Decides what `sluice rm` may remove, which is only what the hub's cache holds."""

import shlex
from pathlib import Path
from typing import NamedTuple

from sluice.catalog import local
from sluice.catalog.hub.removal import remove
from sluice.catalog.names import unknown_name
from sluice.errors import ModelError


class Removable(NamedTuple):
    name: str
    locations: list[Path]  # one for each snapshot that has the model

    def remove(self) -> int:
        """Return the bytes freed."""
        return remove(self.locations)


def removable(name: str) -> Removable:
    """Find the one model, whole or not, that `name` stands for. An only tag may be left out."""
    known = local.entries()
    found = local.named(name, known) or list(local.copies_of(name, known))
    if not found:
        raise unknown_name(name, "is not a model on this machine", "`sluice list --all` shows their names")
    (first, _), *others = models = local.survey(found)
    if others:
        names = ", ".join(entry.name for entry, _ in models)
        raise ModelError(f"{name} could mean {names}; name each one to remove")
    if own := [entry.path for entry in found if entry.source == "hub"]:
        return Removable(first.name, own)
    if first.source == "ollama":
        raise ModelError(f"{first.name} is Ollama's; remove it with `ollama rm {shlex.quote(first.name)}`")
    raise ModelError(f"{first.name} is LM Studio's; remove it under My Models there, or delete {first.path}")
