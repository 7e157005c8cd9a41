"""Reads the Hugging Face cache, where a snapshot of a repository is a folder of links to blobs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

from sluice.catalog.files import paths_under, read_text
from sluice.catalog.hub.names import MAIN
from sluice.catalog.hub.tags import named_models
from sluice.catalog.shards import VOCABULARIES, all_shards, with_suffix
from sluice.errors import ModelError

DEPTH = 8
PARTIAL = ".sluice.incomplete"  # The hub's client knows the last suffix, and prunes such files.


def cache_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def repository(repo: str) -> Path:
    return cache_root() / f"models--{repo.replace('/', '--')}"


def repositories() -> Iterator[tuple[str, Path]]:
    with suppress(OSError):
        for root in sorted(cache_root().glob("models--*")):
            yield root.name.removeprefix("models--").replace("--", "/"), root


def file_names(folder: Path) -> set[str]:
    """List the files that are there, by their paths within `folder`."""
    paths = paths_under(folder, DEPTH)
    return {path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)}  # noqa: PTH113


def vocabulary_files(names: set[str]) -> list[str]:
    return next((list(files) for files in VOCABULARIES if names.issuperset(files)), [])


def partial_path(blob: Path, name: str) -> Path:
    """Return where a blob lies while it is downloaded. It has the file's name, so that `rm` can find it."""
    return blob.with_name(f"{blob.name}.{quote(name, safe='')}{PARTIAL}")


def partial_files(root: Path) -> dict[Path, str]:
    """Return a repository's unfinished downloads, with the names of their files."""
    paths = (path for path in paths_under(root / "blobs", 1) if path.name.endswith(PARTIAL))
    return {path: unquote(path.name.removesuffix(PARTIAL).partition(".")[2]) for path in paths}


def placed(location: Path) -> tuple[Path, Path, str]:
    """Return the repository and the snapshot of a path in the cache, and its name there, which may be ""."""
    repo, _, commit, *inner = location.relative_to(cache_root()).parts
    return cache_root() / repo, cache_root() / repo / "snapshots" / commit, "/".join(inner)


def partials_of(location: Path) -> list[Path]:
    """Return the unfinished downloads of the model whose first GGUF, or whose folder, is at `location`."""
    root, _, first = placed(location)
    return [
        path
        for path, name in partial_files(root).items()
        if (name in all_shards(first) if first else not with_suffix([name], ".gguf"))
    ]


def snapshots(repo: str, root: Path) -> Iterator[tuple[str, Path]]:
    """Yield each snapshot with the name that stands for it.

    The main branch's comes first. One that no branch or tag leads to is taken for an earlier commit of the
    main branch, since a model that was downloaded then is still there.
    """
    revisions = {}
    for path in paths_under(root / "refs", DEPTH):
        with suppress(ModelError):
            revisions[path.relative_to(root / "refs").as_posix()] = read_text(path).strip()
    main = revisions.get(MAIN)
    others = {commit: revision for revision, commit in revisions.items() if commit != main}
    with suppress(OSError):
        folders = (root / "snapshots").iterdir()
        for folder in sorted(folders, key=lambda folder: (folder.name != main, -folder.lstat().st_mtime)):
            revision = others.get(folder.name, MAIN if main else folder.name)
            yield repo if revision == MAIN else f"hf.co/{repo}/tree/{quote(revision, safe='')}", folder


def stored_in(repo: str, root: Path) -> Iterator[tuple[str, Path]]:
    """Yield each model of each snapshot, whole or not. The first snapshot gets any unfinished downloads."""
    unfinished = set(partial_files(root).values())
    folders = list(snapshots(repo, root)) or [(repo, root / "snapshots" / MAIN)]
    for prefix, folder in folders:
        for name, file in named_models(prefix, file_names(folder) | unfinished):
            yield name, folder / file
        unfinished = set()


def stored() -> Iterator[tuple[str, Path]]:
    for repo, root in repositories():
        yield from stored_in(repo, root)
