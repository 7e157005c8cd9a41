"""--image and /image, with a model in this process and through a server."""

import json
import sys
from pathlib import Path

import pytest
import servers
from tiny_vision import drawing, tiny_vlm

import sluice
from sluice.cli.local_server import announced
from sluice.events import Content, End
from sluice.server.http import bodies

GREEDY = ("--temp", 0, "--max-tokens", 6)
FILES = {"one.png": drawing(48, 40), "my (2).JPG": drawing(40, 64, seed=1)}
SAMPLE = Path(__file__).parents[1] / "data" / "chat-v2.json"  # Every later release loads it; never change it.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path))
    monkeypatch.delenv("SLUICE_HOST", raising=False)
    for name, content in (FILES | {"notes.png": b"Notes", "empty.png": b""}).items():
        Path(name).write_bytes(content)


@pytest.fixture(scope="module")
def model():
    return tiny_vlm("smolvlm")


@pytest.fixture
def chat(run, model):
    def chat(*lines):
        result = run("chat", "-m", model, "--json", *GREEDY, stdin="\n".join(lines))
        errors = [line for line in result.err.split("\n") if line.startswith("error: ")]
        return json.loads(result.out)["messages"], errors

    return chat


def test_every_command_gives_the_engines_answer(run, chat, model):
    with sluice.Engine(model) as engine:
        expected = engine.generate("Compare", images=FILES.values(), temperature=0, max_tokens=6)
        assert expected != engine.generate("Compare", raw=False, temperature=0, max_tokens=6)
    flags = *GREEDY, "--image", "one.png", "--image", "my (2).JPG"
    assert run("generate", "Compare", "-m", model, *flags).out == f"{expected}\n"
    assert run("run", model, "Compare", *flags).out == f"{expected}\n"
    messages, errors = chat("/image 'one.png'", r"/IMAGE my\ \(2\).JPG", "Compare", "More")
    assert (messages[1]["content"], messages[2]["content"], errors) == (expected, "More", [])


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--image", "absent.png"], "cannot read absent.png"),
        (["--image", "."], "cannot read ."),
        (["--image", "empty.png"], "empty.png is empty"),
        (["--image", "one.png", "--raw"], "--image needs the chat template"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_looked_for(run, flags, fault):
    result = run("generate", "Hi", "-m", "./absent.gguf", *flags)
    assert result.code == 2 and fault in result.err


def test_a_bad_image_is_refused_at_once_and_others_can_be_taken_off(chat):
    messages, errors = chat("/image one.png", "/image clear", "/image notes.png", "/image", "Hi")
    assert messages[0]["content"] == "Hi" and len(errors) == 2 and "notes.png is not attached" in errors[0]


def test_a_saved_chat_holds_its_images(chat):
    whole, _ = chat("Hi", "/save text.json", "/image one.png", "Look", "/save chat.json", "More")
    Path("one.png").unlink()
    assert chat("/load chat.json", "More") == (whole, [])
    assert [json.loads(Path(name).read_text())["version"] for name in ("text.json", "chat.json")] == [1, 2]
    messages, errors = chat(f"/load {SAMPLE}", "More")
    assert messages[:2] == json.loads(SAMPLE.read_text())["messages"] and not errors


def test_a_model_that_reads_only_text_takes_over_without_the_images(chat, tiny_model):
    switch = f"/model {tiny_model('llama3')}"
    lines = (
        "/image one.png",
        "Look",
        "/image one.png",
        switch,
        "Refused",
        "/image clear",
        "/image one.png",
        "More",
    )
    messages, errors = chat(*lines)
    assert messages[2]["content"] == "More" and len(messages) == 4
    assert ["reads only text" in error for error in errors] == [True, True] and "/image clear" in errors[0]


def test_a_server_gets_the_files_and_a_chat_that_outgrows_its_limit_goes_on(run, monkeypatch):
    with servers.scripted() as server, announced(server.url):
        server.engine.script, server.engine.sees_images = [Content("Served"), End("stop", 1)], True
        assert run("run", "scripted", "Look", "--image", "one.png").out == "Served\n"
        image, text = server.engine.started[-1].prompt[0]["content"]
        assert (image["image"], text["text"]) == (FILES["one.png"], "Look")

        monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 2 * len(FILES["one.png"]))
        monkeypatch.setattr(sys.modules["sluice.cli.run"], "is_interactive", lambda: True)
        result = run("run", "scripted", "--image", "one.png", stdin="One\n/image one.png\nTwo")
        assert result.out == "Served\nServed\n" and "dropped its oldest turn" in result.err
        assert server.engine.started[-1].prompt[0]["content"][1]["text"] == "Two"
