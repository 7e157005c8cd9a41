"""Locks that end with their process, where filelock has none: shared ones, and those on folders."""

import errno
import hashlib
import os
import stat
import sys
import tempfile
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import msvcrt

    _AT_ONCE, _EXCLUSIVE, _LOCK_VIOLATION = 1, 2, 33
    _FAR_BYTE = 1 << 30  # Others cannot read a locked byte, so this one lies beyond the content.

    def hold(descriptor: int) -> None:
        """Lock a file until the descriptor is closed. Others can still read it."""
        _lock(descriptor, _EXCLUSIVE)

    def is_held(descriptor: int) -> bool:
        return not _lock(descriptor, _AT_ONCE)

    def _lock(descriptor: int, flags: int) -> bool:
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))
        overlapped = (ctypes.c_uint64 * 4)(0, 0, _FAR_BYTE, 0)
        if ctypes.WinDLL("kernel32", use_last_error=True).LockFileEx(handle, flags, 0, 1, 0, overlapped):
            return True
        if ctypes.get_last_error() != _LOCK_VIOLATION:
            raise ctypes.WinError(ctypes.get_last_error())
        return False

    def open_for_locking(folder: Path, *, follow_link: bool = True) -> int:
        """Windows cannot lock a folder, so a temporary file that is named after it stands in."""
        links = stat.IO_REPARSE_TAG_SYMLINK, stat.IO_REPARSE_TAG_MOUNT_POINT
        if not follow_link and folder.lstat().st_reparse_tag in links:
            raise OSError(errno.ELOOP, f"{folder.name} is a link")
        name = hashlib.sha256(os.fsencode(os.path.normcase(folder.resolve()))).hexdigest()
        flags = os.O_RDWR | os.O_CREAT | os.O_TEMPORARY
        return os.open(Path(tempfile.gettempdir(), f"sluice-{name[:32]}.lock"), flags)

else:
    import fcntl

    def hold(descriptor: int) -> None:
        """Lock a file until the descriptor is closed. Others can still read it."""
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    def is_held(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def open_for_locking(folder: Path, *, follow_link: bool = True) -> int:
        """Return a descriptor with which `filelock.lock_descriptor` locks the folder."""
        return os.open(folder, os.O_RDONLY | (0 if follow_link else os.O_NOFOLLOW))
