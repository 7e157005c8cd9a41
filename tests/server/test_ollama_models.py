"""Ollama's official client and a server process that serves a store of Ollama's and a trained model."""

import hashlib
import json
from datetime import UTC, datetime, timedelta

import ollama
import pydantic
import pytest
import servers
import tiny_models
from hub_models import fetch_or_skip
from servers import wait_until

CONTEXT = 768
GREEDY = {"temperature": 0, "num_predict": 60}
HI = [{"role": "user", "content": "Hi"}]


def write_store(store, weights):
    """Store the weights as tiny:latest, with parameters and a system prompt, and return its digest."""
    parameters = {"temperature": 0.25, "repeat_penalty": 1.1, "stop": ["a b", "c"], "num_ctx": 512}
    parameters["num_predict"] = 5
    contents = {"model": weights, "params": json.dumps(parameters).encode(), "system": b"Be brief."}
    (store / "blobs").mkdir()
    layers = []
    for kind, data in contents.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        layers.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = store / "manifests/registry.ollama.ai/library/tiny/latest"
    manifest.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    return hashlib.sha256(manifest.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def server(tiny_pair, tmp_path_factory):
    home, (_, model) = tmp_path_factory.mktemp("home"), tiny_pair("llama3")
    digest = write_store(home, tiny_models.write_gguf(model, home / "tiny.gguf").read_bytes())
    granite = fetch_or_skip("ibm-granite/granite-4.0-350m")
    config = home / "models.toml"
    tables = f"[models.granite]\nmodel = '{granite}'\naliases = ['helper:1b']\n"
    config.write_text(f"{tables}[models.damaged]\nmodel = 'tiny.gguf'\n")
    variables = dict.fromkeys(("HOME", "OLLAMA_MODELS"), str(home)) | {"HF_HUB_CACHE": str(home / "hub")}
    with (
        servers.serve(None, "--config", config, "--context", CONTEXT, variables=variables) as server,
        ollama.Client(server.url, trust_env=False) as server.ollama,
    ):
        (home / "tiny.gguf").write_bytes(b"GGUF")
        server.digest = digest
        yield server


def loaded(server):
    return {each.model: each for each in server.ollama.ps().models}


def test_models_are_listed_under_tagged_names_and_shown_without_being_loaded(server):
    listed = {each.model: each for each in server.ollama.list().models}
    assert listed.keys() >= {"tiny:latest", "granite:latest", "helper:1b", "damaged:latest"}
    tiny, granite = listed["tiny:latest"], listed["helper:1b"]
    assert (tiny.digest, tiny.details.family, tiny.details.quantization_level) == (
        server.digest,
        "llama",
        "F16",
    )
    assert (granite.details.parameter_size, granite.size // 10**6) == ("352.38M", 704)

    shown = server.ollama.show("tiny")
    assert [line.split(maxsplit=1) for line in shown.parameters.splitlines()] == [
        *(["temperature", "0.25"], ["repeat_penalty", "1.1"]),
        ["num_predict", "5"],
        *(["stop", '"a b"'], ["stop", '"c"'], ["num_ctx", "512"]),
    ]
    assert (shown.modelinfo["llama.context_length"], shown.capabilities) == (
        tiny_models.CONTEXT,
        ["completion"],
    )
    assert server.http.post("/api/show", json={"name": "TINY:latest"}).json()["system"] == "Be brief."
    shown = server.ollama.show("granite:latest")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 32768
    assert shown.capabilities == ["completion", "tools", "insert"] and not loaded(server)


def test_a_model_that_is_unknown_or_damaged_is_an_error(server):
    for ask in (
        server.ollama.show,
        server.ollama.chat,
        lambda name: server.ollama.generate(name, keep_alive=0),
    ):
        with pytest.raises(ollama.ResponseError, match=r"model 'other' not found; .*tiny.*404"):
            ask("other")
    with pytest.raises(ollama.ResponseError, match="damaged could not be loaded"):
        server.ollama.generate("damaged")


def test_an_empty_request_loads_or_unloads_and_keep_alive_sets_the_expiry(server):
    def time_left():
        return loaded(server)["tiny:latest"].expires_at - datetime.now(UTC)

    reply = server.ollama.generate("tiny", keep_alive="2h30m")
    assert (reply.done, reply.done_reason, reply.response) == (True, "load", "")
    assert timedelta(hours=2) < time_left() <= timedelta(hours=2.5)
    running = loaded(server)["tiny:latest"]
    assert (running.context_length, running.size_vram) == (CONTEXT, 0) and running.size > 0
    assert server.ollama.show("tiny").parameters.split()[-2:] == ["num_ctx", str(CONTEXT)]
    (reply,) = server.ollama.chat("tiny", keep_alive="-1s", stream=True)
    assert reply.done_reason == "load" and time_left() > timedelta(
        days=21 * 365
    )  # `ollama ps` says "Forever".
    server.ollama.chat("tiny", HI, options={"num_predict": 1}, keep_alive=7200)
    assert timedelta(hours=1) < time_left() <= timedelta(hours=2)
    assert server.ollama.chat("tiny", keep_alive=0).done_reason == "unload" and "tiny:latest" not in loaded(
        server
    )
    reply = server.ollama.generate("tiny", "Hi", options={"num_predict": 3, "stop": ["¤"]}, keep_alive=0)
    assert reply.total_duration >= reply.load_duration + reply.prompt_eval_duration + reply.eval_duration
    wait_until(lambda: "tiny:latest" not in loaded(server))


def test_a_models_stored_system_prompt_is_the_default(server):
    stored, same, shorter = (
        server.ollama.generate("tiny", "Hi", system=system, options={"num_predict": 1}).prompt_eval_count
        for system in (None, "Be brief.", "Be.")
    )
    assert stored == same > shorter


def test_a_trained_model_calls_a_tool_and_reads_its_result(server):
    def get_weather(city: str):
        """Get the current weather in a city."""

    messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
    pieces = list(server.ollama.chat("granite", messages, tools=[get_weather], options=GREEDY, stream=True))
    (asking,) = (piece.message for piece in pieces if piece.message.tool_calls)
    assert asking.tool_calls[0].function.model_dump() == {
        "name": "get_weather",
        "arguments": {"city": "Oslo"},
    }
    messages += [asking, {"role": "tool", "tool_name": "get_weather", "content": "17 degrees and rain"}]
    assert (
        "17" in server.ollama.chat("granite", messages, tools=[get_weather], options=GREEDY).message.content
    )


class Person(pydantic.BaseModel):
    name: str


def test_a_trained_model_remembers_its_context_and_follows_a_schema(server):
    first = server.ollama.generate(
        "granite", "My name is Ingrid. Say OK.", options=GREEDY | {"num_predict": 4}
    )
    fields = {"context": first.context, "format": Person.model_json_schema(), "options": GREEDY}
    second = server.ollama.generate("granite", "What is my name?", **fields)
    assert Person.model_validate_json(second.response).name == "Ingrid"
