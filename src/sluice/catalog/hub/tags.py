"""Gives each GGUF model of a repository the tag by which a user names it, and finds the file for a tag."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice

from sluice.catalog import side_files
from sluice.catalog.shards import CONFIG, MANIFEST, unsharded_stem, with_suffix


def label(name: str) -> str:
    """Return the quantization that ends a GGUF's name, such as Q4_K_M or UD-Q4_K_XL."""
    *before, last = re.split(r"[-./]", unsharded_stem(name))
    if before and not side_files.is_ordinary(last):  # as in NAME-Q4_K_M-imatrix.gguf
        *before, last = before
    return f"UD-{last}" if before[-1:] == ["UD"] else last


def tags(files: Collection[str]) -> dict[str, str]:
    """Return each file's label, or its name where the label is no quantization or is not the file's alone."""
    labels = {file: label(file).upper() for file in files}
    counts = Counter(labels.values())
    return {
        file: tag if counts[tag] == 1 and side_files.QUANT.fullmatch(tag) else file
        for file, tag in labels.items()
    }


def named_models(repo: str, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each model among a repository's files, and its first GGUF or "" for the folder."""
    if MANIFEST in names or (CONFIG in names and with_suffix(names, ".safetensors", ".index.json")):
        yield repo, ""
    files = side_files.gguf_files(names)
    ordinary = tags([file for file in files if side_files.is_ordinary(file)])
    for file, tag in (tags(list(side_files.models_among(files, lambda name: True))) | ordinary).items():
        yield f"{repo}:{tag}", file


def tagged_file(
    names: Collection[str], quant: str | None, holds_model: side_files.HoldsModel, *, draft: bool
) -> str | None:
    """A side file is chosen only if `quant` asks for one, or as a draft where no model matches."""
    files = side_files.gguf_files(names, quant)
    if quant is None or (side_files.is_ordinary(quant) and not with_suffix([quant], ".gguf")):
        models = list(islice(side_files.models_among(files, holds_model), 1 if quant else 2))
        files = side_files.drafts_among(files) if draft and not models else models
    return files[0] if files and (quant or len(files) == 1) else None
