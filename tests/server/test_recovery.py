"""A server whose engine fails: what it says, and when it loads the model again."""

import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import servers
from servers import refusal, wait_until
from squeezing import squeezing

import sluice
from sluice.errors import DeviceError, ModelError
from sluice.server import recovery, service

TEXT = "/v1/completions"
ASK = {"prompt": "a", "max_tokens": 6, "temperature": 0, "ignore_eos": True}
RELOADS = "sluice_engine_reloads_total"


class FrailEngine(servers.ScriptedEngine):
    """A load waits for `may_load`, and then raises `load_error` if there is one."""

    def __init__(self):
        super().__init__()
        self.loads, self.load_error, self.may_load = 0, None, threading.Event()
        self.may_load.set()

    def reload(self):
        self.loads += 1
        assert self.may_load.wait(servers.PATIENCE_SECONDS)
        if self.load_error:
            raise self.load_error
        self.failure = None

    def prepare_grammars(self):
        pass


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A clock that stands still until a test moves it. The garbage collector is also left untouched."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(recovery, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(recovery, "collect_frozen", int)
    return clock


@pytest.fixture
def server():
    with servers.scripted(engine=FrailEngine(), drain=servers.PATIENCE_SECONDS) as server:
        server.engine.failure = ModelError("model.gguf has changed")
        yield server
        server.engine.may_load.set()


def ask(server):
    return server.http.post(TEXT, json=ASK)


def test_a_touched_or_replaced_file_is_loaded_again(tiny_model, tmp_path, caplog, clock):
    folder = shutil.copytree(tiny_model("llama3"), tmp_path / "model")
    weights = folder / "model.safetensors"
    with (
        squeezing(),
        sluice.Engine(folder, device="cpu") as engine,
        servers.scripted(engine=engine) as server,
    ):
        expected = ask(server).json()["choices"]
        os.utime(weights, (1, 1))
        assert "has changed" in refusal(ask(server), 503).message
        assert ask(server).json()["choices"] == expected
        assert server.http.get("/health").status_code == 200
        assert caplog.text.count("has changed") == caplog.text.count("is loaded again") == 1

        whole = weights.read_bytes()
        weights.write_bytes(whole[: len(whole) // 2])
        clock.now += 1
        for response in ask(server), ask(server), server.http.get("/health"):
            assert "truncated" in refusal(response, 503).message
        assert (server.metric("sluice_engine_up"), server.metric(RELOADS, outcome="failed")) == (0, 1)
        weights.write_bytes(whole)
        clock.now += 2
        assert ask(server).json()["choices"] == expected
        assert server.metric("sluice_engine_failures_total") == server.metric(RELOADS, outcome="loaded") == 2


def test_requests_wait_for_a_load_while_health_reports_it(server):
    server.engine.may_load.clear()
    with ThreadPoolExecutor(3) as clients:
        answers = [clients.submit(ask, server) for _ in range(3)]
        with server.post_unread(TEXT, ASK):
            wait_until(lambda: server.metric("sluice_answers_due") == 4)
        wait_until(lambda: server.metric("sluice_answers_due") == 3)
        assert refusal(server.http.get("/health"), 503).code == "engine_failed"
        assert server.metric("sluice_engine_up") == 0
        server.engine.may_load.set()
        assert [answer.result().status_code for answer in answers] == [200] * 3
    assert server.engine.loads == server.metric("sluice_engine_up") == 1


def test_the_wait_for_a_load_is_bounded(server, monkeypatch):
    monkeypatch.setattr(service, "RELOAD_WAIT_SECONDS", 0.1)
    server.engine.may_load.clear()
    assert "will load the model again" in refusal(response := ask(server), 503).message
    assert response.headers["retry-after"]


def test_stopping_ends_the_wait_for_a_load(server):
    server.engine.may_load.clear()
    with server.post_unread(TEXT, ASK) as waiting:
        wait_until(lambda: server.metric("sluice_answers_due") == 1)
        server.host.handle_exit(signal.SIGINT, None)
        assert b"shutting_down" in waiting.makefile("rb").read()


@pytest.mark.parametrize("load_error", [None, ModelError("model.gguf is truncated"), KeyError("vocab")])
def test_loads_back_off_whether_they_fail_or_the_engine_fails_again(server, clock, caplog, load_error):
    engine, starts = server.engine, []
    engine.load_error = load_error
    for clock.now in [0, 0.5, 1, 2, 3, 6, 7, 15, 31, 62, 63, 122, 123, 182, 183]:
        engine.failure, before = ModelError("model.gguf has changed"), engine.loads
        loaded = ask(server).status_code == 200
        assert loaded == (engine.loads > before and not load_error)
        starts += [clock.now] * (engine.loads - before)
    assert starts == [0, 1, 3, 7, 15, 31, 63, 123, 183]
    assert not load_error or len(caplog.records) == 2


def test_a_long_healthy_run_ends_the_back_off(server, clock):
    for clock.now in [0, 1, 3, 7, 1000, 1001]:
        server.engine.failure = ModelError("model.gguf has changed")
        assert ask(server).status_code == 200


def test_a_lost_card_is_not_tried_again(server, clock, caplog):
    server.engine.load_error = DeviceError("the card has failed")
    for clock.now in [0, 1000]:
        assert "must be restarted: the card has failed" in refusal(ask(server), 503).message
    assert server.engine.loads == caplog.text.count("the card has failed") == 1
