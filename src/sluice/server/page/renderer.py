"""Renders Markdown in a process of its own.

Parsing and colouring are pure Python, and one regular expression can hold the GIL for seconds. In the
server's process, that would stall the engine's thread between its steps.
"""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from sluice.portability.process import DEAF_CHILD
from sluice.server.errors import ApiError
from sluice.server.http.wire import dumps

PATIENCE_SECONDS = 10
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("markdown.py")))


class Renderer:
    """The process starts with the first text, and ends when the server's end of its pipe closes."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "sluice-markdown")
        self._process: subprocess.Popen[bytes] | None = None

    async def render(self, text: str) -> bytes:
        """Returns the JSON of `markdown.render`."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, text)

    def _exchange(self, text: str) -> bytes:
        if self._process is None or self._process.poll() is not None:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(_COMMAND, stdin=pipe, stdout=pipe, **DEAF_CHILD)
        process = self._process
        assert process.stdin and process.stdout
        deadline = threading.Timer(PATIENCE_SECONDS, process.kill)
        deadline.start()
        with suppress(OSError):
            process.stdin.write(f"{dumps(text)}\n".encode())
            process.stdin.flush()
        reply = process.stdout.readline()
        deadline.cancel()
        if not reply.endswith(b"\n"):
            process.communicate()
            raise ApiError(503, f"the text was not formatted within {PATIENCE_SECONDS} s; send less")
        if reply.isspace():
            raise ApiError(413, "the text gives too much HTML; send less", "request_too_large")
        return reply
