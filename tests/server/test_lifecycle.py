"""The server as a process: starting, draining, and an engine that is held up or dies."""

import signal
import socket
import subprocess
import sys

import openai
import pytest
import servers
from puppets import serve_puppet
from servers import wait_until

from sluice.cli import main

pytestmark = servers.ALLOW_TEXT_COMPLETIONS

TEXT = "/v1/completions"
ENDLESS = {"model": "m", "prompt": "a", "max_tokens": 1000, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def puppet(tiny_model, tmp_path):
    with serve_puppet(tiny_model("llama3"), tmp_path) as server:
        yield server


def test_a_disconnect_during_prefill_and_then_a_drain(puppet):
    before = puppet.steps()
    puppet.hold(0)
    with puppet.post_unread(TEXT, {"prompt": [7] * 1000}):
        wait_until(lambda: puppet.steps() > before)
    wait_until(lambda: puppet.metric("sluice_answers_due") == 0)
    puppet.release()
    puppet.wait_until_idle()
    assert puppet.steps() == before + 1

    puppet.hold(20)
    chunks = puppet.openai.completions.create(**ENDLESS, stream=True, stream_options={"include_usage": True})
    puppet.process.send_signal(signal.SIGTERM)

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", puppet.port)) != 0

    wait_until(refuses_connections)
    puppet.release()
    assert list(chunks)[-1].usage.completion_tokens == 1000
    assert puppet.process.wait(servers.PATIENCE_SECONDS) == 0


def test_an_engine_that_dies_is_loaded_again_and_then_ctrl_c(puppet, tmp_path):
    puppet.hold(20)
    chunks = puppet.openai.completions.create(**ENDLESS, stream=True)
    with puppet.post_unread(TEXT, {"prompt": "b", "max_tokens": 1000, "ignore_eos": True}) as waiting:
        wait_until(lambda: puppet.metric("sluice_answers_due") == 2)
        (tmp_path / "fail").touch()
        puppet.release()
        with pytest.raises(openai.APIError, match="the card fell out"):
            list(chunks)
        assert waiting.recv(100).startswith(b"HTTP/1.1 503")
    assert puppet.http.post(TEXT, json={"prompt": "c"}).status_code == 200
    assert puppet.metric("sluice_engine_up") == puppet.metric("sluice_engine_failures_total") == 1
    assert puppet.log().count(" error: ") == puppet.log().count("is loaded again") == 1

    puppet.process.send_signal(signal.SIGINT)
    assert puppet.process.wait(servers.PATIENCE_SECONDS) == 130


def test_a_taken_port_is_one_line_before_anything_heavy_is_imported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "sluice",
            "--port",
            port,
            "-m",
            "./absent",
            "--serve",
        ]
        done = subprocess.run(command, env=servers.ENVIRONMENT, capture_output=True, encoding="utf-8")
    lines = done.stderr.splitlines()
    (said,) = [line for line in lines if not line.startswith("import time:")]
    assert done.returncode == 1 and said.startswith(f"error: port {port} on 127.0.0.1 is taken; ")
    assert not {"torch", "fastapi", "uvicorn"} & {line.rpartition("|")[2].strip() for line in lines}


@pytest.mark.parametrize(
    "flag", ["--port=70000", "--max-queue=-1", "--drain=nan", "--cors-origin=chat.example", "--max-batch=0"]
)
def test_bad_flags_are_reported_before_the_model_is_opened(flag, capsys):
    assert main(["serve", "-m", "./absent", "--port=0", flag]) == 2
    assert flag.partition("=")[2] in capsys.readouterr().err
