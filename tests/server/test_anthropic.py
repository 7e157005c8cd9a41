"""/v1/messages through the official client, over scripted replies."""

import re

import anthropic
import pydantic
import pytest
import servers
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from sluice.engine.events import End
from sluice.errors import ContextError, DeviceError
from sluice.text.parsers.replies import CallArguments, CallStart, Content, Reasoning

ASK = {"model": "any", "max_tokens": 50, "messages": [{"role": "user", "content": "Hi"}]}
PLACE = {"type": "object", "properties": {"place": {"type": "string"}}}
TIDES = {"name": "tides", "description": "High and low water.", "input_schema": PLACE}
CACHED = {"cache_control": {"type": "ephemeral"}}
REPLY = [
    *(Reasoning("Both "), Reasoning("ports."), Content("One moment."), CallStart(0, "first", "tides")),
    *(CallArguments(0, '{"place": "Bre'), CallArguments(0, 'st"}'), CallStart(1, "second", "tides")),
    *(CallArguments(1, "{}"), End("stop", 17)),
]


@pytest.fixture(scope="module")
def keyed_server():
    with servers.scripted(key="secret") as server:
        yield server


@pytest.fixture
def server(keyed_server):
    keyed_server.engine.script = [Content("Hello."), End("stop", 2)]
    return keyed_server


def text(words, **extra):
    return {"type": "text", "text": words, **extra}


def both_ways(server, **fields):
    """Returns the message, which must be the same whole and through the client's stream helper."""
    whole = Message.model_validate(server.anthropic.messages.create(**ASK | fields).to_dict())
    with server.anthropic.messages.stream(**ASK | fields) as stream:
        streamed = stream.get_final_message()
    dump = {"exclude": {"id"}, "exclude_none": True, "warnings": False}
    assert streamed.model_dump(**dump) == whole.model_dump(**dump)
    return whole


def asked(server, **fields):
    assert server.http.post("/v1/messages", json=ASK | fields).status_code == 200
    return server.engine.started[-1]


def test_input_tokens_leave_out_those_read_from_the_cache(server):
    message = both_ways(server, system="Be brief.")
    assert (message.content[0].text, message.stop_reason) == ("Hello.", "end_turn")
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (8, 3, 2)
    assert server.engine.started[-1].prompt[0] == {"role": "system", "content": "Be brief."}


def test_thinking_text_and_parallel_calls_are_blocks_that_can_be_sent_back(server):
    server.engine.script = REPLY
    message = both_ways(server, tools=[TIDES])
    thinking, said, *calls = message.content
    assert (thinking.thinking, said.text, message.stop_reason) == ("Both ports.", "One moment.", "tool_use")
    assert [(call.id, call.input) for call in calls] == [("first", {"place": "Brest"}), ("second", {})]

    results = [
        {"type": "tool_result", "tool_use_id": "first", "content": [text("High."), text("At noon.")]},
        {"type": "tool_result", "tool_use_id": "second", "content": "No place.", "is_error": True},
        text("Go on."),
    ]
    history = [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    both_ways(server, messages=ASK["messages"] + history)
    _, turn, *rest = server.engine.started[-1].prompt
    assert (turn["reasoning_content"], turn["content"]) == ("Both ports.", "One moment.")
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == ['{"place": "Brest"}', "{}"]
    assert rest == [
        {"role": "tool", "tool_call_id": "first", "content": "High.\n\nAt noon."},
        {"role": "tool", "tool_call_id": "second", "content": "Error: No place."},
        {"role": "user", "content": "Go on."},
    ]


def test_the_stream_has_every_event(server):
    server.engine.script = REPLY
    checked = pydantic.TypeAdapter(RawMessageStreamEvent).validate_python
    events = [checked(event.to_dict()) for event in server.anthropic.messages.create(**ASK, stream=True)]
    assert [event.delta.type if event.type == "content_block_delta" else event.type for event in events] == [
        "message_start",
        *("content_block_start", "thinking_delta", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "input_json_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert [event.index for event in events if event.type == "content_block_stop"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("end", "stop"),
    [
        (End("stop", 2, "END"), ("stop_sequence", "END")),
        (End("length", 50), ("max_tokens", None)),
        (End("length", 49), ("model_context_window_exceeded", None)),
    ],
)
def test_stop_reasons(server, end, stop):
    server.engine.script = [Content("Hello."), end]
    message = both_ways(server, stop_sequences=["END"])
    assert (message.stop_reason, message.stop_sequence) == stop


@pytest.mark.parametrize("arguments", ['{"place": "Bre', "[1]", '{"depth": 1e999}'])
def test_a_call_without_a_whole_object_has_an_empty_input(server, arguments):
    server.engine.script = [CallStart(0, "first", "tides"), CallArguments(0, arguments), End("length", 50)]
    message = server.anthropic.messages.create(**ASK)
    assert (message.content[0].input, message.stop_reason) == ({}, "max_tokens")


def test_a_coding_agents_request_is_accepted_and_its_billing_line_is_dropped(server):
    server.anthropic.beta.messages.create(
        model="claude",
        max_tokens=4000,
        system=[text("x-anthropic-billing-header: cch=1f2e3;"), text("You code.", **CACHED), text("Well.")],
        messages=[
            {"role": "user", "content": [text("Rules.")]},
            {"role": "user", "content": [text("Go.", **CACHED)]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "AAAA"}, text("Gone.")]},
            {"role": "user", "content": "Again."},
            {"role": "system", "content": "It is late."},
        ],
        tools=[TIDES | CACHED],
        metadata={"user_id": "someone"},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        betas=["interleaved-thinking-2025-05-14"],
    )
    generation = server.engine.started[-1]
    assert [tuple(message.values()) for message in generation.prompt] == [
        ("system", "You code.\n\nWell."),
        ("user", "Rules.\n\nGo."),
        ("assistant", "Gone."),
        ("user", "Again."),
        ("system", "It is late."),
    ]
    function = {"name": "tides", "description": "High and low water.", "parameters": PLACE}
    assert generation.options["tools"] == [{"type": "function", "function": function}]


def choosing(kind, **extra):
    return {"tools": [TIDES], "tool_choice": {"type": kind, **extra}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"max_tokens": 50, "reasoning": False, "tools": None, "template_options": None}),
        (
            {"temperature": 1, "top_k": 5, "stop_sequences": ["a"]},
            {"temperature": 1, "top_k": 5, "stop": ["a"]},
        ),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"reasoning": True, "reasoning_budget": 9}),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            {"reasoning": True, "reasoning_effort": "low", "reasoning_budget": None},
        ),
        ({"output_config": {"effort": "high"}}, {"reasoning": False, "reasoning_effort": None}),
        ({"output_config": {"format": {"type": "json_schema", "schema": PLACE}}}, {"json_schema": PLACE}),
        ({"output_format": {"type": "json_schema", "schema": PLACE}}, {"json_schema": PLACE}),
        (choosing("auto"), {"tool_choice": "auto", "parallel_tool_calls": True}),
        (choosing("none"), {"tool_choice": "none"}),
        (
            choosing("any", disable_parallel_tool_use=True),
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            choosing("tool", name="tides"),
            {"tool_choice": {"type": "function", "function": {"name": "tides"}}},
        ),
    ],
)
def test_settings_become_options(server, fields, expected):
    options = asked(server, **fields).options
    assert {name: options.get(name) for name in expected} == expected


def test_max_tokens_0_only_reads_the_prompt(server):
    message = both_ways(server, max_tokens=0)
    assert (message.content, message.stop_reason, message.usage.output_tokens) == ([], "max_tokens", 0)
    assert server.engine.started[-1].options["max_tokens"] == 1


def test_a_final_assistant_message_is_continued_unless_it_is_empty(server):
    begun = asked(server, messages=[*ASK["messages"], {"role": "assistant", "content": "Well,"}])
    assert begun.options["template_options"] == {"continue_final_message": True}
    empty = asked(server, messages=[*ASK["messages"], {"role": "assistant", "content": ""}])
    assert empty.prompt == ASK["messages"] and "template_options" not in empty.options


def test_a_failure_in_the_stream_is_an_error_event(server):
    server.engine.script = [Content("Hi"), End("cancelled", 1, error=DeviceError("the card fell out"))]
    with pytest.raises(anthropic.APIStatusError, match="the card fell out") as failure:
        list(server.anthropic.messages.create(**ASK, stream=True))
    assert ErrorResponse.model_validate(failure.value.body).error.type == "api_error"


def test_errors_from_outside_the_route_have_anthropics_shape(server):
    def error(kind, client):
        with pytest.raises(kind) as raised:
            client.messages.create(**ASK)
        return ErrorResponse.model_validate(raised.value.body).error

    stranger = server.anthropic.with_options(api_key="wrong")
    assert error(anthropic.AuthenticationError, stranger).type == "authentication_error"
    assert server.http.get("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    server.engine.script = ContextError("5000 tokens")
    assert error(anthropic.BadRequestError, server.anthropic).message == "prompt is too long: 5000 tokens"


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


def prefilled(block):
    return {"messages": [*ASK["messages"], {"role": "assistant", "content": [block]}]}


CALL = {"type": "tool_use", "id": "a", "name": "tides", "input": {}}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"max_tokens": None}, "max_tokens is missing"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"messages": []}, "messages is .* at least 1"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, r"messages\[0\] is .*'assistant'"),
        (saying({"type": "text"}), r"content\[0\].text is missing"),
        (saying(PICTURE), r"content\[0\] is .* only text"),
        (
            saying({"type": "document", "source": {"type": "url", "url": "a.pdf"}}),
            "is a file; .* cannot read it",
        ),
        (saying(CALL), "'tool_result'"),
        (saying(), r"messages\[0\].content is \[\]; .* at least 1"),
        (prefilled(CALL), "the call's result"),
        (prefilled({"type": "thinking", "thinking": "Well."}), "no text"),
        (
            prefilled(text("{")) | {"output_format": {"type": "json_schema", "schema": PLACE}},
            "give one of them",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "built-in tools"),
        ({"tools": [{"name": "tides"}]}, r"tools\[0\].input_schema is missing"),
        (choosing("required"), "tool_choice.type is .*'any'"),
        ({"mcp_servers": [{"name": "files"}]}, "mcp_servers is not supported"),
        ({"thread": {"type": "continue", "previous_message_id": "a"}}, "stores nothing"),
    ],
)
def test_a_refusal_says_what_is_wrong(server, fields, pattern):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        server.anthropic.messages.create(**ASK, extra_body=fields)
    error = ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error"
    assert re.search(pattern, error.message), error.message
