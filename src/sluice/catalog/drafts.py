"""Finds the drafts that were published with a model, among the files of this machine."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from sluice.catalog import side_files
from sluice.catalog.hub import cache
from sluice.catalog.hub.tags import label
from sluice.catalog.shards import unsharded_stem

KINDS = ("mtp", "dflash")  # in the order of preference
USUAL_QUANT = "Q8_0"
_PREFIX = re.compile(rf"({'|'.join(KINDS)})[-_.]", re.IGNORECASE)


def drafts_for(model: str, names: Collection[str]) -> list[str]:
    """List the `mtp-` and `dflash-` files among `names` that belong to that model, with the best first.

    Where the files are of several models, a draft must have its model's name.
    """
    files = side_files.gguf_files(names)
    alone = {_series(file) for file in files if side_files.is_ordinary(file)} <= {_series(model)}

    def rank(file: str) -> tuple[int, bool, bool]:
        quant = label(file).upper()
        return KINDS.index(draft_kind(file)), quant != label(model).upper(), quant != USUAL_QUANT

    return sorted(
        (file for file in files if draft_kind(file) and (alone or _series(file) == _series(model))), key=rank
    )


def stored_drafts(model: Path) -> Iterator[Path]:
    """Yield the drafts beside a model's file or in its folder, or else in its cached repository."""
    model = model.absolute()
    folders = [model if model.is_dir() else model.parent]
    if in_hub := any(folder.parents[2:3] == (cache.cache_root(),) for folder in (model, *model.parents)):
        folders = [folder for _, folder in cache.snapshots("", cache.placed(model)[0])]
    for folder in folders:
        with suppress(OSError):
            names = cache.file_names(folder) if in_hub else [path.name for path in folder.iterdir()]
            yield from (folder / name for name in drafts_for(model.name, names))


def draft_kind(file: str) -> str:
    prefix = _PREFIX.match(file.rpartition("/")[2])
    return prefix[1].lower() if prefix else ""


def _series(file: str) -> str:
    """Return a file's name without its folder, a draft's prefix, the quantization and any punctuation."""
    stem = unsharded_stem(file).rpartition("/")[2][len(draft_kind(file)) :]
    return re.sub(r"[\W_]", "", side_files.QUANT.sub("", stem)).lower()
