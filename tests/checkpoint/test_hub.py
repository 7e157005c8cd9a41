"""Hub names, through the real client and a small hub on this machine."""

import hashlib
import json
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import tiny_drafts
import tiny_models
from conversions import converted
from huggingface_hub import constants
from refusals import refusal

from sluice.checkpoint import open_checkpoint, open_draft, outline_checkpoint
from sluice.text import load_text

REPO = "owner/tiny"
COMMIT = "a" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        name = path.removeprefix(f"/{REPO}/resolve/").partition("/")[2]
        if hub.failure and path.startswith(hub.failing):
            self.answer(*hub.failure)
        elif path == f"/api/models/{REPO}":
            listing = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            self.answer(200, {}, json.dumps(listing).encode())
        elif name in hub.files:
            hub.fetched.add(name)
            etag = hashlib.sha256(hub.files[name]).hexdigest()
            self.answer(200, {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}, hub.files[name])
        else:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """Keeps standard error for what Sluice prints."""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.fetched, server.failure = {}, [], set(), None
        server.failing = "/"
        endpoint, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

        def resolve_only_the_server(host, port, *arguments, **options):
            if (host, port) != server.server_address:
                pytest.fail(f"the client tried to reach {host}:{port}")
            return resolve(host, port, *arguments, **options)

        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_the_server)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def safetensors_hub(hub, tiny_pair, tmp_path):
    folder, model = tiny_pair("llama3")
    model.save_pretrained(tmp_path / "sharded", max_shard_size="2MB")
    hub.files = contents(folder) | contents(tmp_path / "sharded")
    del hub.files["model.safetensors"]
    return hub


@pytest.fixture
def gguf_hub(hub, tiny_pair, tmp_path):
    pytest.importorskip("gguf")
    model, folder = tiny_pair("llama3")[1], tmp_path / "written"
    folder.mkdir()
    for label, kind in {"F16": "F16", "BF16": "BF16", "Q4_0": "Q4_0", "UD-Q4_0": "Q5_0"}.items():
        tiny_models.write_gguf(model, folder / f"tiny-{label}.gguf", kind)
    tiny_models.write_gguf(model, folder / "tiny-Q8_0.gguf", "Q8_0", shard_tensors=8)
    hub.files = {("Q8_0/" if "Q8_0" in name else "") + name: data for name, data in contents(folder).items()}
    hub.files["mmproj-F16.gguf"] = b"not a language model"
    return hub


def format_of(name):
    with closing(open_checkpoint(name)) as checkpoint:
        assert load_text(checkpoint)[1].available
        return checkpoint.weights["output.weight"].format.name


def test_only_the_needed_files_are_fetched_and_only_once(safetensors_hub, capsys):
    hub, needed = safetensors_hub, set(safetensors_hub.files)
    hub.files |= dict.fromkeys(["pytorch_model.bin", "custom.py", "consolidated.safetensors"], b"unwanted")
    assert format_of(REPO) == "F32"
    assert hub.fetched == needed
    printed = capsys.readouterr()
    assert f"Downloading {REPO}" in printed.err and not printed.out
    hub.requests.clear()
    assert format_of(f"{REPO}/") == "F32"
    assert not hub.requests


def test_the_streaming_format_is_planned_from_its_manifest_and_fetched_once(hub, tiny_model, tmp_path):
    needed = contents(converted(tiny_model("llama3"), tmp_path / "streamed"))
    hub.files = needed | {"README.md": b"unwanted"}
    assert outline_checkpoint(REPO).outlined and hub.fetched == {"sluice.json"}
    weights = hub.files.pop("weights-00001.blocks")
    assert "lacks weights-00001.blocks" in refusal(REPO)
    hub.files["weights-00001.blocks"] = weights
    assert format_of(REPO) == "F32" and hub.fetched == set(needed)
    hub.requests.clear()
    assert format_of(REPO) == "F32" and not hub.requests


def test_an_outline_fetches_only_the_config_and_only_once(safetensors_hub, capsys):
    hub = safetensors_hub
    assert outline_checkpoint(REPO).outlined
    assert hub.fetched == {"config.json"} and "Downloading" not in capsys.readouterr().err
    hub.requests.clear()
    assert outline_checkpoint(REPO, quant="q4_k").outlined and not hub.requests
    assert format_of(REPO) == "F32"
    with closing(outline_checkpoint(REPO)) as checkpoint:
        assert not checkpoint.outlined


@pytest.mark.parametrize(
    ("name", "settings", "format"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4_256"),
        ("quantize_config.json", {"bits": 4, "group_size": 32}, "Q4_0"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}, "INT4"),
    ],
)
def test_a_quantizers_own_file_comes_with_the_config(safetensors_hub, name, settings, format):
    safetensors_hub.files[name] = json.dumps(settings).encode()
    assert outline_checkpoint(REPO).weights["blk.0.ffn_up.weight"].format.name == format
    assert safetensors_hub.fetched == {"config.json", name}


def test_an_unknown_quantization_is_refused_before_its_weights_come(safetensors_hub):
    safetensors_hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'
    assert "'W4A8_AWQ'" in refusal(REPO)
    assert safetensors_hub.fetched == {"config.json", "hf_quant_config.json"}


def test_a_hub_gguf_is_opened_in_place_of_an_outline(gguf_hub):
    assert "has several GGUF files" in refusal(REPO, outline_checkpoint)
    with closing(outline_checkpoint(f"{REPO}:Q4_0")) as checkpoint:
        assert not checkpoint.outlined and gguf_hub.fetched == {"tiny-Q4_0.gguf"}


def test_a_draft_is_checked_before_its_weights_come_and_needs_no_tokenizer(hub, tiny_pair, tmp_path):
    folder, model = tiny_pair("llama3")
    tiny_drafts.build_dflash(model, tmp_path / "draft")
    hub.files = contents(tmp_path / "draft")
    assert "cannot run alone" in refusal(REPO)
    with closing(open_checkpoint(tiny_pair("llama")[0])) as other:
        assert "for a model with hidden size 256" in refusal(REPO, lambda name: open_draft(name, other))
    assert hub.fetched == {"config.json"}
    with closing(open_checkpoint(folder)) as target:
        open_draft(REPO, target).close()
        hub.requests.clear()
        with closing(open_draft(REPO, target)) as draft:
            assert draft.config.dflash.block == 8 and not hub.requests


def test_an_unfinished_download_is_completed(safetensors_hub, tmp_path):
    format_of(REPO)
    shard = max((tmp_path / "cache").glob("*/snapshots/*/*.safetensors"))
    shard.resolve().unlink()
    assert format_of(REPO) == "F32"
    assert shard.exists()


def test_an_unknown_architecture_is_refused_before_its_weights_are_fetched(safetensors_hub):
    safetensors_hub.files["config.json"] = b'{"model_type": "mamba"}'
    assert "'mamba'" in refusal(REPO)
    assert safetensors_hub.fetched == {"config.json"}


@pytest.mark.parametrize(
    ("quant", "format", "files"),
    [
        ("f16", "F16", 1),
        ("Q4_0", "Q4_0", 1),
        ("ud-q4_0", "Q5_0", 1),
        ("q8_0", "Q8_0", 3),
        ("tiny-BF16.gguf", "BF16", 1),
    ],
)
def test_a_quant_picks_its_files_and_then_needs_no_hub(gguf_hub, capsys, quant, format, files):
    assert format_of(f"{REPO}:{quant}") == format
    assert len(gguf_hub.fetched) == files
    gguf_hub.requests.clear()
    capsys.readouterr()
    assert format_of(f"{REPO}:{quant}") == format
    assert not gguf_hub.requests and not capsys.readouterr().err


def test_a_loose_match_in_the_cache_is_announced(gguf_hub, capsys):
    format_of(f"{REPO}:UD-Q4_0")
    assert format_of(f"{REPO}:Q4_0") == "Q5_0"
    assert "Using the cached tiny-UD-Q4_0.gguf" in capsys.readouterr().err
    assert format_of(f"{REPO}:tiny-Q4_0.gguf") == "Q4_0"


@pytest.mark.parametrize("name", [REPO, f"{REPO}:Q4"])
def test_the_quants_on_offer_are_listed(gguf_hub, name):
    assert refusal(name).endswith("BF16, F16, Q4_0, Q8_0, UD-Q4_0")
    assert not gguf_hub.fetched


def test_a_repository_without_usable_weights(hub):
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"PK"}
    assert "only pickled weights" in refusal(REPO)
    assert "leave out :Q8_0" in refusal(f"{REPO}:Q8_0")
    assert not hub.fetched


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [
        ((404, {"X-Error-Code": "RepoNotFound"}), "check the spelling"),
        ((403, {}), "hf auth login"),
        ((403, {"X-Error-Code": "GatedRepo"}), "accept its terms"),
        ((400, {}), "check the network"),
    ],
)
@pytest.mark.parametrize("failing", ["/api", f"/{REPO}/resolve"])
def test_the_hubs_refusals_are_explained(hub, failing, failure, remedy):
    hub.files, hub.failing, hub.failure = {"tiny.gguf": b""}, failing, failure
    message = refusal(REPO)
    assert message.startswith(REPO) and remedy in message


def test_offline_and_uncached(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal(REPO)
    assert not hub.requests


def test_a_cache_that_cannot_be_written(safetensors_hub, tmp_path):
    (tmp_path / "cache").touch()
    assert f"cannot save {REPO} in {tmp_path / 'cache'}" in refusal(REPO)
