"""Several models on one port, over scripted engines: loading, making room, fairness and keep-alive times."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import servers
from servers import refusal, wait_until

from sluice.engine.events import End
from sluice.errors import DeviceError, ModelError
from sluice.server import answers
from sluice.server.models import loading
from sluice.server.models.pool import ModelPool
from sluice.server.models.served import ServedModel, ServedModels

CHAT = "/v1/chat/completions"
DONE = End("stop", 0)

pytestmark = servers.ALLOW_TEXT_COMPLETIONS


class Machine:
    """It has room for `places` engines. The models in `slow` answer only when the test feeds them."""

    def __init__(self, places):
        self.places, self.engines, self.events, self.slow, self.errors = places, {}, [], set(), {}
        self.may_load = threading.Event()
        self.may_load.set()

    def load(self, process, served, report):
        if error := self.errors.get(served.name):
            raise error
        while len(self.engines) >= self.places:
            process.neighbours.evict()
        report(0.5)
        assert self.may_load.wait(servers.PATIENCE_SECONDS)
        self.engines[served.name] = engine = servers.ScriptedEngine()
        engine.name, engine.script = served.name, [] if served.name in self.slow else [DONE]
        self.events.append(f"+{served.name}")
        return engine

    def unload(self, engine, frozen):
        assert all(generation.cancelled for generation in engine.started), "a request is still running"
        del self.engines[engine.name]
        self.events.append(f"-{engine.name}")

    def started(self, name, count=1):
        wait_until(lambda: name in self.engines and len(self.engines[name].started) >= count)
        return self.engines[name].started[count - 1]


@pytest.fixture
def serving(monkeypatch):
    @contextmanager
    def serving(places, models=None, **common):
        machine = Machine(places)
        monkeypatch.setattr(loading, "unload", machine.unload)
        named = [ServedModel(name, name, [f"{name}-alias"], **common) for name in "abc"]
        pool = ModelPool(models or ServedModels(named), machine.load)
        with ThreadPoolExecutor(8) as clients, servers.scripted(pool=pool) as server:
            server.machine, server.later = machine, lambda name: clients.submit(ask, server, name)
            try:
                yield server
            finally:
                machine.may_load.set()

    return serving


def body(model, **fields):
    return {"model": model, "messages": [{"role": "user", "content": "Hi"}], **fields}


def ask(server, model, **fields):
    return server.http.post(CHAT, json=body(model, **fields))


def wait_until_due(server, count):
    wait_until(lambda: server.metric("sluice_answers_due") == count)


def test_a_request_picks_its_model_and_the_least_recently_used_makes_room(serving):
    with serving(2) as server:
        names = ["a", "B:latest", "a-alias", "c", "a", "b"]
        assert [ask(server, name).json()["model"] for name in names] == list("abacab")
        assert server.machine.events == ["+a", "+b", "-b", "+c", "-c", "+b"]
        assert [each["name"] for each in server.http.get("/status").json()["models"]] == ["a", "b"]
        assert server.samples("sluice_engine_up", model="b") == [1]
        listed = {each.id: each.max_model_len for each in server.openai.models.list()}
        assert (len(listed), listed["a-alias"], listed["c"]) == (6, 4096, None)


def test_every_route_goes_by_the_model(serving):
    with serving(1) as server:
        message = {"messages": [{"role": "user", "content": "Hi"}]}
        assert server.anthropic.messages.create(model="a", max_tokens=5, **message).model == "a"
        assert server.openai.responses.create(model="b", input="Hi").model == "b"
        assert server.openai.completions.create(model="c", prompt="Hi").model == "c"
        assert server.openai.models.retrieve("a-alias").id == "a"
        for route in "/tokenize", "/v1/messages/count_tokens", "/v1/responses/input_tokens":
            unknown = server.http.post(route, json={"model": "d", "input": "Hi", **message})
            assert unknown.status_code == 404


@pytest.mark.parametrize("name", ["d", "/etc/passwd", "../a", "OWNER/REPO", 7, ["a"]])
def test_an_unknown_name_lists_the_known_ones_and_loads_nothing(serving, name):
    with serving(1) as server:
        response = ask(server, name)
        assert response.status_code in (404, 400) and server.machine.events == []
        assert not isinstance(name, str) or "a, a-alias, b, b-alias, c" in refusal(response, 404).message
        assert refusal(ask(server, None)).code == "missing_required_parameter"


def test_models_that_arrive_later_are_found(serving):
    local = []
    with serving(1, ServedModels([], lambda: list(local))) as server:
        assert "sluice pull" in refusal(ask(server, "new"), 404).message
        assert server.http.get("/v1/models").json()["data"] == []
        local.append(ServedModel("new:latest", "anywhere"))
        assert ask(server, "new").json()["model"] == "new:latest"


def test_a_busy_model_finishes_first_and_cannot_keep_another_out(serving):
    with serving(1) as server:
        machine = server.machine
        machine.slow = {"a"}
        first = server.later("a")
        running = machine.started("a")
        waiting = [server.later("b"), server.later("b")]
        wait_until_due(server, 3)
        wait_until(lambda: server.host._service.models.residents[0].leaving)
        waiting += [server.later("a"), server.later("b")]
        wait_until_due(server, 5)
        assert machine.events == ["+a"] and len(machine.engines["a"].started) == 1
        machine.slow = set()
        running.feed(DONE)
        assert [each.result().status_code for each in (first, *waiting)] == [200] * 5
        assert machine.events == ["+a", "-a", "+b", "-b", "+a"]


def test_an_idle_model_goes_in_place_of_a_busy_one(serving):
    with serving(2) as server:
        machine = server.machine
        machine.slow = {"a", "b"}
        held = [server.later("a"), machine.started("a"), server.later("b"), machine.started("b")]
        third = server.later("c")
        wait_until(lambda: server.host._service.models.residents[0].leaving)
        again = server.later("a")
        wait_until_due(server, 4)
        held[3].feed(DONE)
        assert third.result().status_code == 200
        for generation in held[1], machine.started("a", 2):
            generation.feed(DONE)
        assert again.result().status_code == 200 and machine.events == ["+a", "+b", "-b", "+c"]


def test_a_client_that_leaves_takes_its_claim_with_it(serving):
    with serving(1) as server:
        machine = server.machine
        machine.slow = {"a"}
        first, running = server.later("a"), machine.started("a")
        with server.post_unread(CHAT, body("b")):
            wait_until(lambda: server.host._service.models.residents[0].leaving)
            second = server.later("a")
            wait_until_due(server, 3)
        for generation in running, machine.started("a", 2):
            generation.feed(DONE)
        assert first.result().status_code == second.result().status_code == 200
        assert machine.events == ["+a"]


def test_a_stream_is_kept_alive_while_its_model_loads(serving, monkeypatch):
    monkeypatch.setattr(answers, "SILENCE_SECONDS", 0.01)
    with serving(1) as server:
        server.machine.may_load.clear()
        with server.http.stream("POST", CHAT, json=body("a", stream=True)) as response:
            lines = response.iter_lines()
            assert ": keep-alive" in lines
            wait_until(lambda: server.http.get("/status").json()["loading"] == {"name": "a", "share": 0.5})
            server.machine.may_load.set()
            assert "data: [DONE]" in lines


def test_an_idle_model_is_unloaded_after_its_keep_alive_time(serving):
    with serving(3, keep_alive=0.01) as server:
        server.machine.slow = {"b"}
        held, running = server.later("b"), server.machine.started("b")
        assert ask(server, "a").status_code == 200
        wait_until(lambda: "-a" in server.machine.events)
        assert "-b" not in server.machine.events
        running.feed(DONE)
        assert held.result().status_code == 200
        wait_until(lambda: not server.machine.engines)


def test_a_model_that_fails_to_load_or_to_run_harms_no_other(serving):
    with serving(2) as server:
        machine = server.machine
        machine.errors["b"] = ModelError("b.gguf is truncated")
        assert ask(server, "a").status_code == 200
        assert "b could not be loaded: b.gguf is truncated" in refusal(ask(server, "b"), 500).message
        machine.engines["a"].failure = ModelError("a.gguf has changed")
        assert server.http.get("/health").status_code == ask(server, "a").status_code == 200
        assert machine.events == ["+a", "-a", "+a"]

        machine.errors["b"] = DeviceError("the card has failed")
        assert (ask(server, "b").status_code, server.http.get("/health").status_code) == (500, 503)


def test_stopping_ends_the_wait_for_room(serving):
    with serving(1) as server:
        server.machine.slow = {"a"}
        held, _, waiting = server.later("a"), server.machine.started("a"), server.later("b")
        wait_until_due(server, 2)
        server.host.handle_exit(signal.SIGINT, None)
        assert {refusal(each.result(), 503).code for each in (held, waiting)} == {"shutting_down"}


@pytest.mark.parametrize(
    ("defaults", "fields", "expected"),
    [
        ({"temperature": 0.2, "max_tokens": 9}, {}, {"temperature": 0.2, "max_tokens": 9}),
        ({"temperature": 0.2}, {"temperature": 0}, {"temperature": 0, "max_tokens": 4096}),
        ({"reasoning": False}, {}, {"reasoning": False}),
        ({"reasoning": False}, {"reasoning_effort": "low"}, {"reasoning": True, "reasoning_effort": "low"}),
        ({"reasoning_effort": "none"}, {"thinking": {"type": "enabled"}}, {"reasoning_effort": None}),
        ({"reasoning_effort": "low"}, {"thinking": {"type": "enabled"}}, {"reasoning_effort": "low"}),
        ({"reasoning": False}, {"chat_template_kwargs": {"thinking": True}}, {"reasoning": None}),
    ],
)
def test_a_request_overrides_the_defaults(serving, defaults, fields, expected):
    with serving(1, defaults=defaults) as server:
        assert ask(server, "a", **fields).status_code == 200
        options = server.machine.started("a").options
        assert {name: options.get(name) for name in expected} == expected
        assert server.http.post("/v1/completions", json={"model": "a", "prompt": "x"}).status_code == 200
        assert not {"reasoning", "reasoning_effort"} & server.machine.started("a", 2).options.keys()
