"""Bodies, the queue, and clients that leave or stop reading."""

import asyncio
import json
import signal
import threading
from contextlib import ExitStack

import openai
import pytest
import servers
from servers import refusal, wait_until

from sluice.engine.status import Status
from sluice.events import Content, End
from sluice.server.http import bodies, connections
from sluice.server.runs import MAX_PAUSE_SECONDS, Waker

pytestmark = servers.ALLOW_TEXT_COMPLETIONS

TEXT = "/v1/completions"


@pytest.fixture
def server():
    with servers.scripted(max_queue=1, drain=servers.PATIENCE_SECONDS) as server:
        yield server


def started(server, count=1):
    wait_until(lambda: len(server.engine.started) >= count)
    return server.engine.started[count - 1]


def test_bodies_that_are_refused(server):
    values = b"NaN", b"-Infinity", b"1e999", b"9" * 5000, b'"\xff"'
    nested = [b"[" * depth + b"]" * depth for depth in (bodies.MAX_DEPTH + 1, 100_000)]
    for raw in b"", b"[]", b"{", *(b'{"prompt": "a", "x": %s}' % value for value in (*values, *nested)):
        assert "the body" in refusal(server.http.post(TEXT, content=raw)).message
    refusal(server.http.post(TEXT, content=b"{}", headers={"content-encoding": "gzip"}), 415)
    assert not server.engine.started


def test_a_body_may_have_a_bom_and_any_content_type(server):
    raw = b'\xef\xbb\xbf{"prompt":\r\n"\\ud83e\\uddab"}'
    assert server.http.post(TEXT, content=raw, headers={"content-type": "text/plain"}).status_code == 200
    assert started(server).prompt == "🦫"


@pytest.mark.parametrize(
    ("escaped", "read"),
    [("a\\ud83d", "a\ufffd"), ("\\uDE00\\ud83d\\ude00", "\ufffd😀"), ("\\\\ud83d", "\\ud83d")],
)
def test_half_of_a_surrogate_pair_is_replaced(server, escaped, read):
    raw = f'{{"prompt": "{escaped}", "stop": "{escaped}", "echo": true, "{escaped}": 1}}'
    assert server.http.post(TEXT, content=raw).json()["choices"][0]["text"] == read
    assert (started(server).prompt, started(server).options["stop"]) == (read, [read])


def test_a_body_over_the_size_limit_is_a_413(server):
    largest = b'{"prompt": "a"}'.ljust(bodies.MAX_TEXT_BYTES)
    assert server.http.post(TEXT, content=largest).status_code == 200
    attached = b'{"prompt": "a", "x": "data:image/png;base64,%s"}'
    fits = attached % (b"A" * (bodies.MAX_BODY_BYTES - len(attached) + 2))
    assert server.http.post(TEXT, content=fits).status_code == 200
    for content in largest + b" ", fits + b" ", iter([fits, b" "]):  # the last states no length
        assert refusal(server.http.post(TEXT, content=content), 413).code == "request_too_large"


def test_a_body_that_stops_arriving_is_a_408(server, monkeypatch):
    assert bodies.BODY_SECONDS < connections.REST_SECONDS
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.05)
    server.http.headers["content-length"] = "1000"
    with server.post_unread(TEXT, {}) as connection:
        answer = connection.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 408") and b"connection: close" in answer


def test_unknown_routes_and_methods(server):
    assert "/v1/moderations" in refusal(server.http.post("/v1/moderations"), 404).message
    refusal(response := server.http.get(TEXT), 405)
    assert response.headers["allow"] == "POST"


def test_a_full_queue_is_a_429_until_it_has_room(server):
    server.engine.script = []
    assert refusal(server.http.post(TEXT, json={"prompt": ["a", "b"], "n": 2})).param == "n"
    with server.post_unread(TEXT, {"prompt": "a", "n": 3}) as connection:
        started(server, 3)
        with pytest.raises(openai.RateLimitError) as caught:
            server.openai.completions.create(model="m", prompt="a", stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        for generation in server.engine.started:
            generation.feed(End("stop", 0))
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    server.engine.script = [End("stop", 0)]
    assert server.http.post(TEXT, json={"prompt": "a", "n": 3}).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[], [Content("So")]])
def test_a_disconnect_cancels_every_choice(server, stream, script):
    server.engine.script = script
    with server.post_unread(TEXT, {"prompt": "a", "n": 2, "stream": stream}):
        assert not started(server, 2).cancelled
    server.wait_until_idle()
    assert [generation.cancelled for generation in server.engine.started] == [True, True]
    assert server.metric("sluice_answers_total", finish_reason="cancelled") == 2


def flood(server):
    """Make the next answer endless, and never short of events. The list grows by one for each poll."""
    polls, begin = [], server.engine.stream_chat

    def endless(prompt, **options):
        server.engine.stream_chat = begin
        generation = begin(prompt, **options)

        def poll():
            polls.append(generation.feed())
            return [Content("x" * 50_000)]

        generation.poll = poll
        return generation

    server.engine.stream_chat = endless
    return polls


def test_a_client_that_stops_reading_is_not_buffered_for_and_then_dropped(server, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.5)
    polls = flood(server)
    with server.post_unread(TEXT, {"prompt": "a", "stream": True}):
        stalled = started(server)
        assert server.http.post(TEXT, json={"prompt": "b"}).status_code == 200
        wait_until(lambda: stalled.cancelled)
    assert 0 < len(polls) < 400  # what the kernel's socket buffers take


def test_a_stream_that_always_has_events_lets_others_through(server):
    flood(server)
    with server.http.stream("POST", TEXT, json={"prompt": "a", "stream": True}) as response:
        done = threading.Event()
        reader = threading.Thread(target=lambda: any(done.is_set() for _ in response.iter_raw()))
        reader.start()
        with ExitStack() as cleanup:
            cleanup.callback(reader.join)
            cleanup.callback(done.set)
            assert server.http.post(TEXT, json={"prompt": "b"}).status_code == 200


@pytest.mark.parametrize("signals", [[signal.SIGINT], [signal.SIGTERM, signal.SIGTERM]])
def test_stopping_at_once_gives_every_client_an_error(server, signals):
    server.engine.script = [Content("So")]
    with server.post_unread(TEXT, {"prompt": "a"}) as waiting:
        started(server)
        chunks = server.openai.completions.create(model="m", prompt="a", stream=True)
        for number in signals:
            server.host.handle_exit(number, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        head, _, body = waiting.makefile("rb").read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 503") and json.loads(body)["error"]["code"] == "shutting_down"


def test_the_drain_is_bounded():
    with servers.scripted(drain=0.2) as server:
        server.engine.script = [Content("So")]
        chunks = server.openai.completions.create(model="m", prompt="a", stream=True)
        server.host.handle_exit(signal.SIGTERM, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)


def test_the_tokens_of_a_step_wake_the_event_loop_once():
    async def step():
        loop, calls = asyncio.get_running_loop(), []
        schedule = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda callback: calls.append(schedule(callback))
        waker = Waker()
        for _ in range(2):
            events = [asyncio.Event() for _ in range(16)]
            for event in events:
                waker.wake(event)
            await asyncio.gather(*(event.wait() for event in events))
            await asyncio.sleep(2 * MAX_PAUSE_SECONDS)  # A step within the pause needs no wake-up at all.
        del loop.call_soon_threadsafe
        return len(calls)

    assert asyncio.run(step()) == 2


def test_metrics_report_the_part_of_the_cache_that_is_in_ram():
    with servers.scripted() as server:
        server.engine.status = lambda: Status(ram_pages=1, ram_states=2, spilled_pages=3, restored_pages=4)
        names = "kv_pages_in_ram", "states_in_ram", "kv_pages_spilled_total", "kv_pages_restored_total"
        assert [server.metric(f"sluice_{name}") for name in names] == [1, 2, 3, 4]
