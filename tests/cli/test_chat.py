"""The chat's commands, piped in."""

import json
import stat
from pathlib import Path

import pytest

import sluice
from sluice.cli import answer_options, saved_chats
from sluice.cli.images import user_message
from sluice.text.template.capabilities import EFFORTS

GREEDY = ("--temp", 0, "--max-tokens", 8)
SAMPLE = Path(__file__).parents[1] / "data" / "chat-v1.json"  # Every later release loads it; never change it.
SAVED = json.loads(SAMPLE.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama3")


@pytest.fixture
def chat(run, model, tmp_path, monkeypatch):
    """From the lines of a chat to its JSON, with its `errors`, `code`, `err` and `contents` added."""
    monkeypatch.chdir(tmp_path)

    def chat(*lines, flags=GREEDY):
        code, out, err = run("chat", "-m", model, "--json", *flags, stdin="\n".join(lines))
        record = json.loads(out)
        errors = [line for line in err.split("\n") if line.startswith("error: ")]
        contents = [message["content"] for message in record["messages"]]
        return record | {"errors": errors, "code": code, "err": err, "contents": contents}

    return chat


def test_only_messages_reach_the_model(chat):
    sent = "/usr/bin/x fails", "/notes.txt", "// a comment", "/* another */"
    record = chat("/sav now", "/show", "/clear all", "/save", *sent, "//no_think Hi", "/BYE", "Never read")
    assert record["contents"][::2] == [*sent, "/no_think Hi"]
    assert record["code"] == 2 and len(record["errors"]) == 4 and "//sav" in record["errors"][0]


def test_set_does_what_the_flags_do(chat):
    flags = (
        "--temp",
        1.5,
        "--seed",
        7,
        "--max-tokens",
        6,
        "--repetition-penalty",
        1.2,
        "--system",
        "Sing: a  b",
    )
    lines = "/set temp 1.5", "/SET Seed 7", "/set parameter num_predict 6", "/set repetition-penalty 1.2"
    record = chat(
        *lines, "/set top_k default", '/set system "Sing: a  b"', "Hi", "/set", flags=("--top-k", 1)
    )
    assert record["messages"] == chat("Hi", flags=flags)["messages"]
    assert ["max_tokens", "6"] in map(str.split, record["err"].split("\n")) and record["code"] == 0


def test_a_bad_setting_changes_nothing(chat):
    bad = "temp warm", "top_p 7", "temperature nan", "max_tokens 1.5", "colour red", "think hard", "num_ctx 9"
    record = chat(*(f"/set {words}" for words in (*bad, "system", "seed on")), "Hi")
    assert len(record["errors"]) == 9 and record["messages"] == chat("Hi")["messages"]


def test_the_efforts_are_the_templates():
    assert answer_options.EFFORTS == EFFORTS


def test_reasoning_stays_off_standard_output(run, chat, model, thinking_template):
    flags = "--chat-template", thinking_template, "--logit-bias", "40=100", "--reasoning-budget", 3
    flags += "--max-tokens", 24
    record = chat("Hi", "/set nothink", "Hi", "/set think", "Hi", flags=flags)
    answers = record["messages"][1::2]
    assert ["reasoning_content" in answer for answer in answers] == [True, False, True]
    for result in run("generate", "Hi", "-m", model, *flags), run("chat", "-m", model, *flags, stdin="Hi"):
        assert result.out == answers[0]["content"] + "\n" and "think>" not in result.out
        assert f"[Reasoning]\n{answers[0]['reasoning_content']}\n[End of reasoning]\n" in result.err


def test_a_saved_chat_goes_on_as_if_it_had_not_stopped(chat):
    whole = chat("/set system Sing.", "Grüße", "/save my chat.json", "More")
    assert chat("Forgotten", "/load 'my chat.json'", "More", flags=())["messages"] == whole["messages"]
    assert stat.S_IMODE(Path("my chat.json").stat().st_mode) == 0o600
    assert list(Path().iterdir()) == [Path("my chat.json")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_first_version_of_the_format_loads(chat, encoding):
    Path("old.json").write_text(SAMPLE.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    record = chat("/load old.json", "More", "/save old.json", flags=())
    assert record["messages"][:3] == SAVED["messages"] and len(record["answers"][0]["token_ids"]) == 5
    assert f"/model {SAVED['model']}" in record["err"] and record["code"] == 0


def test_save_replaces_only_this_conversations_own_file(chat):
    Path("notes").write_text("Mine")
    lines = "One", "/save notes", "/save a", "Two", "/save a", "/clear", "/save a", "/save! .", "/save no/b"
    assert len(chat(*lines)["errors"]) == 4 and Path("notes").read_text() == "Mine"
    assert "a exists" in chat("/save a")["errors"][0]
    assert chat("/load a", "/save! notes")["contents"][::2] == ["One", "Two"]
    assert Path("notes").read_bytes() == Path("a").read_bytes()


def test_a_file_that_has_changed_since_is_not_replaced(tmp_path):
    files, path = saved_chats.SavedChats(), tmp_path / "chat.json"
    path.write_bytes(SAMPLE.read_bytes())
    conversation, model = files.load(str(path))
    path.write_text("Edited")
    with pytest.raises(sluice.InputError, match="exists"):
        files.save(str(path), conversation, model, replace=False)


def test_a_bad_file_loses_nothing(chat):
    changes = [
        {"version": 3},
        {"format": "other"},
        {"model": None},
        {"options": {"top_p": 7}},
        {"options": {"tools": []}},
        {"messages": SAVED["messages"][:2]},
        {"messages": SAVED["messages"][::-1]},
        {"messages": [3]},
        {"messages": [user_message("Hi", ["photo.png"]), SAVED["messages"][2]]},
    ]
    texts = ["", "[]", json.dumps(SAVED)[:-9], *(json.dumps(SAVED | change) for change in changes)]
    for at, text in enumerate(texts):
        Path(f"{at}.json").write_text(text)
    record = chat("One", *(f"/load {at}.json" for at in range(len(texts) + 1)), "Two")
    assert [f"{at}.json" in error for at, error in enumerate(record["errors"])] == [True] * (len(texts) + 1)
    assert record["messages"] == chat("One", "Two")["messages"]


def test_another_model_takes_over_the_conversation(chat, tiny_model, thinking_template):
    other = tiny_model("qwen3_5")
    record = chat("One", f"/model {other}", "Two", flags=(*GREEDY, "--chat-template", thinking_template))
    with sluice.Engine(other) as engine:
        assert record["answers"][1]["text"] == engine.chat(
            record["messages"][:3], temperature=0, max_tokens=8
        )
    assert "--chat-template" in record["err"] and record["code"] == 0


def test_a_failed_switch_loses_neither_the_conversation_nor_the_model(chat, model, tiny_model, monkeypatch):
    expected, huge, engines = chat("One", "Two")["messages"], str(tiny_model("qwen3_5")), []

    def load(name, real=sluice.Engine, **settings):
        assert all(engine._current is None for engine in engines), "two models are loaded at once"
        if name == huge:
            raise sluice.CapacityError("it does not fit; use -q")
        engines.append(real(name, **settings))
        return engines[-1]

    monkeypatch.setattr(sluice, "Engine", load)
    for name, loads in (("./absent.gguf", 1), (huge, 2)):
        engines.clear()
        record = chat("One", f"/model {name}", "Two")
        assert (record["messages"], record["code"], len(engines)) == (expected, 1, loads)
        assert f"goes on with {model}" in record["errors"][0]
