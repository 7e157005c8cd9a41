"""/api/chat and /api/generate through Ollama's official client, over scripted replies."""

import json
import math

import ollama
import pydantic
import pytest
import servers
from servers import wait_until

from sluice.errors import ContextError, DeviceError
from sluice.events import CallArguments, CallStart, Content, End, Logprob, Reasoning
from sluice.server import answers

HI = [{"role": "user", "content": "Hi"}]
PLACE = {"type": "object", "properties": {"place": {"type": "string"}}}
TIDES = {"type": "function", "function": {"name": "tides", "description": "High water.", "parameters": PLACE}}
REPLY = [
    *(Reasoning("Both "), Reasoning("ports."), Content("One "), Content("moment.")),
    *(CallStart(0, "first", "tides"), CallArguments(0, '{"place": "Bre'), CallArguments(0, 'st"}')),
    *(CallStart(1, "second", "tides"), CallArguments(1, "{}"), End("stop", 17)),
]


class Engine(servers.ScriptedEngine):
    """Its prompts all fit the context."""

    def prepare_chat(self, messages, options):
        prompt = super().prepare_chat(messages, options)
        prompt.encoded = lambda: type("Encoded", (), {"tokens": [0]})
        return prompt


@pytest.fixture(scope="module")
def keyed_server():
    headers = {"authorization": "Bearer secret"}
    with (
        servers.scripted(key="secret", engine=Engine()) as server,
        ollama.Client(server.url, headers=headers, trust_env=False) as server.ollama,
    ):
        yield server


@pytest.fixture
def server(keyed_server):
    keyed_server.engine.script, keyed_server.engine.started = [Content("Hello."), End("stop", 2)], []
    return keyed_server


def asked(server, route="chat", **fields):
    """Returns the generation that a request starts."""
    body = {"model": "any", **({"messages": HI} if route == "chat" else {"prompt": "Hi"}), **fields}
    response = server.http.post(f"/api/{route}", json=body)
    assert response.status_code == 200, response.text
    return server.engine.started[-1]


def given(generation):
    return {name: value for name, value in generation.options.items() if value is not None}


def refusal(server, route, **body):
    response = server.http.post(f"/api/{route}", json={"model": "any", **body})
    assert response.status_code == 400 and not server.engine.started
    (message,) = response.json().values()
    assert "\n" not in message
    return message


def call(name, **arguments):
    return {"function": {"name": name, "arguments": arguments}}


def test_a_reply_is_the_same_whole_and_streamed(server):
    server.engine.script = REPLY
    whole = server.ollama.chat("any", HI, tools=[TIDES])
    calls = [call("tides", place="Brest"), call("tides")]
    assert whole.message == ollama.Message(
        role="assistant", content="One moment.", thinking="Both ports.", tool_calls=calls
    )
    *pieces, last = server.ollama.chat("any", HI, tools=[TIDES], stream=True)
    assert [piece.message.model_dump(exclude_none=True, exclude={"role"}) for piece in pieces] == [
        *({"content": "", "thinking": text} for text in ("Both ", "ports.")),
        *({"content": text} for text in ("One ", "moment.")),
        *({"content": "", "tool_calls": [each]} for each in calls),
    ]
    assert not any(piece.done for piece in pieces) and last.message.content == ""
    for end in whole, last:
        assert (end.model, end.done, end.done_reason) == ("any", True, "stop")
        assert (end.prompt_eval_count, end.eval_count, end.prompt_eval_duration) == (11, 17, 10_000_000)


def test_the_default_is_a_stream_of_lines(server):
    server.engine.script = REPLY
    response = server.http.post("/api/chat", json={"messages": HI})
    assert response.headers["content-type"] == "application/x-ndjson" and response.text.endswith("}\n")
    lines = list(map(json.loads, response.text.splitlines()))
    calls = [each for line in lines for each in line["message"].get("tool_calls", ())]
    assert [(each["id"], each["function"]["index"]) for each in calls] == [("first", 0), ("second", 1)]
    assert (lines[-1]["model"], lines[-1]["prompt_eval_cached_count"]) == ("scripted:latest", 3)


def test_the_time_of_an_answer_is_that_between_its_first_and_last_tokens(server, monkeypatch):
    monkeypatch.setattr(servers.ScriptedGeneration, "decode_tok_s", 8.0)
    for end in End("length", 17), End("stop", 17, "a stop string"), End("stop", 16):
        server.engine.script = [end]
        assert server.ollama.chat("any", HI).eval_duration == 2 * 10**9


def test_a_call_that_was_cut_off_is_left_out(server):
    server.engine.script = [CallStart(0, "first", "tides"), CallArguments(0, '{"pla'), End("length", 5)]
    for reply in server.ollama.chat("any", HI), *server.ollama.chat("any", HI, stream=True):
        assert (reply.message.tool_calls, reply.done_reason) == (None, "length")


def test_generate_gives_reasoning_and_a_context_that_continues_the_conversation(server):
    server.engine.script = [Reasoning("Hm."), Content("Grüß "), Content("dich 🦫"), End("stop", 4)]
    first = server.ollama.generate("any", "Hi", system="Be brief.")
    assert (first.response, first.thinking) == ("Grüß dich 🦫", "Hm.")
    *pieces, second = server.ollama.generate("any", "More", context=first.context, stream=True)
    assert "".join(piece.response for piece in pieces) == first.response
    server.ollama.generate("any", "End", context=second.context, system="Be kind.")
    turns = [[(each["role"], each["content"]) for each in one.prompt] for one in server.engine.started]
    answer = ("assistant", first.response)
    assert turns[1] == [("system", "Be brief."), ("user", "Hi"), answer, ("user", "More")]
    assert turns[2] == [("system", "Be kind."), *turns[1][1:], answer, ("user", "End")]
    server.engine.started.clear()
    for context in [1, 9690, 198], first.context[:-2], [first.context[0], -1], [first.context[0], 1 << 40]:
        assert "not from a reply of Sluice" in refusal(server, "generate", prompt="Hi", context=context)


@pytest.mark.parametrize("fields", [{"raw": True}, {"template": "{{ .Prompt }}"}])
def test_a_raw_prompt_has_no_template_and_no_context(server, fields):
    reply = server.ollama.generate("any", "1, 2,", think=False, **fields)
    assert (server.engine.started[-1].prompt, reply.response, reply.context) == ("1, 2,", "Hello.", None)
    assert given(server.engine.started[-1]) == {"max_tokens": 4096}


def test_log_probabilities_are_listed_once_each(server):
    top = (Logprob(5, b"Hel", -0.5), Logprob(6, b"\xf0", -math.inf))
    server.engine.script = [
        Logprob(5, b"Hel", -0.5, top),
        Content("Hel"),
        Logprob(7, b"lo", -1.0),
        End("stop", 2),
    ]
    for ask, prompt in (server.ollama.chat, HI), (server.ollama.generate, "Hi"):
        scores = ask("any", prompt, logprobs=True, top_logprobs=2).logprobs
        assert [(each.token, each.logprob) for each in scores] == [("Hel", -0.5), ("lo", -1.0)]
        assert [each.logprob for each in scores[0].top_logprobs] == [-0.5, -9999]
        pieces = ask("any", prompt, logprobs=True, top_logprobs=2, stream=True)
        assert [each for piece in pieces for each in piece.logprobs] == scores
        assert server.engine.started[-1].options["logprobs"] == 2


@pytest.mark.parametrize(
    ("results", "answered"),
    [
        ([{}, {}, {}], [0, 1, 2]),
        ([{"tool_name": "wind"}, {"tool_name": "tides"}, {"name": "tides"}], [2, 0, 1]),
        ([{"tool_call_id": "kept"}, {"tool_call_id": "of another server"}, {}], [1, 0, 2]),
    ],
)
def test_a_result_finds_its_call_by_id_name_or_order(server, results, answered):
    calls = [call("tides", place="Brést"), call("tides") | {"id": "kept"}, call("wind")]
    answer = {"role": "assistant", "thinking": "Ask.", "tool_calls": calls}
    messages = [*HI, answer, *({"role": "tool", "content": "7", **each} for each in results)]
    _, answer, *results = asked(server, messages=messages, tools=[TIDES]).prompt
    ids = [each["id"] for each in answer["tool_calls"]]
    assert [ids.index(result["tool_call_id"]) for result in results] == answered
    assert answer["reasoning_content"] == "Ask."
    assert answer["tool_calls"][0]["function"] == {"name": "tides", "arguments": '{"place": "Brést"}'}


def test_tools_as_python_and_go_clients_write_them(server):
    def tides(place: str):
        """High water."""

    server.ollama.chat("any", HI, tools=[tides])
    function = server.engine.started[-1].options["tools"][0]["function"]
    assert (function["name"], function["parameters"]["required"]) == ("tides", ["place"])
    bare = {"type": "", "function": {"name": "now", "parameters": {"type": "", "properties": None}}}
    (tool,) = asked(server, tools=[bare]).options["tools"]
    assert tool == {"type": "function", "function": {"name": "now", "parameters": PLACE | {"properties": {}}}}


def test_a_final_answer_is_continued_unless_it_is_blank(server):
    begun = asked(
        server, messages=[*HI, {"role": "thinking", "content": "Hm."}, {"role": "Assistant", "content": "So"}]
    )
    assert begun.prompt[-1] == {"role": "assistant", "content": "So", "reasoning_content": "Hm."}
    assert begun.options["template_options"] == {"continue_final_message": True}
    blank = asked(server, messages=[*HI, {"role": "assistant", "content": "", "images": []}])
    assert (blank.prompt, given(blank)) == (HI, {"max_tokens": 4096})


def test_an_image_is_refused_where_its_sender_can_remove_it_and_otherwise_becomes_a_note(server):
    pictured = {"role": "user", "content": "What is this?", "images": ["aGk="]}
    assert "messages[0].images[0] is an image" in refusal(server, "chat", messages=[pictured])
    assert "images[0] is an image" in refusal(server, "generate", prompt="Hi", images=["aGk="])
    for fields in {"messages": [pictured], "tools": [TIDES]}, {"messages": [pictured, *HI]}:
        assert asked(server, **fields).prompt[0]["content"].startswith("[An image was left out")


class Place(pydantic.BaseModel):
    city: str


RUNTIME = {"num_ctx": 2048, "num_gpu": 0, "num_thread": 8, "num_batch": 512, "num_keep": 4, "use_mmap": True}
OFF = {"mirostat": 0, "mirostat_tau": 5.0, "tfs_z": 1.0, "typical_p": 1.0, "repeat_last_n": 64, "seed": -1}


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"options": RUNTIME | OFF | {"stop": [], "top_p": None}, "format": "", "think": None}, {}),
        *(({"options": {"num_predict": count}}, {}) for count in (0, -1, -2)),
        ({"options": {"num_predict": 9.0, "top_k": 20.0}}, {"max_tokens": 9, "top_k": 20}),
        ({"options": {"temperature": 0.0, "seed": 0}}, {"temperature": 0, "seed": 0}),
        ({"options": {"repeat_penalty": 1.1, "stop": ["a", ""]}}, {"repetition_penalty": 1.1, "stop": ["a"]}),
        ({"format": "json"}, {"json_schema": {"type": "object"}}),
        ({"format": Place.model_json_schema()}, {"json_schema": Place.model_json_schema()}),
        ({"think": True}, {"reasoning": True}),
        ({"think": False}, {"reasoning": False}),
        ({"think": "high"}, {"reasoning": True, "reasoning_effort": "high"}),
    ],
)
def test_options_reach_the_engine(server, fields, options):
    for route in "chat", "generate":
        assert given(asked(server, route, **fields)) == {"max_tokens": 4096} | options


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"mirostat": 2}}, "mirostat with the value 2 is not supported"),
        ({"options": {"typical_p": 0.7}}, "typical_p"),
        ({"options": {"repeat_penalty": 1.1, "repeat_last_n": 8}}, "a window for the penalties"),
        ({"options": {"temperature": "warm"}}, "options.temperature is 'warm'; give a number"),
        ({"options": {"top_k": 2.5}}, "options.top_k is 2.5; give an integer"),
        ({"options": []}, "options is []; give an object"),
        ({"format": "xml"}, "format is 'xml'; give \"json\" or a JSON schema"),
        ({"think": "hard"}, "think is 'hard'; give true, false or one of"),
        ({"keep_alive": "soon"}, "keep_alive is 'soon'; give seconds"),
        ({"top_logprobs": 21}, "top_logprobs is 21"),
        ({"template": "{{ .System }}"}, "a Go template is not supported"),
        ({"raw": True, "system": "Be brief."}, "a raw prompt cannot have"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, fields, words):
    assert words in refusal(server, "generate", prompt="Hi", **fields)


def test_errors_reach_the_client_before_and_during_a_stream(server):
    server.engine.script = ContextError("too long; shorten it")
    with pytest.raises(ollama.ResponseError, match=r"^too long; shorten it \(status code: 400"):
        next(server.ollama.chat("any", HI, stream=True))
    server.engine.script = [Content("So"), End("cancelled", 1, error=DeviceError("the card fell out"))]
    stream = server.ollama.chat("any", HI, stream=True)
    assert next(stream).message.content == "So"
    with pytest.raises(ollama.ResponseError, match="the card fell out"):
        next(stream)
    with (
        ollama.Client(server.url, headers={"authorization": "Bearer wrong"}, trust_env=False) as stranger,
        pytest.raises(ollama.ResponseError, match=r"^the API key .*401"),
    ):
        stranger.list()


def test_a_silent_stream_sends_empty_pieces_and_ends_with_its_client(server, monkeypatch):
    monkeypatch.setattr(answers, "SILENCE_SECONDS", 0.01)
    server.engine.script = []
    stream = server.ollama.chat("any", HI, stream=True)
    assert [(piece.message.content, piece.done) for piece in (next(stream), next(stream))] == [
        ("", False)
    ] * 2
    (generation,) = wait_until(lambda: server.engine.started)
    stream.close()
    wait_until(lambda: generation.cancelled)


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda client: client.pull("qwen3"), "`sluice pull MODEL`"),
        (lambda client: client.delete("qwen3"), "`sluice rm MODEL`"),
        (lambda client: client.create("mine", from_="qwen3"), "`sluice serve --config`"),
        (lambda client: client.create_blob(__file__), "`sluice serve --config`"),
        (lambda client: client.copy("qwen3", "mine"), "`sluice serve --config`"),
        (lambda client: client.push("mine"), "`hf upload`"),
    ],
)
def test_routes_that_change_models_name_the_remedy(server, ask, words):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        ask(server.ollama)
    assert caught.value.status_code == 400


def test_apps_find_a_recent_ollama(server):
    assert server.http.head("/").status_code == 200
    assert server.http.get("/").text == "Ollama is running"
    assert tuple(map(int, server.http.get("/api/version").json()["version"].split("."))) >= (0, 14, 0)
