"""This process's user, signals, limits and children."""

import math
import os
import signal
import sys
from contextlib import suppress
from datetime import datetime
from queue import Empty, SimpleQueue
from threading import Event
from typing import Any

if sys.platform == "win32":
    import ctypes
    import errno

    # Windows kills a process without a signal. Ctrl-Break is its only other way to ask one to end.
    ENDING_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)
    DEAF_CHILD: dict[str, Any] = {"creationflags": 0x200}  # CREATE_NEW_PROCESS_GROUP
    MAX_STACK = 255 << 20
    CTRL_C_POLL_SECONDS: float | None = 0.1  # Ctrl-C does not interrupt a wait for a lock here.

    def user_at_machine() -> str:
        return f"{os.environ.get('USERNAME')}@{os.environ.get('COMPUTERNAME')}"

    def file_limit() -> float:
        return math.inf

    def raise_file_limit() -> None:
        """Windows has no limit on sockets to raise."""

    def socket_error_text(code: int) -> str:
        return f"{errno.errorcode.get(code, code)}: {ctypes.FormatError(code).rstrip('.')}"

else:
    import resource

    ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
    DEAF_CHILD: dict[str, Any] = {"start_new_session": True}  # for a Popen that gets no Ctrl-C
    MAX_STACK = 1 << 30  # the most that a thread is given
    CTRL_C_POLL_SECONDS: float | None = None

    def user_at_machine() -> str:
        return f"{os.getuid()}@{os.uname().nodename}"

    def file_limit() -> float:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

    def raise_file_limit() -> None:
        """Raise the soft limit on open files, commonly only 1,024, since each connection takes one."""
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def socket_error_text(code: int) -> str:
        return os.strerror(code)


def await_wakeup(wakeups: SimpleQueue[None]) -> None:
    """Take one item from the queue, unless Ctrl-C comes first."""
    while True:
        with suppress(Empty):
            return wakeups.get(timeout=CTRL_C_POLL_SECONDS)


def await_event(event: Event) -> None:
    """Wait for the event, unless Ctrl-C comes first."""
    while not event.wait(CTRL_C_POLL_SECONDS):
        pass


def strftime_now(form: str) -> str:
    """Windows writes %#d for a number without padding, and refuses %-d."""
    if sys.platform == "win32":
        form = "%%".join(part.replace("%-", "%#") for part in form.split("%%"))
    return datetime.now().strftime(form)
