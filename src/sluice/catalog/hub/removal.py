"""Removes one model from the Hugging Face cache, and nothing that another model or program needs."""

import shutil
from pathlib import Path

from sluice.catalog.drafts import draft_kind
from sluice.catalog.files import paths_under
from sluice.catalog.hub import cache
from sluice.catalog.projectors import is_projector
from sluice.catalog.shards import MANIFEST, SETTINGS_FILES, all_shards, named_template_files, with_suffix


def remove(locations: list[Path]) -> int:
    """Remove a model's weights from these snapshots of one repository, and return the bytes freed."""
    freed, blobs = 0, set[Path]()
    for location in locations:
        root, folder, first = cache.placed(location)
        freed += sum(map(_delete, cache.partials_of(location)))
        freed += _unlink(
            [folder / name for name in (all_shards(first) if first else _weights(folder))], blobs
        )
    if not any(cache.stored_in("", root)):  # `pull` fetched these, and no name would lead to them now.
        ggufs = (
            path for path in paths_under(root / "snapshots", cache.DEPTH) if with_suffix([path.name], ".gguf")
        )
        freed += _unlink([path for path in ggufs if draft_kind(path.name) or is_projector(path.name)], blobs)
    left = list(paths_under(root / "snapshots", cache.DEPTH))
    names = ["/".join(path.relative_to(root / "snapshots").parts[1:]) for path in left]
    only_settings = not set(names) - {*SETTINGS_FILES, *named_template_files(names)}
    kept = {_blob_of(path) for path in left if path.is_symlink()}
    # A link that leads out of the repository's own blobs leads to a file of the user's.
    freed += sum(_delete_blob(blob) for blob in blobs - kept if blob.parent == (root / "blobs").resolve())
    unlinked = {path.name for path in paths_under(root / "blobs", 1)} - {blob.name for blob in kept}
    if only_settings and not unlinked:  # An unlinked blob may be a download that is under way.
        freed += sum(map(_delete_blob, paths_under(root / "blobs", 1)))
        shutil.rmtree(root / "snapshots" if root.is_symlink() else root)
    return freed


def _unlink(paths: list[Path], blobs: set[Path]) -> int:
    """Delete these files, and add the blobs that they linked to."""
    blobs.update(_blob_of(path) for path in paths if path.is_symlink())
    return sum(map(_delete, paths))


def _weights(folder: Path) -> list[str]:
    own = [path.name for path in paths_under(folder, 1)]
    return [MANIFEST, *with_suffix(own, ".safetensors", ".safetensors.index.json", ".blocks")]


def _blob_of(link: Path) -> Path:
    """Follow one link only, as a blob may itself be a link."""
    target = link.parent / link.readlink()
    return target.parent.resolve() / target.name


def _delete(path: Path) -> int:
    size = path.stat().st_size if path.is_file() and not path.is_symlink() else 0
    path.unlink(missing_ok=True)
    return size


def _delete_blob(blob: Path) -> int:
    """A linked blob lies in a store that all repositories share, whose references the hub's client counts."""
    if not (blob.is_symlink() and blob.exists()):
        return _delete(blob)
    from huggingface_hub import DeleteCacheStrategy

    shared, size, nothing = blob.resolve(), blob.stat().st_size, frozenset[Path]()
    DeleteCacheStrategy(
        size, frozenset([blob]), nothing, nothing, nothing, cache_dir=cache.cache_root().resolve()
    ).execute()
    return 0 if shared.exists() else size
