"""Tells GGUF models from the drafts, projectors and importance matrices beside them.

A name that begins like `mtp-` settles it. One that has such a word further on does not: `NAME-MTP-Q8_0.gguf`
may be a head alone or a whole model that includes one, so its header decides.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from sluice.catalog import ollama
from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import GgufHeader, read_header
from sluice.catalog.roles import is_whole_model
from sluice.catalog.shards import MANIFEST, all_shards, safetensors_shards, unsharded_stem, with_suffix
from sluice.errors import ModelError

_DRAFTS = "mtp|dflash|eagle3|dspark"
_DRAFT_WORD = re.compile(rf"(?<![a-z])({_DRAFTS})(?![a-z])", re.IGNORECASE)
_SIDE_WORD = re.compile(rf"{_DRAFT_WORD.pattern}|mmproj|imatrix", re.IGNORECASE)
_SIDE_NAME = re.compile(rf"mmproj|(^|/)({_DRAFTS}|imatrix)(?![a-z])[^/]*$", re.IGNORECASE)
QUANT = re.compile(r"(?<![a-z0-9])(ud-)?([it]?q\d|b?fp?\d|(mx|nv)fp\d)\w*", re.IGNORECASE)

HoldsModel = Callable[[str], bool]


def gguf_files(names: Iterable[str], quant: str | None = None) -> list[str]:
    """List the first shard of each GGUF that matches `quant`, a label in any letter case or a file name.

    Ordinary names come first, and then shorter ones, so that Q4_K_M means that and not UD-Q4_K_M.
    """
    firsts = {all_shards(name)[0] for name in with_suffix(names, ".gguf")}
    if quant is not None:
        label = rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)"
        if with_suffix([quant], ".gguf"):
            label = rf"(^|/){re.escape(all_shards(quant)[0])}$"
        firsts = {name for name in firsts if re.search(label, name, re.IGNORECASE)}

    def rank(name: str) -> tuple[bool, bool, int, int, str]:
        return _is_side_file(name), not is_ordinary(name), len(unsharded_stem(name)), len(name), name

    return sorted(firsts, key=rank)


def is_ordinary(name: str) -> bool:
    """Tell whether the name has none of the words that mark side files."""
    return not _SIDE_WORD.search(name)


def _is_side_file(name: str) -> bool:
    """A model that was quantized with an importance matrix may say so, but it also gives its type."""
    return bool(_SIDE_NAME.search(name)) or ("imatrix" in name.lower() and not QUANT.search(name))


def models_among(files: Iterable[str], holds_model: HoldsModel) -> Iterator[str]:
    """`holds_model` is asked only about names that leave a doubt, and only when they are reached."""
    return (name for name in files if is_ordinary(name) or (not _is_side_file(name) and holds_model(name)))


def offered_models(files: list[str], holds_model: HoldsModel) -> list[str]:
    """List the models of a long listing. Of names that differ only in quantization, one is examined."""
    verdicts: dict[str, bool] = {}

    def like_its_series(name: str) -> bool:
        series = QUANT.sub("", unsharded_stem(name))
        if series not in verdicts:
            verdicts[series] = holds_model(name)
        return verdicts[series]

    return list(models_among(files, like_its_series))


def drafts_among(files: Iterable[str]) -> list[str]:
    return [
        name for name in files if _DRAFT_WORD.search(name) and not re.search("mmproj|imatrix", name, re.I)
    ]


def shows_model(header: GgufHeader) -> bool:
    return is_whole_model(header.metadata, {entry.name for entry in header.tensors})


def holds_model_in(folder: Path) -> HoldsModel:
    def holds_model(name: str) -> bool:
        try:
            with closing(ModelFile(folder / name)) as file:
                return shows_model(read_header(file, skim=True))
        except ModelError:  # A damaged file must not hide a sound model beside it.
            return False

    return holds_model


def whole_path(path: Path) -> Path:
    """Return the folder that a file is only a part of. A GGUF file or a manifest stands for itself."""
    is_part = path.suffix.lower() in (".json", ".safetensors", ".blocks") and not ollama.is_manifest(path)
    return path.parent if is_part and not path.is_dir() else path


def model_path(path: Path) -> Path:
    """Return the manifest, GGUF file or folder that holds a model, given any path that names it."""
    if not (path := whole_path(path)).is_dir():
        return path
    names = {each.name for each in path.iterdir() if each.exists()}
    models = [] if MANIFEST in names or safetensors_shards(path, names) else folder_models(path, names)
    return path / models[0] if len(models) == 1 else path


def folder_models(folder: Path, names: Iterable[str]) -> list[str]:
    return sorted(models_among(gguf_files(names), holds_model_in(folder)))
