"""The records by which `run` and `ps` find a server. No address here is ever called."""

import stat
import subprocess
import sys

import pytest

from sluice.cli.local_server import announced, running_servers
from sluice.errors import InputError

ANNOUNCER = """
from sluice.cli.local_server import announced
with announced("http://127.0.0.1:1"):
    print(flush=True)
    input()
"""


def server_urls():
    return [server.url for server in running_servers()]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_CACHE", str(tmp_path))
    monkeypatch.delenv("SLUICE_HOST", raising=False)


def test_a_server_is_found_while_it_is_announced(tmp_path):
    assert server_urls() == []
    with announced("http://0.0.0.0:1"), announced("http://[::]:2"):
        assert server_urls() == ["http://127.0.0.1:1", "http://[::1]:2"]
        for record in tmp_path.rglob("*.json") if sys.platform != "win32" else ():
            assert [stat.S_IMODE(each.stat().st_mode) for each in (record, record.parent)] == [0o600, 0o700]
    assert not list(tmp_path.rglob("*.json"))


def test_the_record_of_a_killed_server_is_ignored_and_removed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ANNOUNCER], **pipes) as process:
        process.stdout.readline()
        assert server_urls() == ["http://127.0.0.1:1"]
        process.kill()
    assert list(tmp_path.rglob("*.json"))
    assert server_urls() == [] == list(tmp_path.rglob("*.json"))


def test_a_server_that_cannot_be_recorded_runs_and_says_so(tmp_path):
    (tmp_path / "servers").touch()
    with pytest.warns(UserWarning, match="SLUICE_HOST=http://127.0.0.1:1"), announced("http://127.0.0.1:1"):
        assert server_urls() == []


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("localhost", "http://localhost:8080"),
        (" 0.0.0.0:9 ", "http://127.0.0.1:9"),
        ("[::1]", "http://[::1]:8080"),
        ("HTTPS://localhost/llm/v1/", "https://localhost/llm"),
    ],
)
def test_a_named_server_is_the_only_one(monkeypatch, given, url):
    monkeypatch.setenv("SLUICE_HOST", given)
    with announced("http://127.0.0.1:1"):
        assert server_urls() == [url]


@pytest.mark.parametrize("given", ["localhost:port", "ftp://localhost", "http://", "local host", "[::1"])
def test_a_bad_address_is_refused(monkeypatch, given):
    monkeypatch.setenv("SLUICE_HOST", given)
    with pytest.raises(InputError, match="SLUICE_HOST is"):
        server_urls()
