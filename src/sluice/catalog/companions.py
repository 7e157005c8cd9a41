"""Matches a GGUF model with the files that were published for it, such as drafts and projectors."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from sluice.catalog import side_files
from sluice.catalog.hub import cache
from sluice.catalog.shards import unsharded_stem

Chooser = Callable[[str, Collection[str]], list[str]]  # It picks a model's companions from a list of files.


def series(file: str) -> str:
    """Return a file's name without its folder, the quantization and any punctuation."""
    stem = unsharded_stem(file).rpartition("/")[2]
    return re.sub(r"[\W_]", "", side_files.QUANT.sub("", stem)).lower()


def made_for(model: str, names: Collection[str], bare_name: Callable[[str], str]) -> list[str]:
    """List the model's companions of one kind. Where the files are of several models, their names must agree.

    `bare_name` takes the word for that kind out of a file's name, and gives "" for a file of another kind.
    """
    files, own = side_files.gguf_files(names), series(model)
    alone = {series(file) for file in files if side_files.is_ordinary(file)} <= {own}
    return [file for file in files if bare_name(file) and (alone or series(bare_name(file)) == own)]


def stored_beside(model: Path, choose: Chooser) -> Iterator[Path]:
    """Yield the companions beside a model's file or in its folder, or else in its cached repository."""
    model = model.absolute()
    folders = [model if model.is_dir() else model.parent]
    if in_hub := any(folder.parents[2:3] == (cache.cache_root(),) for folder in (model, *model.parents)):
        folders = [folder for _, folder in cache.snapshots("", cache.placed(model)[0])]
    for folder in folders:
        with suppress(OSError):
            names = cache.file_names(folder) if in_hub else [path.name for path in folder.iterdir()]
            yield from (folder / name for name in choose(model.name, names))
