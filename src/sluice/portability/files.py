"""Syncing, renaming and owning files, their holes, and the page cache."""

import ctypes
import errno
import os
import stat
import sys
from contextlib import suppress
from io import FileIO
from pathlib import Path

AT_FDCWD, RENAME_EXCHANGE = -100, 2  # Linux's values


def sync(path: Path) -> None:
    """Wait until a file or a folder is on its drive. Windows syncs only what is open for writing."""
    with suppress(*((OSError,) if path.is_dir() else ())):  # Not every file system can sync a folder.
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def replace(source: Path, target: Path) -> None:
    """Rename a file over a file, or a folder over an empty folder."""
    if sys.platform == "win32" and source.is_dir() and target.is_dir():
        target.rmdir()
    source.replace(target)


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically, or return False if the system cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    names = AT_FDCWD, os.fsencode(first), AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*names, RENAME_EXCHANGE) == 0


def forget_pages(descriptor: int, offset: int = 0, count: int = 0) -> None:
    """Advise Linux to drop these cached bytes, or all. It keeps dirty or mapped ones, and a RAM disk's."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, offset, count, os.POSIX_FADV_DONTNEED)


def next_hole(file: FileIO, offset: int, size: int) -> int:
    """Return where the next hole starts, or the file's size where the system cannot say."""
    if sys.platform != "win32":
        with suppress(OSError):
            return file.seek(offset, os.SEEK_HOLE)
    return size


def is_own(status: os.stat_result) -> bool:
    """Windows reports no owner. There, a folder that is made with mode 0o700 admits no other user."""
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter. Raise PermissionError if it is another's."""
    folder.mkdir(0o700, exist_ok=True)
    if not is_own(status := folder.stat()):
        raise PermissionError(errno.EACCES, f"its {folder.name} belongs to another user")
    if sys.platform != "win32" and stat.S_IMODE(status.st_mode) != 0o700:
        folder.chmod(0o700)
