"""A `sluice serve` process, and a client light enough that what it times is the server."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sluice.errors import SluiceError

HOST = "127.0.0.1"
API_KEY = "benchmark"  # It is given explicitly, so that a key in the environment does not apply.
START_S = 300
ANSWER_S = 600


@dataclass(frozen=True)
class Answer:
    """Times are `time.perf_counter` values. `first_text` is None if no token gave any."""

    sent: float
    first_text: float | None
    ended: float
    usage: dict[str, Any]


@contextmanager
def serving(flags: Sequence[str]) -> Iterator[int]:
    """Start a server, and yield its port once it is healthy."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", HOST, "--port", str(port), "--api-key", API_KEY]
    process = subprocess.Popen(
        [sys.executable, "-m", "sluice", "serve", *address, *flags], stdout=sys.__stderr__
    )
    try:
        deadline = time.monotonic() + START_S
        while not _healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SluiceError("the server did not start; see its messages above")
            time.sleep(0.1)
        yield port
    finally:
        process.kill()
        process.wait()


def stream_together(port: int, route: str, bodies: Sequence[dict[str, Any]]) -> list[Answer]:
    """Send the requests at once, each on a connection of its own. Nothing is parsed until all have ended."""
    streamed = {"model": "any", "stream": True, "stream_options": {"include_usage": True}}
    requests = [_request("POST", route, json.dumps(streamed | body).encode()) for body in bodies]

    async def exchange() -> list[tuple[float, list[tuple[float, bytes]]]]:
        async with asyncio.timeout(ANSWER_S):
            connections = [await asyncio.open_connection(HOST, port) for _ in requests]
            pairs = zip(connections, requests, strict=True)
            return await asyncio.gather(*(_chunks(*connection, request) for connection, request in pairs))

    return [_answer(sent, chunks) for sent, chunks in asyncio.run(exchange())]


def _request(method: str, route: str, body: bytes = b"") -> bytes:
    head = (
        f"{method} {route} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {API_KEY}\r\n"
        f"Connection: close\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def _healthy(port: int) -> bool:
    try:
        with socket.create_connection((HOST, port), timeout=1) as connection:
            connection.sendall(_request("GET", "/health"))
            return connection.recv(64).startswith(b"HTTP/1.1 200")
    except OSError:
        return False


async def _chunks(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, request: bytes
) -> tuple[float, list[tuple[float, bytes]]]:
    """Return when the request was sent, and each chunk of its answer with the time that it came."""
    sent, chunks = time.perf_counter(), []
    writer.write(request)
    try:
        if not (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise SluiceError(f"the server refused a request: {(await reader.read()).decode()}")
        while size := int(await reader.readuntil(b"\r\n"), 16):
            data = await reader.readexactly(size + 2)
            chunks.append((time.perf_counter(), data[:size]))
        return sent, chunks
    finally:
        writer.close()


def _answer(sent: float, chunks: Sequence[tuple[float, bytes]]) -> Answer:
    first_text, pending = None, b""
    for arrived, data in chunks:
        *events, pending = (pending + data).split(b"\n\n")
        for event in (json.loads(event[5:]) for event in events if event.startswith(b"data: {")):
            if "error" in event:
                raise SluiceError(f"a request failed: {event['error']['message']}")
            texts = (
                choice.get("text") or choice.get("delta", {}).get("content") for choice in event["choices"]
            )
            if first_text is None and any(texts):
                first_text = arrived
            if event.get("usage"):
                return Answer(sent, first_text, arrived, event["usage"])
    raise SluiceError("a stream ended without its usage; see the server's messages above")
