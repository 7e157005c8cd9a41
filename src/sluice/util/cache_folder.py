"""The folder for what Sluice can make again, such as compiled kernels and measured bandwidths."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from sluice.util.atomic import publish

DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder(kind: str) -> Path:
    if chosen := os.environ.get("SLUICE_CACHE"):
        return Path(chosen).expanduser() / kind
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "sluice" / kind


def write_whole(path: Path, content: bytes) -> None:
    """Write a file atomically, so that another process sees all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(content)
        publish(draft, path)


def write_checked(path: Path, content: bytes) -> None:
    """Write a checksum and then the content. If that fails, the next start makes the content again."""
    with suppress(OSError):
        write_whole(path, hashlib.sha256(content).digest() + content)


def read_checked(path: Path) -> bytes | None:
    """Return what `write_checked` was given. A damaged file counts as absent."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == stored[:DIGEST_BYTES] else None
