"""Servers for tests, on free loopback ports: a real process, or the real app over a scripted engine."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import sluice
from sluice.engine.events import End
from sluice.engine.status import Status
from sluice.kernels.offload.usage import ByTier, Tiers
from sluice.server.http.access import Access
from sluice.server.http.hosting import HttpServer
from sluice.server.http.listener import listen, url_of
from sluice.server.models.pool import ModelPool
from sluice.server.models.served import ServedModel, short_name
from sluice.server.service import Service

try:
    import httpx2 as httpx
except ImportError:
    import httpx

PATIENCE_SECONDS = 120
ALLOW_TEXT_COMPLETIONS = pytest.mark.filterwarnings("ignore:deprecated")  # the client frowns on them
SEARCH_PATH = [str(Path(sluice.__file__).parents[1]), os.environ.get("PYTHONPATH")]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "SLUICE_API_KEY"}
ENVIRONMENT["PYTHONPATH"] = os.pathsep.join(filter(None, SEARCH_PATH))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def refusal(response, status=400):
    """Return the error of a refused request, which must have OpenAI's shape and a message of one line."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"} and "\n" not in error["message"]
    return SimpleNamespace(**error)


class Server:
    """`http`, `openai` and `anthropic` are clients that carry the key, never retry and use no proxy."""

    def __init__(self, url, key, cleanup):
        self.url, self.port = url, int(url.rpartition(":")[2])

        def client(**settings):
            return cleanup.enter_context(httpx.Client(trust_env=False, timeout=PATIENCE_SECONDS, **settings))

        self.http = client(base_url=url, headers={"authorization": f"Bearer {key}"} if key else {})
        shared = {"api_key": key or "none", "max_retries": 0, "timeout": PATIENCE_SECONDS}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", http_client=client(), **shared)
        self.anthropic = anthropic.Anthropic(base_url=url, http_client=client(), **shared)

    def post_unread(self, path, body):
        """Return a socket that has sent a request, and takes little of the answer until the test reads it."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(("127.0.0.1", self.port))
        raw = json.dumps(body)
        headers = {"host": "127.0.0.1", "content-length": len(raw), **self.http.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n{raw}".encode())
        return connection

    def metric(self, name, **labels):
        return sum(self.samples(name, **labels))

    def samples(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples or labels, f"there is no metric {name}"
        return [sample.value for sample in samples if labels.items() <= sample.labels.items()]

    def wait_until_idle(self):
        """Wait until no answer is due, and every page and slot is back."""
        names = "answers_due", "sequences_running", "sequences_waiting", "kv_pages_held", "states_held"
        wait_until(lambda: not any(self.metric(f"sluice_{name}") for name in names))


@contextmanager
def serve(model, *flags, key=None, program=("-m", "sluice"), device="cpu", variables=None):
    """Run `sluice serve`. The server also has its `process`, and `log()` for what that has written."""
    command = [
        sys.executable,
        *program,
        "serve",
        *(["-m", model] if model else []),
        "--port",
        0,
        "--threads",
        1,
    ]
    environment = ENVIRONMENT | ({"SLUICE_API_KEY": key} if key else {}) | (variables or {})
    with ExitStack() as cleanup:
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))) / "log"
        if device == "cpu":  # The server records its address there, where `sluice run` would find it.
            environment = {"SLUICE_CACHE": str(path.parent)} | environment
        elif "--draft" not in flags:  # On a card a tree rounds differently, and tests compare texts.
            command += ["--draft", "none"]
        output = cleanup.enter_context(path.open("wb"))
        words = map(str, [*command, "--device", device, *flags])
        process = subprocess.Popen(words, env=environment, stdout=output, stderr=output)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)

        def log():
            return path.read_text(encoding="utf-8", errors="replace")

        def address():
            assert process.poll() is None, log()
            return re.search(r"Serving .* at (http://\S+) ", log())

        server = Server(wait_until(address)[1], key, cleanup)
        server.process, server.log = process, log
        yield server
        own = re.sub(r".*\(ServeController .*", "", log())  # Ray's, which may log a dead replica that way
        assert "Traceback" not in own, log()


class ScriptedGeneration:
    """Gives the events it is fed, one a poll if they are fed before it starts."""

    prompt_tokens, cached_tokens, ttft_s, decode_tok_s, token_ids = 11, 3, 0.01, None, ()
    steps, tokens_per_step, kept_tokens, read_tokens, submitted_at = 0, None, None, 3, 0.0

    def __init__(self, prompt, options, events):
        self.prompt, self.options, self.cancelled = prompt, options, False
        self._batches, self._callback = [[event] for event in events], lambda: None

    def feed(self, *events):
        self._batches.append(list(events))
        self._callback()

    def poll(self):
        if len(self._batches) > 1:
            self._callback()
        return self._batches.pop(0) if self._batches else []

    def notify(self, callback):
        self._callback = callback
        callback()

    def cancel(self):
        self.cancelled = True


class ScriptedEngine:
    """Answers every request with `script`: events that end with an `End`, or else the test feeds the rest.

    `started` holds the generations, each with the `prompt` (or messages) and `options` it was given.
    If `script` is an exception, it is raised instead. `failure` is what `status` reports.
    """

    name, context, compress, device = "scripted", 4096, None, "cpu"
    sees_images, image_refusal = False, "scripted reads only text; choose another model"

    def __init__(self):
        self.script, self.started, self.failure = [End("stop", 0)], [], None

    def stream_chat(self, messages, **options):
        if isinstance(self.script, Exception):
            raise self.script
        self.started.append(generation := ScriptedGeneration(messages, options, self.script))
        return generation

    @property
    def _intake(self):
        return self

    def longest_answer(self):
        return self.context

    def prepare_chat(self, messages, options):
        return SimpleNamespace(given=messages, compresses=False, cancelled=threading.Event())

    def prepare_prompts(self, prompts, options):
        return [self.prepare_chat(prompt, options) for prompt in prompts]

    def start(self, prepared, options):
        return [self.stream_chat(prompt.given, **options) for prompt in prepared]

    def encode_chat(self, messages, **options):
        return [0] * self.stream_chat(messages, **options).prompt_tokens

    def tiers(self):
        return Tiers(ByTier())

    def status(self):
        return Status(self.failure, max_batch=2)


def pool_of(engine):
    served = ServedModel(short_name(engine.name), engine.name, (), {"compress": engine.compress})
    return ModelPool.of(engine, served)


@contextmanager
def scripted(key=None, origins=(), max_queue=8, drain=0, engine=None, pool=None):
    """Run the real app and HTTP server on a thread here. The server has its `engine` and `host`."""
    engine, ready = engine or ScriptedEngine(), threading.Event()
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(listen("127.0.0.1", 0))
        host = HttpServer(Service(pool or pool_of(engine), max_queue), Access(key, origins), drain, ready.set)
        thread = threading.Thread(target=host.run, args=([listener],), daemon=True)
        thread.start()
        cleanup.callback(thread.join, PATIENCE_SECONDS)
        cleanup.callback(host.handle_exit, signal.SIGINT, None)
        assert ready.wait(PATIENCE_SECONDS)
        server = Server(url_of(listener), key, cleanup)
        server.engine, server.host = engine, host
        yield server
