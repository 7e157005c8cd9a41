"""Turns the name that a user gives a model into a path, and downloads the model if it is not here."""

import os
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import cast

from sluice.catalog import local
from sluice.catalog.details import describe
from sluice.catalog.gguf_header import GgufHeader
from sluice.catalog.hub import download
from sluice.catalog.hub.names import parse_hub_name
from sluice.catalog.modules import fetch_modules
from sluice.errors import InputError, ModelError, unreadable

NAMING = (
    "name a model that `sluice list` shows, a .gguf file, a model's folder, "
    "or a hub model as OWNER/REPO or OWNER/REPO:QUANT"
)


def resolve(name: str, purpose: download.Purpose) -> Path | list[GgufHeader]:
    """A path that exists comes first, then a local model's name, and then the hub."""
    found = existing_path(name) or local.locate(name) or _from_hub(name, purpose)
    if isinstance(found, Path) and not purpose.planning:
        fetch_modules(found)
    return found


def _from_hub(name: str, purpose: download.Purpose) -> Path | list[GgufHeader]:
    if (model := parse_hub_name(name)) is None:
        raise unknown_name(name, "does not exist", NAMING)
    try:
        return download.find(model, purpose)
    except OSError as error:
        raise unreadable(Path(name), error) from error


def pulled(name: str) -> local.Entry:
    """Download a hub model unless some store has it, and return it under the name that is listed."""
    path = local.locate(name)
    if path:
        describe(path)  # Ollama's may be incomplete, which only Ollama can mend.
        print(f"{name} is already here.", file=sys.stderr)
    else:
        if (model := parse_hub_name(name)) is None:
            raise ModelError(
                f"{name} is not a model of the Hugging Face hub; name one as OWNER/REPO or OWNER/REPO:QUANT, "
                "or get one of Ollama's library with `ollama pull`, after which it works here too"
            )
        path = cast(Path, download.find(model, download.Purpose()))
    fetch_modules(path)
    return next((entry for entry in local.entries() if entry.path == path), local.Entry(name, "hub", path))


def local_path(name: str) -> Path:
    """Find a model without a request. It may be unfinished, or of a kind that does not run."""
    paths = (entry.path for entry in local.named(name, local.entries()))
    if path := existing_path(name) or local.locate(name) or next(paths, None):
        return path
    raise unknown_name(
        name, "is not on this machine", "`sluice list` shows what is, and `sluice pull` downloads"
    )


def existing_path(name: str) -> Path | None:
    if not name.strip() or "\0" in name:
        raise InputError(f"{name!r} is not a model's name; {NAMING}")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown ~user)
    try:
        return path if "://" not in name and path.exists() else None
    except OSError as error:
        raise unreadable(path, error) from error


def unknown_name(name: str, problem: str, remedy: str) -> ModelError:
    """Suggest the local names that are like `name`, such as the same model's under another tag."""
    known = sorted({entry.name for entry in local.entries()})
    stem = name.lower().partition(":")[0]
    alike = [each for each in known if each.lower().partition(":")[0] == stem]
    if alike := alike or get_close_matches(name, known, cutoff=0.8):
        remedy = f"did you mean {' or '.join(alike)}?"
    return ModelError(f"{name} {problem}; {remedy}")
