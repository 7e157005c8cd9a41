"""`sluice pull`, `list`, `show` and `rm`."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import scan_cache_dir
from mock_hub import REPO
from model_stores import needs_links, write

from sluice.catalog import local_models
from sluice.cli import main


@pytest.fixture
def sluice(capsys):
    def run(*words, code=0):
        assert main(words) == code
        printed = capsys.readouterr()
        assert not code or (not printed.out and printed.err.count("\n") == 1)
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


@pytest.fixture
def filled(stores, gguf):
    stores.hub("o/r", {"x-Q8_0.gguf": gguf(), "x-Q4_0.gguf": gguf("Q4_0")})
    params = {"temperature": 0.5, "num_ctx": 4096}
    stores.ollama("pirate/latest", gguf(), system="Say \x1b[2Jarr.", params=params, license="Free as air")
    stores.ollama("tuned/latest", adapter=b"GGUF")
    stores.lmstudio("maker/m", {"m-F16.gguf": gguf("F16", general__odd=float("nan"))})
    return stores


def names():
    return [model.name for model in local_models()]


def test_list(sluice, filled, gguf):
    listed = sluice("list", "--json")["models"]
    assert [(model["name"], model["source"], model["quantization"]) for model in listed] == [
        ("maker/m:F16", "lmstudio", "F16"),
        ("o/r:Q4_0", "hub", "Q4_0"),
        ("o/r:Q8_0", "hub", "Q8_0"),
        ("pirate:latest", "ollama", "Q8_0"),
    ]
    assert listed[2]["size"] == len(gguf())
    *rows, note = sluice("list").splitlines()
    assert [row.split()[0] for row in rows] == ["NAME", *names()] and "1 more cannot be used" in note
    assert "no GGUF weights" in sluice("list", "--all")
    assert list(sluice("list", "-a", "--json")["unusable"]) == ["tuned:latest"]


def test_an_empty_list_says_what_to_do(sluice, stores):
    assert "sluice pull" in sluice("list") and sluice("list", "--json") == {"models": []}


def test_show(sluice, filled):
    text = sluice("show", "Pirate")
    assert all(
        words in text for words in ("llama", "temperature  0.5", "num_ctx  4096", "arr.", "Free as air")
    )
    assert "\x1b" not in text
    fields = sluice("show", "pirate", "--json")
    assert (fields["system"], fields["options"]) == ("Say \x1b[2Jarr.", {"temperature": 0.5})
    assert sluice("show", fields["location"], "--template") == fields["template"] + "\n"
    assert sluice("show", "maker/m:F16", "--json")["metadata"]["general.odd"] is None
    assert "stores no licence" in sluice("show", "o/r:Q8_0", "--license", code=1)
    assert "no GGUF weights" in sluice("show", "tuned", code=1)
    assert "not on this machine" in sluice("show", "some/other", code=1)


def test_pull_prints_a_name_that_works(sluice, hub, safetensors):
    hub.files = safetensors
    assert sluice("pull", f"https://huggingface.co/{REPO}", "--json")["name"] == REPO
    assert sluice("plan", "-m", REPO, "--gpu", "none", "--ram", "16G", "--json")["model"] == REPO
    assert "already here" in sluice("pull", REPO)


def test_rm_refuses_other_programs_models_and_then_removes_nothing(sluice, filled):
    before = filled.contents()
    assert "`ollama rm pirate:latest`" in sluice("rm", "o/r:Q8_0", "pirate", code=1)
    assert "`ollama rm tuned:latest`" in sluice("rm", "tuned", code=1)
    assert "LM Studio's" in sluice("rm", "maker/m", code=1)
    assert "could mean o/r:Q4_0, o/r:Q8_0" in sluice("rm", "o/r", code=1)
    for name in ("o/r:Q4", "o/r:Q4_K_M", "o", "..", local_models()[1].location):
        assert "is not a model on this machine" in sluice("rm", name, code=1)
    assert filled.contents() == before


@needs_links
def test_rm_leaves_siblings_and_shared_blobs(sluice, stores, gguf, shards):
    stores.hub("o/r", {"x-Q8_0.gguf": gguf("F16"), "x-Q4_0.gguf": gguf("Q4_0")}, "1" * 40)
    stores.hub("o/r", {"x-Q8_0.gguf": gguf(), "x-UD-Q8_0.gguf": gguf(), "imatrix.gguf": b"counts"} | shards)
    stores.hub("o/r", {"x-Q4_0.gguf": gguf("Q4_0")}, "3" * 40, "dev")
    freed = {"o/r:Q8_0": len(gguf("F16")), "o/r:Q5_0": sum(map(len, shards.values())), "o/r:Q4_0": 0}
    removed = sluice("rm", "O/R:q8_0", "o/r:Q5_0", "o/r:Q4_0", "o/r:q4_0", "--json")["removed"]
    assert {each["name"]: each["freed"] for each in removed} == freed
    assert names() == ["hf.co/o/r/tree/dev:Q4_0", "o/r:UD-Q8_0"]
    sluice("rm", *names())
    cache = scan_cache_dir(stores.cache)
    assert not cache.warnings and cache.size_on_disk == len(b"counts")


def test_rm_of_the_last_model_removes_its_repository(sluice, stores, gguf, safetensors):
    stores.hub("o/r", safetensors | {"x-Q8_0.gguf": gguf()})
    sluice("rm", "o/r")
    assert names() == ["o/r:Q8_0"]
    assert "Removed o/r:Q8_0" in sluice("rm", "o/r") and not list(stores.cache.iterdir())


@needs_links
def test_rm_follows_no_link_out_of_the_cache(sluice, stores, gguf, tmp_path):
    snapshot = stores.hub("o/r", {"x-Q8_0.gguf": gguf(), "config.json": b"{}"})
    own = [write(tmp_path / f"own{number}.gguf", gguf()) for number in range(2)]
    (snapshot / "x-Q4_0.gguf").symlink_to(own[0])
    (blob := (snapshot / "x-Q8_0.gguf").resolve()).unlink()
    blob.symlink_to(own[1])
    sluice("rm", "o/r:Q4_0", "o/r:Q8_0")
    assert not names() and all(path.exists() for path in own)


@needs_links
def test_rm_frees_a_blob_of_the_shared_store_with_its_last_user(sluice, stores, gguf):
    shared = pytest.importorskip("huggingface_hub.utils._shared_blobs")
    for repo in ("o/a", "o/b"):
        blob = (stores.hub(repo, {"x-Q8_0.gguf": gguf()}) / "x-Q8_0.gguf").resolve()
        assert shared.publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="5" * 64, cache_dir=stores.cache, expected_size=len(gguf())
        )
    assert sluice("rm", "o/a", "--json")["removed"][0]["freed"] == 0 and names() == ["o/b:Q8_0"]
    assert sluice("rm", "o/b", "--json")["removed"][0]["freed"] == len(gguf())


def imports_of(words, **environment):
    command = [sys.executable, "-X", "importtime", "-m", "sluice", *words.split()]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("words", ["list", "show pirate", "pull o/r", "rm o/r:Q4_0"])
def test_local_commands_import_nothing_slow(filled, words):
    imported = imports_of(words, HF_HUB_OFFLINE="1")
    assert "sluice.catalog" in imported
    assert not imported & {"torch", "numpy", "gguf", "jinja2", "huggingface_hub.utils", "fastapi"}


def test_a_download_imports_no_torch(hub, gguf):
    hub.files = {"x-Q8_0.gguf": gguf(), "x-Q4_0.gguf": gguf("Q4_0")}
    local = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    assert "torch" not in imports_of(f"pull {REPO}", HF_HUB_DISABLE_TELEMETRY="1", **local)
    assert len(names()) == 1
