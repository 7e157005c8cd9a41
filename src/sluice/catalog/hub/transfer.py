"""Downloads weights into the Hugging Face cache so that a later run can resume them.

The hub's client throws away what an interrupted run has fetched. So each blob is fetched here, and the
client then finds it in place and only links it into the snapshot.
"""

import hashlib
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from sluice.catalog.hub import cache
from sluice.errors import ModelError
from sluice.util.units import MIB, readable_size

SPARE_BYTES = 256 * MIB  # A download leaves at least this much of the drive free.


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str
    size: int
    blob: Path
    place: Path  # where its snapshot has it

    @property
    def partial(self) -> Path:
        return cache.partial_path(self.blob, self.name)

    @property
    def fetched_bytes(self) -> int:
        return next((path.stat().st_size for path in (self.blob, self.partial) if path.exists()), 0)


def remote_file(repo: str, name: str, commit: str) -> RemoteFile:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    stated = get_hf_file_metadata(url := hf_hub_url(repo, name, revision=commit))
    if stated.size is None or not re.fullmatch(r"[\w-]+", stated.etag or ""):
        raise ModelError(f"the hub does not state the size and checksum of {repo}/{name}; check HF_ENDPOINT")
    root = cache.repository(repo)
    blob, place = root / "blobs" / str(stated.etag), root / "snapshots" / commit / name
    return RemoteFile(name, url, stated.size, blob, place)


def fetch_blobs(title: str, files: list[RemoteFile]) -> None:
    """Check that the drive has room for all the files, and fetch what is missing of each."""
    from filelock import FileLock
    from huggingface_hub import constants

    total, fetched = sum(file.size for file in files), sum(file.fetched_bytes for file in files)
    if total == fetched and all(file.blob.exists() for file in files):
        return
    (blobs := files[0].blob.parent).mkdir(parents=True, exist_ok=True)
    if (needed := total - fetched + SPARE_BYTES) > (free := shutil.disk_usage(blobs).free):
        raise ModelError(
            f"{title} needs {readable_size(needed)} of disk space, and {cache.cache_root()} has "
            f"{readable_size(free)}; make room with `sluice rm`, or set HF_HOME to a folder on another drive"
        )
    resumed = f", of which {readable_size(fetched)} are here" if fetched else ""
    print(f"Downloading {title} ({readable_size(total)}{resumed})...", file=sys.stderr, flush=True)
    for file in files:
        if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            continue  # The hub sends such a file only by the client's own protocol.
        with FileLock(cache.cache_root() / ".locks" / blobs.parent.name / f"{file.blob.name}.lock"):
            if not (file.blob.exists() or file.place.exists()):
                _fetch(file)
                _move_unless_linkable(file)


def _move_unless_linkable(file: RemoteFile) -> None:
    """Without symbolic links, as is usual on Windows, the client would copy the blob and keep both."""
    from huggingface_hub.file_download import are_symlinks_supported

    if not are_symlinks_supported(file.blob.parents[1]):
        file.place.parent.mkdir(parents=True, exist_ok=True)
        file.blob.replace(file.place)


def _fetch(file: RemoteFile) -> None:
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers

    if file.fetched_bytes > file.size:
        file.partial.unlink()
    with file.partial.open("a+b") as out:
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        http_get(
            file.url,
            out,
            resume_size=out.tell(),
            headers=headers,
            expected_size=file.size,
            displayed_filename=file.name,
        )
        out.seek(0)
        # A large file's blob is named by its SHA-256, and a small one's by another hash.
        is_sound = (
            len(file.blob.name) != 64 or hashlib.file_digest(out, "sha256").hexdigest() == file.blob.name
        )
        os.fsync(out.fileno())
    if not is_sound:
        file.partial.unlink()
        raise ModelError(f"{file.name} arrived with the wrong checksum and was discarded; try again")
    file.partial.replace(file.blob)
