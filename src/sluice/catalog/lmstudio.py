"""Finds LM Studio's models, which are the files of hub repositories in folders named PUBLISHER/REPO."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sluice.catalog.files import paths_under, read_json, read_text
from sluice.catalog.hub.tags import named_models
from sluice.errors import ModelError

HOMES = ("~/.lmstudio", "~/.cache/lm-studio")
POINTER = "~/.lmstudio-home-pointer"  # This file holds the path of a home that is elsewhere.


def stored() -> Iterator[tuple[str, Path]]:
    for folder in dict.fromkeys(_model_folders()):
        repositories = defaultdict(list)
        for path in paths_under(folder, 4):
            if len(parts := path.relative_to(folder).parts) > 2:
                repositories["/".join(parts[:2])].append("/".join(parts[2:]))
        for repo, names in repositories.items():
            for name, file in named_models(repo, names):
                yield name, folder / repo / file


def _model_folders() -> Iterator[Path]:
    homes = list(HOMES)
    with suppress(ModelError):
        homes.insert(0, read_text(_expanded(POINTER)).strip().strip('"'))
    for home in map(_expanded, filter(None, homes)):
        with suppress(ModelError):
            if chosen := read_json(home / "settings.json").text("downloadsFolder", ""):
                yield _expanded(chosen)
        yield home / "models"


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib's raises if there is no home)
