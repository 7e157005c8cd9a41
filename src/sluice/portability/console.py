"""Terminals and the pipes of the standard streams."""

import errno
import io
import os
import sys
from typing import IO, Any

if sys.platform == "win32":
    import _winapi
    import ctypes
    import msvcrt
    import stat

    _ESCAPE_SEQUENCES = 0x0005  # ENABLE_PROCESSED_OUTPUT and ENABLE_VIRTUAL_TERMINAL_PROCESSING

    def is_terminal(stream: IO[Any]) -> bool:
        """`isatty` is also true of NUL."""
        return stream.isatty() and _mode(stream) is not None

    def takes_styles(stream: IO[Any]) -> bool:
        """A console obeys escape sequences only once it is asked to."""
        mode = _mode(stream) if stream.isatty() and os.environ.get("TERM") != "dumb" else None
        set_mode = ctypes.windll.kernel32.SetConsoleMode
        return mode is not None and bool(set_mode(_handle(stream), mode | _ESCAPE_SEQUENCES))

    def is_ready(stream: io.BufferedReader) -> bool:
        """Return whether a read would not wait. A pipe claims to be seekable here."""
        if not stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
            return not is_terminal(stream)
        try:
            return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(stream.fileno()))[0])
        except BrokenPipeError:
            return True

    def _handle(stream: IO[Any]) -> ctypes.c_void_p:
        return ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))

    def _mode(stream: IO[Any]) -> int | None:
        mode = ctypes.c_uint32()
        found = ctypes.windll.kernel32.GetConsoleMode(_handle(stream), ctypes.byref(mode))
        return mode.value if found else None

else:
    import select

    def is_terminal(stream: IO[Any]) -> bool:
        return stream.isatty()

    def takes_styles(stream: IO[Any]) -> bool:
        return os.environ.get("TERM", "dumb") != "dumb" and stream.isatty()

    def is_ready(stream: io.BufferedReader) -> bool:
        """Return whether a read would not wait."""
        return stream.seekable() or bool(select.select([stream], [], [], 0)[0])


def write_as_posix_does(stream: object) -> None:
    """On Windows, keep a pipe or a file from getting an old code page and changed line endings."""
    if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper) and not stream.isatty():
        encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
        stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")


def is_closed_pipe(error: BaseException) -> bool:
    """Windows' C library reports a write to a closed pipe as an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)
