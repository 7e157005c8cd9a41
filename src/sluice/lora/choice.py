"""Parses what a user gives as --lora. It imports no torch."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass

from sluice.errors import InputError

NONE = "none"
NAMING = "give the path of a PEFT folder or a GGUF adapter, as PATH or PATH:SCALE, or none"


@dataclass(frozen=True)
class AdapterFile:
    path: str
    scale: float = 1.0

    def __str__(self) -> str:
        return self.path if self.scale == 1 else f"{self.path}:{self.scale!r}"


@dataclass(frozen=True)
class AdapterChoice:
    """The adapters that act on a request together. If `bare`, any that comes with the model is left out."""

    files: tuple[AdapterFile, ...] = ()
    bare: bool = False


# The key None is for the requests that name no adapter, and it comes first.
AdapterChoices = Mapping[str | None, AdapterChoice]


def parse_lora(given: object) -> AdapterChoices:
    """Parse the `lora` setting, which is one choice, or a mapping from names to choices."""
    named = dict(given) if isinstance(given, Mapping) else {None: given}
    if not all(name is None or (isinstance(name, str) and name) for name in named):
        raise InputError(f"lora is {given!r:.80}; give each adapter's name as a string")
    return {None: AdapterChoice()} | {name: parse_choice(each) for name, each in named.items()}


def parse_choice(given: object) -> AdapterChoice:
    entries = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    files = tuple(_parse_file(entry) for entry in entries if not is_none(entry))
    return AdapterChoice(files, bare=len(files) < len(entries))


def is_none(entry: object) -> bool:
    """A path object is always a path, and so is ./none."""
    return isinstance(entry, str) and entry.strip().lower() == NONE


def _parse_file(entry: object) -> AdapterFile:
    """A path that exists has no scale, whatever follows its last colon."""
    if not isinstance(entry, str | os.PathLike) or not (text := os.fsdecode(entry)).strip() or "\0" in text:
        raise InputError(f"lora is {entry!r:.80}; {NAMING}")
    path, _, ending = text.rpartition(":")
    if not path or os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (pathlib's may raise)
        return AdapterFile(text)
    try:
        scale = float(ending)
    except ValueError:
        return AdapterFile(text)
    if not math.isfinite(scale):
        raise InputError(f"the scale of {path} is {ending.strip()}; give a number such as 0.5")
    return AdapterFile(path, scale)
