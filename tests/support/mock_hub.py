"""A small Hugging Face hub on this machine, for the real client."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

REPO = "owner/tiny"
COMMIT, PROPOSED = "a" * 40, "b" * 40
COMMITS = {"refs/pr/7": PROPOSED, PROPOSED: PROPOSED}
ROUTE = re.compile(rf"(/api/models)?/{REPO}(/(revision|resolve)/(?P<revision>[^/]+)(/(?P<name>.+))?)?")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        if hub.failure and path.startswith(hub.failing):
            return self.answer(*hub.failure)
        if route is None:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        revision, name = unquote(route["revision"] or "main"), unquote(route["name"] or "")
        if not (commit := hub.main if revision in ("main", hub.main) else COMMITS.get(revision)):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.files if commit == hub.main else hub.proposed_files
        if not name:
            sizes = hub.states_sizes and "blobs=" in self.path
            siblings = [{"rfilename": name, "size": len(files[name]) if sizes else None} for name in files]
            listing = {"id": REPO, "sha": commit, "siblings": siblings}
            return self.answer(200, {}, json.dumps(listing).encode())
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        if "Range" in self.headers and hub.sends_ranges:
            return self.answer_range(files[name])
        if self.command == "GET":
            hub.fetched.add(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.answer(
            200, {"ETag": f'"{etag}"', "X-Repo-Commit": commit}, files[name][:: -1 if hub.garbles else 1]
        )

    do_HEAD = do_GET

    def answer_range(self, data):
        """As the hub does, it first redirects to a signed address."""
        if not urlsplit(self.path).query:
            return self.answer(302, {"Location": f"{self.path}?signed"})
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"])
        first, part = int(span[1]), data[int(span[1]) : int(span[2] or len(data)) + 1]
        if not span[2]:
            self.server.resumed.append(first)
        self.server.parts.append((len(part), self.headers["Authorization"]))
        return self.answer(206, {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}, part)

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client may leave without reading.
                self.wfile.write(body[: self.server.cut_after if "ETag" in headers else None])

    def log_message(self, *arguments):
        """Keeps standard error for what Sluice prints."""


@contextmanager
def serving(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.fetched, server.failure = {}, [], set(), None
        server.failing, server.proposed_files, server.parts, server.sends_ranges = "/", {}, [], True
        server.states_sizes, server.main, server.cut_after, server.resumed = True, COMMIT, None, []
        server.garbles = False
        endpoint, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

        def resolve_only_the_server(host, port, *arguments, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"the client tried to reach {host}:{port}")
            return resolve(host, port, *arguments, **options)

        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_server)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
