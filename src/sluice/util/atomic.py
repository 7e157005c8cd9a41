"""Moves a finished file or folder into place, so that a reader or a crash sees all of it or none."""

from pathlib import Path

from sluice.portability import files


def publish(draft: Path, path: Path) -> None:
    """Rename `draft` to `path` on one file system. A replaced folder is left beside `draft` for deletion."""
    if draft.is_dir():
        for file in draft.iterdir():
            files.sync(file)
    files.sync(draft)
    if not (path.is_dir() and any(path.iterdir())):
        files.replace(draft, path)
    elif not files.exchange(draft, path):
        _swap_in_two_renames(draft, path)
    files.sync(path.parent)


def _swap_in_two_renames(draft: Path, path: Path) -> None:
    replaced = draft.with_name(f"{draft.name}.replaced")
    try:
        path.rename(replaced)
        draft.rename(path)
    finally:
        if not path.exists():
            replaced.rename(path)
