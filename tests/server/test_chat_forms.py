"""What a chat request becomes for the engine, and replies that no tiny model writes."""

import json
import math
import tempfile
import tracemalloc

import openai
import pytest
import servers
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import completion_create_params
from servers import refusal

from sluice.errors import ModelError
from sluice.events import CallArguments, CallStart, Content, End, Logprob, Reasoning

pytestmark = servers.ALLOW_TEXT_COMPLETIONS

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CALLS = [
    CallStart(0, "call_a", "look"),
    CallArguments(0, '{"at":'),
    CallArguments(0, ' "süd\u2028"}'),
    CallStart(1, "call_b", "move"),
    CallArguments(1, "{}"),
]


@pytest.fixture(scope="module")
def server():
    with servers.scripted() as server:
        yield server


@pytest.fixture(autouse=True)
def empty_answer(server):
    server.engine.script = [End("stop", 0)]


def given(server, **fields):
    """Returns the generation that a request starts."""
    response = server.http.post(CHAT, json={"messages": HELLO, **fields})
    assert response.status_code == 200, response.text
    return server.engine.started[-1]


def choice(server, stream, **fields):
    answer = server.openai.chat.completions.create(model="m", messages=HELLO, stream=stream, **fields)
    if stream:
        state = ChatCompletionStreamState()
        for chunk in answer:
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
    return answer.choices[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("ended", "reason"), [("stop", "tool_calls"), ("length", "length")])
def test_reasoning_content_and_parallel_calls(server, stream, ended, reason):
    server.engine.script = [Reasoning("Two "), Reasoning("steps."), Content("On it."), *CALLS, End(ended, 9)]
    found = choice(server, stream)
    message = found.message
    assert (message.reasoning_content, message.content, found.finish_reason) == (
        "Two steps.",
        "On it.",
        reason,
    )
    calls = [(call.id, call.type, call.function.name, call.function.arguments) for call in message.tool_calls]
    assert calls == [
        ("call_a", "function", "look", '{"at": "süd\u2028"}'),
        ("call_b", "function", "move", "{}"),
    ]


def test_content_is_null_only_beside_calls(server):
    assert choice(server, False).message.content == ""
    server.engine.script = [*CALLS, End("stop", 9)]
    assert choice(server, False).message.content is None


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_that_json_cannot_hold(server, stream):
    scores = [Logprob(1, b"\xc3", -math.inf), Logprob(2, b"\xbc", math.nan)]
    server.engine.script = [*scores, Content("ü"), Logprob(3, b"<|x|>", -1.0), End("stop", 3)]
    entries = choice(server, stream, logprobs=True).logprobs.content
    assert [entry.logprob for entry in entries] == [-9999, -9999, -1]
    assert [entry.bytes for entry in entries[:2]] == [[0xC3], [0xBC]]
    text = server.openai.completions.create(model="m", prompt="ab", logprobs=0).choices[0].logprobs
    assert (text.tokens, text.text_offset) == (["bytes:\\xc3", "bytes:\\xbc", "<|x|>"], [2, 2, 3])


def test_a_whole_answer_holds_its_logprobs_in_little_memory(server):
    def score(token, *top):
        return Logprob(token, b"token %d" % token, -token / 4, top)

    scores = [score(at, *map(score, range(at % 7, at % 7 + 20))) for at in range(500)]
    server.engine.script = [*scores, End("stop", len(scores))]
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20}
    with tempfile.TemporaryFile() as received:
        tracemalloc.start()
        try:
            with server.http.stream("POST", CHAT, json=body) as response:
                received.writelines(response.iter_bytes())
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        received.seek(0)
        entries = json.load(received)["choices"][0]["logprobs"]["content"]
    assert peak < 2 << 20
    assert [(entry["token"], entry["logprob"]) for entry in entries] == [
        (f"token {at}", -at / 4) for at in range(500)
    ]
    assert [other["logprob"] for other in entries[-1]["top_logprobs"]] == [-at / 4 for at in range(2, 22)]


def test_an_error_has_a_status_until_the_stream_begins_and_is_an_event_afterwards(server):
    failed = End("cancelled", 1, error=ModelError("no finite logit; download it again"))
    server.engine.script = [failed]
    for stream in False, True:
        error = refusal(server.http.post(CHAT, json={"messages": HELLO, "stream": stream}), 500)
        assert (error.type, error.message) == ("server_error", str(failed.error))
    server.engine.script = [Content("So"), failed]
    chunks = server.openai.chat.completions.create(model="m", messages=HELLO, stream=True)
    assert [next(chunks).choices[0].delta.content for _ in range(2)] == ["", "So"]
    with pytest.raises(openai.APIError, match="no finite logit"):
        next(chunks)


def test_an_unexpected_error_is_logged_and_not_shown(server, caplog):
    server.engine.script = KeyError("a private detail")
    assert "private" not in refusal(server.http.post(CHAT, json={"messages": HELLO}), 500).message
    assert "KeyError" in caplog.text


def test_null_means_absent_and_unknown_fields_are_ignored(server):
    names = {*completion_create_params.CompletionCreateParamsStreaming.__annotations__} - {"messages"}
    nulls = dict.fromkeys([*names, "top_k", "regex", "grammar", "chat_template_kwargs"])
    message = HELLO[0] | dict.fromkeys(["name", "tool_calls", "reasoning_content", "refusal", "audio"])
    started = given(server, **nulls, messages=[message | {"cache_control": {}}], keep_alive="5m")
    assert (started.prompt, started.options) == (HELLO, {"max_tokens": server.engine.context})


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"top_k": -1, "max_tokens": -1, "stop": "", "tools": [], "grammar": ""}, {"top_k": 0}),
        ({"min_p": 0.1, "repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": -1}, None),
        ({"top_p": 0.5, "top_k": 3, "temperature": 1, "parallel_tool_calls": False}, None),
        ({"response_format": {"type": "text"}}, {}),
        ({"reasoning_effort": "none"}, {"reasoning": False}),
        ({"reasoning_effort": "High"}, {"reasoning": True, "reasoning_effort": "high"}),
        ({"reasoning_effort": "default"}, {"reasoning": True}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"reasoning": True, "reasoning_budget": 9}),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, {"reasoning": False}),
        (
            {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False, "day": 3}},
            {"reasoning": False, "template_options": {"day": 3}},
        ),
    ],
)
def test_fields_become_options(server, fields, options):
    expected = {"max_tokens": server.engine.context} | (fields if options is None else options)
    assert given(server, **fields).options == expected


def test_older_and_other_spellings_of_messages(server):
    call = {"name": "look", "arguments": "{}"}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None, "refusal": "No.", "reasoning": "Hm."},
        {"role": "assistant", "function_call": call},
        {"role": "function", "name": "look", "content": "Dry."},
    ]
    assert given(server, messages=messages).prompt == [
        messages[0],
        {"role": "assistant", "content": "No.", "reasoning_content": "Hm."},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "call_2", "type": "function", "function": call}],
        },
        {"role": "tool", "name": "look", "content": "Dry.", "tool_call_id": "call_2"},
    ]


def saying(content):
    return {"messages": [*HELLO, {"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": [7]}, "messages[0]"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        (saying(None), "messages[1].content"),
        (saying(7), "messages[1].content"),
        (saying([{"type": "text", "text": 7}]), "messages[1].content[0].text"),
        (saying([{"type": "text"}]), "messages[1].content[0].text"),
        (saying([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[1].content[0]"),
        (saying([{"type": "input_audio", "input_audio": {}}]), "messages[1].content[0]"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": [{"name": "look"}]}, "functions"),
        ({"tools": [{"type": "custom", "custom": {"name": "look"}}]}, "tools[0].type"),
        ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.allowed_tools"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stream": "yes"}, "stream"),
        ({"n": 10**30}, "n"),
        ({"stop": ["a", 7]}, "stop[1]"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "suffix": "b", "echo": True, "logprobs": 0}, "suffix"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param):
    path = "/v1/completions" if "prompt" in fields else CHAT
    error = refusal(server.http.post(path, json={"messages": HELLO, **fields}))
    assert (error.type, error.param) == ("invalid_request_error", param)


def test_a_refusal_lists_the_forms_that_a_field_may_have(server):
    error = refusal(server.http.post(CHAT, json={"messages": HELLO, "stop": 7}))
    assert error.message == "stop is 7; give a list or a string"
