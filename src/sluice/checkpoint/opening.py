"""From the name a user gives to an open checkpoint."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from sluice.checkpoint import hub
from sluice.checkpoint.files import PICKLE_REMEDY, ModelFile, WeightFiles, read_json, unreadable
from sluice.checkpoint.gguf_model import open_gguf
from sluice.checkpoint.hyperparameters import quantization_method
from sluice.checkpoint.outline import outline_config
from sluice.checkpoint.recipes import Recipe, find_recipe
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
FILE_SUFFIXES = (".gguf", ".safetensors", ".json", *PICKLE_SUFFIXES)


def open_checkpoint(model: str | os.PathLike[str], *, quant: str | None = None) -> Checkpoint:
    """Read a model's headers, downloading it first if need be. `quant` re-encodes weights when read."""
    recipe = None if quant is None else find_recipe(quant)
    name = os.fspath(model)
    return _open_quantized(name, _find(name), recipe)


def outline_checkpoint(model: str | os.PathLike[str], *, quant: str | None = None) -> Checkpoint:
    """`open_checkpoint` for planning: where there is only a config, the weights that it implies.

    Of a hub repository of safetensors, only config.json is downloaded.
    """
    recipe = None if quant is None else find_recipe(quant)
    name = os.fspath(model)
    path = _find(name, config_only=True)
    with _reading(path):
        config = _lone_config(path)
    return outline_config(name, config, recipe) if config else _open_quantized(name, path, recipe)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error


def _find(name: str, *, config_only: bool = False) -> Path:
    if not name.strip() or "\0" in name:
        raise InputError(f"{name!r} is not a model's name; {NAMING}")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown ~user)
    with _reading(path):
        if path.exists():
            return path
    match = hub.HUB_NAME.fullmatch(name.rstrip("/"))
    if not match or (not match["quant"] and with_suffix([name], *FILE_SUFFIXES)):
        raise ModelError(f"{name} does not exist; {NAMING}")
    with _reading(path):
        return hub.fetch(match["repo"], match["quant"], config_only=config_only)


def _lone_config(path: Path) -> Path | None:
    """The config that `path` is or holds, unless there are weights to go by."""
    if path.is_dir():
        return path / CONFIG if (path / CONFIG).exists() and _lacks_weights(path) else None
    if not _is_json(path):
        return None
    if path.with_name(CONFIG).exists():
        stated = read_json(path)
        if path.name == CONFIG or not ("model_type" in stated or "text_config" in stated):
            return _lone_config(path.parent)  # as when opening, a folder's JSON files stand for the folder
    return path


def _is_json(path: Path) -> bool:
    if with_suffix([path.name], *FILE_SUFFIXES):
        return path.suffix.lower() == ".json"
    with closing(ModelFile(path)) as file:
        return file.opening().removeprefix(BOM_UTF8).lstrip().startswith(b"{")


def _lacks_weights(folder: Path) -> bool:
    """Quantized safetensors count as lacking, since they do not open. Pickles are left to be refused."""
    names = {path.name for path in folder.iterdir() if path.exists()}
    if shards := safetensors_shards(folder, names):
        return not names.issuperset(shards) or quantization_method(read_json(folder / CONFIG)) is not None
    if models := gguf_models(names):
        return not any(names.issuperset(all_shards(model)) for model in models)
    return not with_suffix(names, *PICKLE_SUFFIXES)


def _open_quantized(name: str, path: Path, recipe: Recipe | None) -> Checkpoint:
    files = WeightFiles()
    try:
        with _reading(path):
            checkpoint = _open(name, path, files)
    except BaseException:
        files.close()
        raise
    return replace(checkpoint, weights=recipe.apply(checkpoint.weights)) if recipe else checkpoint


def _open(name: str, path: Path, files: WeightFiles) -> Checkpoint:
    if path.is_dir():
        return _open_folder(name, path, files)
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return open_safetensors(name, [path.with_name(shard) for shard in all_shards(path.name)], files)
    if suffix == ".json" and path.with_name(CONFIG).exists():
        return _open_folder(name, path.parent, files)
    if suffix in PICKLE_SUFFIXES and files.open(path).opening().startswith((b"PK", b"\x80")):
        raise ModelError(f"{path} is a pickled checkpoint. {PICKLE_REMEDY}")
    return open_gguf(name, path, files)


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
