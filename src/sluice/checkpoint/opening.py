"""From the name a user gives to an open checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

from sluice.checkpoint import hub
from sluice.checkpoint.files import PICKLE_REMEDY, WeightFiles, unreadable
from sluice.checkpoint.gguf_model import open_gguf
from sluice.checkpoint.recipes import find_recipe
from sluice.checkpoint.record import Checkpoint
from sluice.checkpoint.safetensors_model import open_safetensors
from sluice.checkpoint.shards import (
    CONFIG,
    PICKLE_SUFFIXES,
    all_shards,
    gguf_models,
    safetensors_shards,
    with_suffix,
)
from sluice.errors import InputError, ModelError

NAMING = "name a .gguf file, a model's folder, or a hub model as OWNER/REPO or OWNER/REPO:QUANT"


def open_checkpoint(model: str | os.PathLike[str], *, quant: str | None = None) -> Checkpoint:
    """Read a model's headers, downloading it first if need be. `quant` re-encodes weights when read."""
    recipe = None if quant is None else find_recipe(quant)
    name = os.fspath(model)
    if not name.strip() or "\0" in name:
        raise InputError(f"{name!r} is not a model's name; {NAMING}")
    files = WeightFiles()
    try:
        checkpoint = _open(name, files)
    except BaseException:
        files.close()
        raise
    return replace(checkpoint, weights=recipe.apply(checkpoint.weights)) if recipe else checkpoint


def _open(name: str, files: WeightFiles) -> Checkpoint:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown ~user)
    try:
        if not path.exists():
            path = _from_hub(name)
        if path.is_dir():
            return _open_folder(name, path, files)
    except OSError as error:
        raise unreadable(path, error) from error
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return open_safetensors(name, [path.with_name(shard) for shard in all_shards(path.name)], files)
    if suffix == ".json" and path.with_name(CONFIG).exists():
        return _open_folder(name, path.parent, files)
    if suffix in PICKLE_SUFFIXES and files.open(path).opening().startswith((b"PK", b"\x80")):
        raise ModelError(f"{path} is a pickled checkpoint. {PICKLE_REMEDY}")
    return open_gguf(name, path, files)


def _from_hub(name: str) -> Path:
    match = hub.HUB_NAME.fullmatch(name.rstrip("/"))
    if not match or (not match["quant"] and with_suffix([name], ".gguf", ".safetensors", *PICKLE_SUFFIXES)):
        raise ModelError(f"{name} does not exist; {NAMING}")
    return hub.fetch(match["repo"], match["quant"])


def _open_folder(name: str, folder: Path, files: WeightFiles) -> Checkpoint:
    names = [path.name for path in folder.iterdir()]
    if shards := safetensors_shards(folder, names):
        return open_safetensors(name, [folder / shard for shard in shards], files)
    models = gguf_models(names)
    if len(models) == 1:
        return open_gguf(name, folder / models[0], files)
    if models:
        raise ModelError(f"{folder} holds {len(models)} GGUF models; name one, such as {folder / models[0]}")
    if with_suffix(names, *PICKLE_SUFFIXES):
        raise ModelError(f"{folder} has only pickled weights. {PICKLE_REMEDY}")
    raise ModelError(f"{folder} holds no .safetensors or .gguf file; {NAMING}")
