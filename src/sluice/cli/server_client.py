"""Calls a Sluice server. `http.client` is quick to import, uses no proxy and follows no redirect."""

import json
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from sluice.cli.local_server import KEY_VARIABLE
from sluice.errors import ContextError, InputError, SluiceError
from sluice.util.json_values import parsed_or_none

PATIENCE_SECONDS = 10  # for a connection or a GET; a POST may wait for a model to load


class Client:
    def __init__(self, url: str) -> None:
        self.url = url

    def call(self, path: str, body: object = None, *, expect: str) -> dict[str, Any]:
        """GET `path`, or POST `body` to it. `expect` is a field that Sluice's response has."""
        with self.open(path, body) as response, self._failures():
            fields = _parsed(response.read())
        if expect not in fields:
            raise self._foreign(path)
        return fields

    @contextmanager
    def open(self, path: str, body: object = None) -> Iterator[HTTPResponse]:
        """Yield a successful response. Leaving the block closes the connection, which cancels the request."""
        parts = urlsplit(self.url)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        with closing(kind(parts.netloc, timeout=PATIENCE_SECONDS)) as connection:
            with self._failures():
                connection.connect()
                connection.sock.settimeout(PATIENCE_SECONDS if body is None else None)
                connection.request(method, parts.path + path, data, _headers())
                if (response := connection.getresponse()).status != 200:
                    raise self._refusal(path, _parsed(response.read()), response.status)
            with response:
                yield response

    def events(self, response: HTTPResponse) -> Iterator[dict[str, Any]]:
        """Yield the chunks of an OpenAI stream, which must come to its end."""
        with self._failures():
            for line in response:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    if "error" in (chunk := _parsed(line.removeprefix(b"data: "))):
                        raise self._refusal("a stream", chunk, response.status)
                    yield chunk
            raise ConnectionError("the answer broke off")

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException) as error:
            reason = getattr(error, "strerror", None) or error
            raise SluiceError(
                f"the server at {self.url} does not answer ({reason!s:.80}); check that it is running"
            ) from error

    def _refusal(self, path: str, fields: dict[str, Any], status: int) -> SluiceError:
        match fields:
            case {"error": {"code": "invalid_api_key"}}:
                return SluiceError(f"the server at {self.url} needs its key; put that in {KEY_VARIABLE}")
            case {"error": {"code": "context_length_exceeded", "message": str(message)}}:
                return ContextError(f"{message} on the server")
            case {"error": {"code": "request_too_large", "message": str(message)}}:
                return ContextError(f"the server at {self.url}: {message}")  # A chat then drops old turns.
            case {"error": {"message": str(message)}}:
                return (InputError if status == 400 else SluiceError)(f"the server at {self.url}: {message}")
        return self._foreign(path)

    def _foreign(self, path: str) -> SluiceError:
        return SluiceError(f"{self.url} does not answer {path} as Sluice does; check the address")


def _headers() -> dict[str, str]:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} has odd characters; give the server's key")
    authorization = {"authorization": f"Bearer {key}"} if key else {}
    return {"content-type": "application/json", **authorization}


def _parsed(content: bytes) -> dict[str, Any]:
    fields = parsed_or_none(content.decode(errors="replace"))
    return fields if isinstance(fields, dict) else {}
