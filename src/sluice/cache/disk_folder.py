"""The prompt cache's folder: private, checksummed files of a bounded total size, shared by processes.

    DIR/sluice-prompts/lock           held by whoever adds a file or makes room
    DIR/sluice-prompts/size           at least the bytes of all entries, so that few writes need a scan
    DIR/sluice-prompts/draft          the file being written
    DIR/sluice-prompts/MODEL/L-T-H.kv an entry: a piece that ends at token L, of table T, with the hash H

A file's modification time is when it was last used. Nothing is synced, as a torn file fails its checksum.
"""

import errno
import os
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sluice.errors import InputError
from sluice.portability.files import make_private

FORMAT = b"sluice prompt cache 1\n"
HEADER_BYTES = 128
ROOT = "sluice-prompts"
MODEL_NAME, ENTRY_NAME = re.compile(r"[0-9a-f]{32}"), re.compile(r"(\d+)-(\d+|end)-[0-9a-f]{32}\.kv")
LOCK_SECONDS = 30
TRIMMED_SHARE = 0.9  # Making room goes down to this share of the limit, so that it is seldom needed.


class _Entry(NamedTuple):
    """Entries sort in the order of eviction. Among those used together, a prefix outlasts what follows it."""

    used_ns: int
    earliness: int
    size: int
    path: str


def open_root(folder: str) -> Path:
    """Make our own folder inside the user's, or refuse one that cannot serve. A full disk is no refusal."""
    root = Path(os.path.expanduser(folder)).absolute() / ROOT  # noqa: PTH111 (pathlib's raises on ~unknown)
    try:
        _make_private(root)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
            reason = getattr(error, "strerror", error)
            raise InputError(
                f"prompt_cache is {folder!r}, which cannot be used ({reason}); give a folder of your own"
            ) from error
    return root


class DiskFolder:
    """One model's entries. `limit` is for all the models under `root`."""

    def __init__(self, root: Path, model: str, limit: int) -> None:
        self.root, self.limit, self._own = root, limit, root / model
        self._counted = False  # The stated size is trusted only after this process has checked it once.

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self._own))  # noqa: PTH208 (a Path for each file is slow)
        except OSError:
            return set()

    def read(self, name: str, out: memoryview) -> bool:
        """Fill `out`. Return False unless the file is just what `write` makes for that name and size."""
        try:
            with (self._own / name).open("rb") as file:
                header = file.read(HEADER_BYTES)
                return file.readinto(out) == len(out) and not file.read(1) and header == _header(name, out)
        except OSError:
            return False

    def mark_used(self, name: str, time_ns: int) -> bool:
        """Return False if there is no such entry."""
        try:
            os.utime(self._own / name, ns=(time_ns, time_ns))
        except FileNotFoundError:
            return False
        return True

    def remove(self, name: str) -> None:
        with suppress(OSError):
            (self._own / name).unlink()

    def write(self, entries: dict[str, memoryview], time_ns: int, keep: Collection[str]) -> None:
        """Add entries, and evict any but `keep` for room. Those, with the new ones, must fit the limit."""
        from filelock import FileLock  # A start without a prompt cache does not pay for this import.

        headers = {name: _header(name, content) for name, content in entries.items()}
        draft = self.root / "draft"
        _make_private(self.root)
        with FileLock(self.root / "lock", timeout=LOCK_SECONDS, mode=0o600):
            try:
                self._make_room(sum(HEADER_BYTES + len(content) for content in entries.values()), keep)
                for name, content in entries.items():
                    self._own.mkdir(0o700, exist_ok=True)
                    _write_private(draft, headers[name], content)
                    os.utime(draft, ns=(time_ns, time_ns))
                    draft.replace(self._own / name)
            finally:
                draft.unlink(missing_ok=True)

    def _make_room(self, needed: int, keep: Collection[str]) -> None:
        """The size is raised before anything is written, so a killed process can only leave it too high."""
        counter, total = self.root / "size", None
        with suppress(FileNotFoundError, ValueError):
            total = int(counter.read_bytes()) + needed
        if total is None or not needed <= total <= self.limit or not self._counted:
            total, self._counted = self._trim(needed, keep), True
        _write_private(counter, b"%d" % total)

    def _trim(self, needed: int, keep: Collection[str]) -> int:
        folders = [each for each in self.root.iterdir() if MODEL_NAME.fullmatch(each.name)]
        entries = sorted(entry for folder in folders for entry in _entries(folder))
        total = needed + sum(entry.size for entry in entries)
        goal = self.limit * TRIMMED_SHARE if total > self.limit else self.limit
        for entry in entries:
            if total <= goal:
                break
            if (path := Path(entry.path)).name not in keep:
                path.unlink(missing_ok=True)
                total -= entry.size
        for folder in folders:
            with suppress(OSError):  # Only an empty folder goes.
                folder.rmdir()
        return total


def _entries(folder: Path) -> Iterator[_Entry]:
    if folder.is_symlink() or not folder.is_dir():
        return
    with os.scandir(folder) as files:
        for file in files:
            if (match := ENTRY_NAME.fullmatch(file.name)) and file.is_file(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    yield _Entry(status.st_mtime_ns, -int(match[1]), status.st_size, file.path)


def _header(name: str, content: memoryview) -> bytes:
    return (FORMAT + f"{name}\n{zlib.crc32(content):08x}\n".encode()).ljust(HEADER_BYTES, b"\0")


def _write_private(path: Path, *parts: bytes | memoryview) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines(parts)


def _make_private(root: Path) -> None:
    with suppress(FileExistsError):  # If it is a file, the next line says so more clearly.
        root.parent.mkdir(0o700, parents=True)
    make_private(root)
