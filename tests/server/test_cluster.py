"""`sluice serve --ray`, on a Ray cluster of two nodes on this machine."""

import base64
import os
import random
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import servers
from backends import needs_gpu
from crowds import crowd, is_closed
from PIL import Image
from puppets import serve_puppet
from ray_cluster import listening_process, ray_cluster
from servers import refusal, wait_until
from tiny_vision import encoded, tiny_vlm

import sluice
from sluice import CapacityError, DeviceError
from sluice.cli import main
from sluice.server.cluster.placement import Placement, place

pytestmark = servers.ALLOW_TEXT_COMPLETIONS

ASK = {"model": "m", "prompt": "a", "max_tokens": 200, "temperature": 0, "extra_body": {"ignore_eos": True}}
CLIENTS = 32
DUE = "sluice_answers_due"


@pytest.mark.parametrize(
    ("cards", "device", "replicas", "expected"),
    [
        ([2, 0, 4], None, None, Placement(6, "cuda", 4)),
        ([2, 0, 4], " CUDA", 3, Placement(3, "cuda", 3)),
        ([2, 0, 4], "cpu", None, Placement(3, "cpu", 1)),
        ([0, 0], None, 3, Placement(3, "cpu", 2)),
    ],
)
def test_a_gpu_gets_a_replica_or_else_a_machine(cards, device, replicas, expected):
    assert place(cards, device, replicas) == expected


def test_replicas_that_would_never_be_placed_are_refused():
    with pytest.raises(CapacityError, match="--replicas is 3, and each needs a GPU; the Ray cluster has 2"):
        place([1, 1], None, 3)
    with pytest.raises(DeviceError, match="has no GPU"):
        place([0], "cuda", None)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--replicas", "2"], "--replicas has no effect without --ray"),
        (["--ray", "--replicas", "0"], "--replicas is 0"),
        (["--ray"], "pip install '.[ray]'"),
    ],
)
def test_mistakes_are_refused_before_ray_is_called(flags, problem, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main(["serve", "-m", "none", "--port", "0", *flags]) != 0
    assert problem in capsys.readouterr().err


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    with ray_cluster() as variables:
        yield variables


def test_a_replicas_error_reaches_the_command_as_its_last_line(cluster, tmp_path):
    (tmp_path / "empty.gguf").touch()
    flags = ["-m", "empty.gguf", "--port", "0", "--device", "cpu", "--ray", "--replicas", "1"]
    result = subprocess.run(
        [sys.executable, "-m", "sluice", "serve", *flags],
        cwd=tmp_path,
        env=servers.ENVIRONMENT | cluster,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: empty.gguf is "), result.stderr


def test_two_replicas_stream_cancel_are_replaced_and_drain(cluster, tiny_model, tmp_path, load):
    expected = load("cpu").generate("a", max_tokens=200, temperature=0, ignore_eos=True)
    with (
        ThreadPoolExecutor(CLIENTS) as clients,
        serve_puppet(tiny_model("llama3"), tmp_path, "--ray", key="k", variables=cluster) as server,
    ):

        def streamed():
            chunks = server.openai.completions.create(**ASK, stream=True)
            return "".join(chunk.choices[0].text for chunk in chunks)

        def load_both():
            """Starts answers that are held up, some on each replica."""
            server.hold(20)
            answers = []
            while not all(server.samples(DUE)):
                assert len(answers) < CLIENTS, "a replica gets no requests"
                answers.append(clients.submit(streamed))
                wait_until(lambda: server.metric(DUE) == len(answers))
            return answers

        assert "2 on CPU" in server.log()
        assert refusal(server.http.get("/v1/models", headers={"authorization": "Bearer x"}), 401)
        resource.prlimit(listening_process(server.port), resource.RLIMIT_NOFILE, (1024, 1024))
        with crowd(server.port) as waiting:
            assert streamed() == expected
            assert is_closed(waiting[0])

        server.hold(20)
        with server.openai.completions.create(**ASK, stream=True) as chunks:
            assert expected.startswith(next(chunks).choices[0].text)  # while the rest is held up
        wait_until(lambda: server.metric("sluice_answers_total", finish_reason="cancelled") == 1)
        server.release()
        server.wait_until_idle()

        answers = load_both()
        shares = server.samples(DUE)
        os.kill(server.pids()[0], signal.SIGKILL)
        server.release()
        failed = [answer for answer in answers if isinstance(answer.exception(), openai.APIError)]
        assert len(failed) in shares
        assert {answer.result() for answer in answers if answer not in failed} == {expected}
        assert [streamed() for _ in range(4)] == [expected] * 4

        (tmp_path / "fail").touch()
        with pytest.raises(openai.InternalServerError, match="the card fell out"):
            streamed()
        wait_until(lambda: len(server.pids()) == 4 and server.http.get("/health").status_code == 200)
        wait_until(lambda: server.metric("sluice_engine_up") == 2)
        answers = load_both()
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        server.release()
        assert {answer.result() for answer in answers} == {expected}
        assert server.process.wait(servers.PATIENCE_SECONDS) == 0 and len(server.pids()) == 4


def test_a_replica_takes_a_photo_that_comes_in_many_pieces(cluster):
    photo = encoded(Image.frombytes("RGB", (2000, 1500), random.Random(0).randbytes(9_000_000)), "BMP")
    with sluice.Engine(tiny_vlm("gemma3"), device="cpu", threads=1) as engine:
        expected = engine.generate("Look", images=[photo], temperature=0, max_tokens=6)
    message = {"role": "user", "content": "Look", "images": [base64.b64encode(photo).decode()]}
    body = {"messages": [message], "stream": False, "options": {"temperature": 0, "num_predict": 6}}
    with servers.serve(tiny_vlm("gemma3"), "--ray", "--replicas", 1, variables=cluster) as server:
        assert server.http.post("/api/chat", json=body).json()["message"]["content"] == expected
        assert server.openai.models.list().data[0].vision


@needs_gpu
def test_a_replica_on_a_card_gives_the_engines_answer(tiny_model, load):
    pytest.importorskip("ray")
    expected = load("cuda").generate("a", max_tokens=200, temperature=0, ignore_eos=True)
    with (
        ray_cluster(cards=1) as cluster,
        servers.serve(tiny_model("llama3"), "--ray", device="cuda", variables=cluster) as server,
    ):
        assert "1 on NVIDIA" in server.log()
        chunks = server.openai.completions.create(**ASK, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected
        server.wait_until_idle()
