"""The server's log: a line for each request, and never the text of one."""

import logging
import re

import pytest
import servers
from servers import wait_until

import sluice
from sluice.engine.events import End
from sluice.server import request_log

SECRET = "xyzzy"
CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": f"Say {SECRET}"}]
TOOL = {
    "name": "f",
    "description": "d",
    "parameters": {"type": "object", "properties": {"a": {"type": "string"}}},
}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": "a", "tool_calls": [CALL]},
            {"role": "tool", "content": "a", "tool_call_id": "1"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
        "stop": ["a"],
        "tool_choice": "auto",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"schema": {"type": "string", "pattern": "a"}},
        },
        "max_tokens": 1,
    },
    "/v1/completions": {"prompt": "a", "grammar": 'root ::= "a"', "logit_bias": {"1": 1}, "max_tokens": 1},
    "/v1/messages": {
        "system": "a",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}],
        "max_tokens": 1,
    },
    "/v1/responses": {"input": [{"type": "message", "role": "user", "content": "a"}], "max_output_tokens": 1},
    "/api/chat": {
        "messages": [{"role": "user", "content": "a"}],
        "format": "json",
        "options": {"num_predict": 1},
    },
    "/detokenize": {"tokens": [1]},
}
INTRUDERS = [SECRET, f"a; {SECRET}; ' {SECRET} ({SECRET}\n", f"{SECRET}; " * 40, [SECRET], {SECRET: [SECRET]}]


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "sluice.server")

    def lines(count):
        wait_until(lambda: len(caplog.messages) >= count)
        return caplog.messages

    return lines


@pytest.fixture(scope="module")
def server(tiny_model):
    with (
        sluice.Engine(tiny_model("llama3"), device="cpu") as engine,
        servers.scripted(engine=engine) as server,
    ):
        yield server


def test_a_line_has_the_figures_of_its_request(server, lines):
    body = {"messages": MESSAGES, "max_tokens": 5, "ignore_eos": True, "model": SECRET}
    server.http.get("/health")
    server.http.post(CHAT, json=body)
    usage = (reply := server.http.post(CHAT, json=body).json())["usage"]
    server.http.post(CHAT, json=body | {"temperature": -1})
    _, again, refused = lines(3)
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    figures = f"model={reply['model']} prompt={usage['prompt_tokens']} cached={cached} generated=5"
    times = r"first_token=[\d.]+s speed=[\d.]+tok/s finish=length total=[\d.]+s"
    assert cached and re.fullmatch(f"POST {CHAT} 200 {figures} {times}", again)
    assert re.fullmatch(f"POST {CHAT} 400 .*: temperature is -1.*; give a number of 0 or more", refused)


def variations(value, intruder):
    """Yield the value with each of its parts replaced in turn."""
    yield intruder
    if isinstance(value, dict):
        for key, part in value.items():
            yield from (value | {key: each} for each in variations(part, intruder))
    elif isinstance(value, list):
        for at, part in enumerate(value):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in variations(part, intruder))


@pytest.mark.filterwarnings("ignore:the chat template")
@pytest.mark.parametrize("route", BODIES)
def test_no_refusal_puts_a_requests_text_in_the_log(server, lines, route):
    bodies = [body for intruder in INTRUDERS for body in variations(BODIES[route], intruder)]
    quoting = sum(SECRET in server.http.post(route, json=body).text for body in bodies)
    assert quoting and [line for line in lines(len(bodies)) if SECRET in line or "\n" in line] == []


def test_an_unexpected_error_is_logged_without_its_text(lines):
    with servers.scripted() as server:
        server.engine.script = KeyError(SECRET)
        assert server.http.post(CHAT, json={"messages": MESSAGES}).status_code == 500
        text = "\n".join(lines(2))
    assert "stream_chat" in text and "KeyError" in text and SECRET not in text


def test_a_long_prefill_reports_its_progress(lines, monkeypatch):
    monkeypatch.setattr(request_log, "PROGRESS_SECONDS", 0.01)
    monkeypatch.setattr(servers.ScriptedGeneration, "ttft_s", None)
    with servers.scripted() as server:
        server.engine.script = []
        with server.post_unread(CHAT, {"messages": MESSAGES}):
            assert lines(1)[0] == "scripted has read 3 of a prompt's 11 tokens."
            server.engine.started[0].feed(End("stop", 0))
