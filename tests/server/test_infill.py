"""Filling in the middle through each route, with the requests that editors send."""

import json

import engines
import pytest
import servers
from infill_models import MIDDLE, PREFIX, REPOSITORY, SEPARATOR, SUFFIX, with_markers
from servers import refusal

pytestmark = servers.ALLOW_TEXT_COMPLETIONS

EXTRA = [{"text": "the river runs\n" * 20, "time": [1, 2], "filename": "river.txt"}]
TIMINGS = [
    f"timings/{stage}_{name}"
    for stage in ("prompt", "predicted")
    for name in ("n", "ms", "per_token_ms", "per_second")
]
VIM = {"id_slot": 0, "input_extra": EXTRA, "stream": False, "cache_prompt": True, "model": ""}
VIM_WARMS = VIM | {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0}
VIM_WARMS |= {"samplers": [], "t_max_prompt_ms": 1, "t_max_predict_ms": 1, "response_fields": [""]}
VIM_ASKS = VIM | {"input_prefix": "the gate\n", "input_suffix": "\nis open\n", "prompt": "wa", "n_predict": 6}
VIM_ASKS |= {"stop": [], "n_indent": 0, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
VIM_ASKS |= {"t_max_prompt_ms": 500, "t_max_predict_ms": 600_000}
VIM_ASKS |= {"response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"]}
PLAIN = {"input_prefix": "a", "input_suffix": "b"}


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    folder = with_markers(tiny_model("llama3"), tmp_path_factory.mktemp("infill"))
    with engines.load(folder, "cpu") as engine, servers.scripted(engine=engine) as server:
        yield server
        server.wait_until_idle()


def post(server, body):
    response = server.http.post("/infill", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def both_ways(server, body):
    whole = post(server, body)
    lines = server.http.post("/infill", json=body | {"stream": True}).text.split("\n\n")
    *pieces, last = [json.loads(line.removeprefix("data: ")) for line in lines if line]
    assert "".join(piece["content"] for piece in pieces) == whole["content"]
    assert not any(piece["stop"] for piece in pieces)
    assert (last["stop"], last["content"], last["stop_type"]) == (True, "", whole["stop_type"])
    return whole


def test_llama_vim_warms_the_cache_and_then_asks(server):
    encode = server.engine.encode
    others = [
        REPOSITORY,
        *encode("myproject\n"),
        SEPARATOR,
        *encode("river.txt\n"),
        *encode(EXTRA[0]["text"]),
    ]
    others += [SEPARATOR, *encode("filename\n"), PREFIX]
    after = [SUFFIX, *encode("\nis open\n"), MIDDLE]
    own = [*encode("the gate\n"), *encode("wa"), *after]
    assert post(server, VIM_WARMS) == {}
    reply = post(server, VIM_ASKS)
    assert list(reply) == VIM_ASKS["response_fields"]
    assert (reply["timings/prompt_n"], reply["tokens_cached"]) == (len(own), len(others + own) + 6)
    assert reply["content"] == server.engine.generate(others + own, temperature=0, max_tokens=6) != ""
    assert post(server, VIM_ASKS | {"prompt": "wa "})["timings/prompt_n"] == 1 + len(after)


def test_the_whole_reply_has_what_llama_vscode_reads(server):
    reply = both_ways(server, PLAIN | {"regex": "one\ntwo; three", "stop": [";"]})
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ("one\ntwo", "word", ";")
    assert (reply["generation_settings"]["n_ctx"], reply["truncated"], reply["has_new_line"]) == (
        1024,
        False,
        True,
    )
    assert reply["timings"]["predicted_n"] == reply["tokens_predicted"] > 0
    warmed = both_ways(server, PLAIN | {"n_predict": 0})
    assert (warmed["content"], warmed["tokens_predicted"], warmed["stop_type"]) == ("", 0, "limit")
    assert [each["index"] for each in post(server, PLAIN | {"n_cmpl": 2, "n_predict": 2})] == [0, 1]


@pytest.mark.parametrize(
    ("limits", "kept", "stop_type"),
    [
        ({"n_indent": 1}, "a\n    b\n\t\t\tc\n  d", "eos"),
        ({"n_indent": 3}, "a\n    b\n\t\t\tc\n  ", "limit"),
        ({"n_indent": 5}, "a\n    ", "limit"),
        ({"t_max_predict_ms": 1e-9}, "a\n", "limit"),
    ],
)
def test_an_answer_ends_at_a_line(server, limits, kept, stop_type):
    reply = both_ways(server, PLAIN | {"regex": "a\n    b\n\t\t\tc\n  d"} | limits)
    assert (reply["content"], reply["stop_type"]) == (kept, stop_type)


def test_a_file_beyond_the_context_is_cut(server):
    text = "the wheel turns\n" * 50_000
    body = {"input_prefix": text, "input_suffix": text, "input_extra": EXTRA * 99, "ignore_eos": True}
    reply = post(server, body | {"n_predict": 16})
    assert reply["truncated"] and reply["tokens_predicted"] == 16 and reply["tokens_evaluated"] > 800
    assert (
        refusal(server.http.post("/infill", json=PLAIN | {"prompt": text})).code == "context_length_exceeded"
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input_suffix": None}, "input_suffix"),
        ({"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ({"n_indent": -1}, "n_indent"),
        ({"samplers": ["top_p", "top_k"]}, "samplers"),
        ({"lora": [{"id": 0, "scale": 0.5}]}, "lora"),
    ],
)
def test_a_refusal_names_its_field(server, fields, param):
    assert refusal(server.http.post("/infill", json=PLAIN | fields)).param == param


@pytest.mark.parametrize("prompt", ["the gate", ""])
def test_openai_and_ollama_take_a_suffix(server, prompt):
    expected = server.engine.generate(prompt, suffix=" is open", temperature=0, max_tokens=6)
    asked = {"model": "any", "prompt": prompt, "suffix": " is open"}
    assert server.openai.completions.create(**asked, temperature=0, max_tokens=6).choices[0].text == expected
    asked |= {"options": {"temperature": 0, "num_predict": 6}, "stream": False, "system": "Be brief."}
    reply = server.http.post("/api/generate", json=asked).json()
    assert reply["response"] == expected != "" and "context" not in reply


def test_a_model_without_such_tokens_is_a_400(load):
    with servers.scripted(engine=load("cpu")) as server:
        for path in ("/infill", "/v1/completions", "/api/generate"):
            response = server.http.post(path, json=PLAIN | {"prompt": "a", "suffix": "b", "stream": True})
            assert response.status_code == 400 and "has no fill-in-the-middle tokens" in response.text
