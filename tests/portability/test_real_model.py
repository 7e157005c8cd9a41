"""SmolLM2 chats, serves and streams from disk on Windows, from a path with spaces and other scripts."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hub_models import fetch

import sluice

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="other tests cover this on Linux")

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


def run(*words, text="", **variables):
    command = [sys.executable, "-m", "sluice", *map(str, words)]
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=os.environ | variables)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("windows") / "my módels 模型"


@pytest.fixture(scope="module")
def model(folder):
    fetch(REPO)
    run("convert", "-m", REPO, "-q", "q8_0", "-o", folder / "smol ü.gguf")
    return folder / "smol ü.gguf"


def test_logits_agree_with_transformers():
    from transformers import AutoModelForCausalLM

    tokens = list(range(1000, 1040))
    with sluice.Engine(REPO, context=256) as engine:
        logits = engine.logits(tokens)
    with torch.no_grad():
        twin = AutoModelForCausalLM.from_pretrained(fetch(REPO), dtype=torch.float32)
        expected = twin(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(torch.as_tensor(logits), expected, rtol=0, atol=0.2)


def test_a_chat_is_held_and_saved(model, folder):
    saved = folder / "chât.json"
    lines = f"{QUESTION} 🙂\r\nAnd of Italy?\r\n/save {saved}\r\n"
    printed = run("chat", "-m", model, "-c", 512, "--temperature", 0, "--max-tokens", 24, text=lines)
    assert "Paris" in printed and "Rome" in printed
    assert json.loads(saved.read_bytes())["messages"][0]["content"] == f"{QUESTION} 🙂"


def test_a_server_answers_and_is_found(model, folder):
    from servers import serve

    cache = {"SLUICE_CACHE": str(folder / "cache")}
    with serve(model, "-c", 512, "--prompt-cache", folder / "prompts", variables=cache) as server:
        ask = server.openai.chat.completions.create
        chunks = ask(model="smol", messages=MESSAGES, temperature=0, max_tokens=16, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}
        answer = ask(model="smol", messages=MESSAGES, response_format=form).choices[0].message.content
        assert isinstance(json.loads(answer), bool)
        assert server.http.get("/").status_code == 200
        assert "<em>é</em>" in server.http.post("/page/markdown", json={"text": "*é*"}).json()["blocks"][0]
        assert server.url in run("ps", **cache)


def test_weights_on_disk_give_the_same_answer(model):
    from squeezing import squeezed

    with sluice.Engine(model, context=512) as engine:
        expected = engine.chat(MESSAGES, temperature=0, max_tokens=12)
    with squeezed(model, "cpu", ram=0.5, context=512) as engine:
        assert engine.chat(MESSAGES, temperature=0, max_tokens=12) == expected
        assert engine.tiers().weight_bytes.disk and engine.tiers().reader == "pread, direct"
