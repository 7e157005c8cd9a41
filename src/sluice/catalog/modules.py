"""Completes a hub model's folder with sentence-transformers' files, which say how its vectors are made.

transformers does not download those, so a folder that is whole for it may lack them.
"""

import warnings
from pathlib import Path

from sluice.catalog.files import read_json
from sluice.catalog.hub import cache
from sluice.catalog.readout import LIMITS, MODULES, implied_readout, listed_modules, task_of
from sluice.catalog.shards import CONFIG, SINGLE
from sluice.errors import SluiceError, one_line

FILES = {"Pooling": (CONFIG,), "Dense": (CONFIG, SINGLE)}


def fetch_modules(folder: Path) -> None:
    """Any other kind of model or of folder causes no request, and neither does one that is complete."""
    repo = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
    if folder.parent != cache.repository(repo) / "snapshots" or not (folder / CONFIG).exists():
        return
    if task_of(implied_readout(folder, read_json(folder / CONFIG))) != "embed" and not listed_modules(folder):
        return
    try:
        if _fetch(repo, folder, MODULES):
            own = [
                f"{path.name}/{name}" for kind, path in listed_modules(folder) for name in FILES.get(kind, ())
            ]
            for name in (LIMITS, *own):
                _fetch(repo, folder, name)
    except SluiceError:
        raise
    except Exception as error:  # The client's transport, and so its errors, differ between releases.
        message = (
            f"the files that state the pooling and the length limit of {repo} could not be fetched "
            f"({one_line(error):.120}), so its vectors may differ from the published model's"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _fetch(repo: str, folder: Path, name: str) -> bool:
    """Say whether the repository has the file. The cache remembers those that it lacks."""
    if (folder / name).exists():
        return True
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if try_to_load_from_cache(repo, name, revision=folder.name) is not None:
        return False
    try:
        hf_hub_download(repo, name, revision=folder.name)
    except errors.RemoteEntryNotFoundError:
        return False
    return True
