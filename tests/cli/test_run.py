"""`run` and `ps`, with real servers. Each test sees only the records in a cache folder of this module's."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import servers
from terminals import PATIENCE_SECONDS, Terminal

import sluice
from sluice.cli import main
from sluice.cli.local_server import announced
from sluice.cli.served_model import find_served
from sluice.cli.server_session import ServerSession
from sluice.events import Content, End

GREEDY = ("--temp", 0, "--max-tokens", 8)
KEY = "open-sesame"
SLUICE = [sys.executable, "-m", "sluice"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model, thinking_template):
    """It holds the models `plain` and `thinker`."""
    folder = tmp_path_factory.mktemp("served")
    for name in ("plain", "thinker"):
        shutil.copytree(tiny_model("llama3"), folder / name)
    settings = json.loads((path := folder / "thinker" / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"chat_template": thinking_template.read_text()}))
    return folder


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No server is in sight, and a proxy would refuse any call."""
    monkeypatch.chdir(tmp_path)
    for name in ("SLUICE_CACHE", "HOME", "HF_HUB_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("SLUICE_HOST", "SLUICE_API_KEY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", url := f"http://127.0.0.1:{deaf.getsockname()[1]}")
        yield url


@pytest.fixture(scope="module")
def running(folder):
    (folder / "models.toml").write_text(
        '[models.plain]\nmodel = "plain"\naliases = ["usual"]\n[models.thinker]\nmodel = "thinker"\n'
    )
    flags = "-m", "plain", "-m", "thinker", "--config", "models.toml", "-c", 256
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)  # The server's paths are relative, and no test runs in its folder.
        with servers.serve(None, *flags, key=KEY, variables={"SLUICE_CACHE": str(folder)}) as server:
            patch.undo()
            yield server


@pytest.fixture
def server(running, folder, isolated, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE", str(folder))
    monkeypatch.setenv("SLUICE_API_KEY", KEY)
    return running


@pytest.fixture
def scripted(folder, monkeypatch):
    """A server of one model, which answers to any name."""
    with servers.scripted() as server:
        server.engine.script = [Content("Served"), End("stop", 1)]
        with announced(server.url):
            yield server


def environment():
    return os.environ | {"PYTHONPATH": servers.ENVIRONMENT["PYTHONPATH"], "TERM": "xterm"}


def test_without_a_server_run_answers_as_generate_does(run, folder):
    model = folder / "plain"
    expected = run("generate", "Sum it up", "-m", model, *GREEDY, stdin="Notes\n")
    assert run("run", model, "Sum", "it", "up", *GREEDY, stdin="Notes\n") == expected
    assert run("run", model, *GREEDY, stdin="Notes\n\nSum it up\n") == expected
    assert "sluice run --help" in run("run", model).err
    assert run("ps") == (0, "", "No server is running; `sluice serve` starts one.\n")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("plain", "--temp 1.5 --seed=-1 --top-k 90 --logit-bias 40=3 --logit-bias 41=-inf --system Sing"),
        ("thinker", "--temp 0 --logit-bias 40=100 --reasoning-budget 3"),
        ("thinker", "--temp 0 --logit-bias 40=100 --no-reasoning"),
    ],
)
def test_a_server_gives_the_answer_that_the_engine_does(run, server, folder, monkeypatch, name, flags):
    words = "Hi", "--max-tokens", 16, *flags.split()
    expected = run("generate", "-m", folder / name, "--device", "cpu", "--threads", 1, *words)
    monkeypatch.setattr(sluice, "Engine", None)
    assert run("run", name, *words) == expected
    assert run("run", folder / name, *words) == expected


@pytest.mark.parametrize("words", ["run USUAL:latest Hi", "run plain Hi --reasoning-effort low", "ps"])
def test_little_is_imported_beside_a_server(server, words):
    command = [sys.executable, "-X", "importtime", *SLUICE[1:], *words.split()]
    done = subprocess.run(
        command, env=environment(), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and done.stdout and "http.client" in imported
    assert not imported & {"torch", "numpy", "huggingface_hub", "prompt_toolkit", "rich"}
    assert "--" in words or "pydantic" not in imported  # Typer needs it to read flags.


def test_run_waits_for_a_slow_pipe(scripted, monkeypatch):
    reading, writing = os.pipe()
    with os.fdopen(reading) as stdin, os.fdopen(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        threading.Timer(0.2, lambda: (pipe.write("Late"), pipe.close())).start()
        assert main(["run", "scripted", "Hi"]) == 0
    assert scripted.engine.started[0].prompt == [{"role": "user", "content": "Late\n\nHi"}]


def test_a_server_of_another_model_is_not_asked(run, scripted, folder, tmp_path):
    assert run("run", "Scripted", "Hi") == (0, "Served\n", "")
    shutil.copytree(folder / "plain", tmp_path / "elsewhere" / "scripted")
    for model in (folder / "plain", "elsewhere/scripted"):
        assert run("run", model, "Hi", *GREEDY) == run("generate", "Hi", "-m", model, *GREEDY)
    assert len(scripted.engine.started) == 1


def test_a_model_is_found_under_the_name_that_the_list_gives_it(run, folder, tmp_path):
    shutil.copytree(folder / "plain", tmp_path / "models--a--b" / "snapshots" / ("0" * 40))
    (tmp_path / "models--a--b" / "refs").mkdir()
    (tmp_path / "models--a--b" / "refs" / "main").write_text("0" * 40)
    with servers.scripted(engine=type("Listed", (servers.ScriptedEngine,), {"name": "a/b"})()) as server:
        server.engine.script = [Content("Served"), End("stop", 1)]
        with announced(server.url):
            assert run("run", "hf.co/a/b", "Hi").out == "Served\n"


def test_a_chat_sends_nothing_to_what_has_taken_its_servers_port():
    with servers.scripted() as server:
        with announced(server.url):
            session = ServerSession("scripted", find_served("scripted"))
        with pytest.raises(sluice.SluiceError, match="no longer serves scripted"):
            session.ask([{"role": "user", "content": "Secret"}], {})
        assert not server.engine.started


@pytest.mark.parametrize("flags", ["--context 64", "--quant q8_0", "--device cpu", "--no-prefetch"])
def test_a_flag_that_a_server_cannot_take_loads_the_model_here(run, server, folder, flags):
    assert run("run", "plain", "Hi", *GREEDY).code == 0
    result = run("run", folder / "plain", "Hi", *GREEDY, *flags.split())
    assert result.out == run("generate", "Hi", "-m", folder / "plain", *GREEDY, *flags.split()).out
    assert f"loaded here, because the server at {server.url} cannot take {flags.split()[0]}." in result.err


def test_a_missing_key_is_named(run, server, folder, monkeypatch):
    monkeypatch.delenv("SLUICE_API_KEY")
    result = run("run", folder / "plain", "Hi", *GREEDY)
    assert result.code == 0 and "SLUICE_API_KEY" in result.err
    monkeypatch.setenv("SLUICE_HOST", server.url)
    for result in run("run", "plain", "Hi"), run("ps"):
        assert result[:2] == (1, "") and "SLUICE_API_KEY" in result.err


def test_a_named_address_that_is_not_sluice_gets_no_prompt(run, folder, isolated, monkeypatch):
    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>")

    with HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        for host, words in ((f"127.0.0.1:{other.server_port}", "as Sluice does"), (isolated, "is running")):
            monkeypatch.setenv("SLUICE_HOST", host)
            result = run("run", folder / "plain", "Hi")
            assert result[:2] == (1, "") and words in result.err


def test_a_failure_within_an_answer_is_an_error(run, scripted):
    scripted.engine.script = [Content("Half"), End("cancelled", 1, error=sluice.DeviceError("it fell out"))]
    result = run("run", "scripted", "Hi")
    assert result[:2] == (1, "Half\n") and "it fell out" in result.err


def test_ps_lists_what_is_loaded(run, server):
    assert run("run", "plain", "Hi", *GREEDY).code == 0
    titles, *rows = run("ps").out.splitlines()
    (row,) = (row for row in rows if row.startswith("plain "))
    assert titles.split()[:2] == ["NAME", "VRAM"]
    assert all(words in row for words in ("100% RAM", " 256 ", "in 30 min", server.url))
    (listed,) = run("ps", "--json").json["servers"]
    assert listed["url"] == server.url and len(listed["models"]) == len(rows)


def test_ctrl_c_cancels_the_servers_answer(scripted, tmp_path, request):
    scripted.engine.script = [Content("Unending\x1b]0;title\x07\x9b")]
    scripted.engine.encode_chat = lambda messages, **options: [0]
    terminal = Terminal([*SLUICE, "run", "scripted"], tmp_path, environment())
    request.addfinalizer(terminal.close)
    terminal.type("Hi\r")
    terminal.expect("Unending␛]0;title␇\ufffd")
    terminal.press("\x03")
    servers.wait_until(lambda: scripted.engine.started[0].cancelled)
    terminal.type("/stats\r")
    terminal.expect("stopped")
    terminal.type("/bye\r")
    assert terminal.process.wait(PATIENCE_SECONDS) == 0


def test_a_chat_at_a_terminal_through_a_server(server, tmp_path, request):
    flags = "--max-tokens", "8", "--logit-bias", "40=100"
    terminal = Terminal([*SLUICE, "run", "plain", *flags], tmp_path, environment())
    request.addfinalizer(terminal.close)
    terminal.expect(f"plain on the server at {server.url}")
    for line in ("z" * 130, "q" * 130):
        terminal.type(f"{line}\r")
    terminal.expect("context of 256 tokens is full, so the chat dropped its oldest turn")
    terminal.type("z" * 300 + "\r")
    terminal.expect("too many for a context of 256.* is kept")
    terminal.type("/model ./absent\r")
    terminal.expect("goes on with plain")
    terminal.type("/model thinker\r")
    terminal.type("Why?\r")
    terminal.expect(r"\[End of reasoning\]")
    terminal.type("/stats\r")
    terminal.expect("8 new tokens")
    terminal.type("/save chat.json\r")
    terminal.type("/bye\r")
    assert terminal.process.wait(PATIENCE_SECONDS) == 0
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert (saved["model"], len(saved["messages"])) == ("thinker", 6)
