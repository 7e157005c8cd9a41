"""Hub names, through the real client and a small hub on this machine."""

import json
from contextlib import closing

import engines
import pytest
import tiny_conversion
import tiny_drafts
import tiny_models
import torch
from conversions import converted
from draft_files import decoded, edited
from drafting import FEW_TOKENS, answer, follow_sizes, watch_drafts
from huggingface_hub import constants
from mock_hub import PROPOSED, REPO
from refusals import refusal

from sluice.catalog.hub.names import HubName, parse_hub_name
from sluice.checkpoint import meta_checkpoint, mtp_head, open_checkpoint, open_draft
from sluice.planner.forecast import forecast
from sluice.quant.weight import Weight
from sluice.text import load_text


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


def test_an_adapter_beside_the_weights_comes_with_them(safetensors_hub):
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights"}
    safetensors_hub.files |= adapter
    (checkpoint := open_checkpoint(REPO)).close()
    assert adapter.items() <= contents(*checkpoint.adapters).items()


def test_the_streaming_format_is_planned_from_its_manifest_and_fetched_once(hub, tiny_model, tmp_path):
    needed = contents(converted(tiny_model("llama3"), tmp_path / "streamed"))
    hub.files = needed | {"README.md": b"unwanted"}
    assert meta_checkpoint(REPO).is_meta and hub.fetched == {"sluice.json"}
    weights = hub.files.pop("weights-00001.blocks")
    assert "lacks weights-00001.blocks" in refusal(REPO)
    hub.files["weights-00001.blocks"] = weights
    assert format_of(REPO) == "F32" and hub.fetched == set(needed)
    hub.requests.clear()
    assert format_of(REPO) == "F32" and not hub.requests


def test_a_meta_checkpoint_fetches_only_the_config_and_only_once(safetensors_hub, capsys):
    hub = safetensors_hub
    assert meta_checkpoint(REPO).is_meta
    assert hub.fetched == {"config.json"} and "Downloading" not in capsys.readouterr().err
    hub.requests.clear()
    assert meta_checkpoint(REPO, quant="q4_k").is_meta and not hub.requests
    assert format_of(REPO) == "F32"
    with closing(meta_checkpoint(REPO)) as checkpoint:
        assert not checkpoint.is_meta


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
    assert meta_checkpoint(REPO).weights["blk.0.ffn_up.weight"].format.name == format
    assert safetensors_hub.fetched == {"config.json", name}


def test_an_unknown_quantization_is_refused_before_its_weights_come(safetensors_hub):
    safetensors_hub.files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'
    assert "'W4A8_AWQ'" in refusal(REPO)
    assert safetensors_hub.fetched == {"config.json", "hf_quant_config.json"}


@pytest.mark.parametrize("quant", ["F16", "Q8_0"], ids=["whole", "split"])
def test_a_gguf_is_planned_from_its_header_as_from_its_file(gguf_hub, tmp_path, quant):
    def planned():
        result = forecast(f"hf.co/{REPO}:{quant}", gpu="rtx-3060", ram="16G")
        return result.plan, result.speed, result.assumed_format

    from_header = planned()
    assert not gguf_hub.fetched and not (tmp_path / "cache").exists()
    sizes = [len(data) for name, data in gguf_hub.files.items() if f"tiny-{quant}" in name]
    assert len(gguf_hub.parts) == len(sizes) and sum(size for size, _ in gguf_hub.parts) < sum(sizes) / 3
    format_of(f"{REPO}:{quant}")
    gguf_hub.requests.clear()
    assert planned() == from_header and not gguf_hub.requests


def test_a_long_header_takes_few_requests_and_carries_the_token(hub, tiny_pair, tmp_path, monkeypatch):
    def edit(writer):
        writer.add_array("general.tags", [f"{number:020}" for number in range(100_000)])

    path = tiny_models.write_gguf(tiny_pair("llama3")[1], tmp_path / "tiny.gguf", edit=edit)
    hub.files = {"tiny.gguf": path.read_bytes() + bytes(20 << 20)}
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_invented")
    with closing(meta_checkpoint(REPO, quant="q8_0")) as meta:
        assert meta.is_meta and meta.weights["blk.0.ffn_up.weight"].format.name == "Q8_0"
        assert "only the header" in refusal(meta.weights["output_norm.weight"], Weight.read)
    sizes, tokens = zip(*hub.parts, strict=True)
    assert len(sizes) <= 4 and sum(sizes) < 7 << 20 and set(tokens) == {"Bearer hf_invented"}


def test_a_header_that_cannot_be_read_is_explained(gguf_hub):
    hub, whole = gguf_hub, gguf_hub.files["tiny-F16.gguf"]
    for data, problem in [(whole[:2000], "truncated"), (whole[:-99], "truncated"), (b"PK\3\4", "not a GGUF")]:
        hub.files["tiny-F16.gguf"] = data
        assert problem in refusal(f"{REPO}:F16", meta_checkpoint)
    del hub.files[max(name for name in hub.files if name.startswith("Q8_0/"))]
    assert "lacks the shard" in refusal(f"{REPO}:Q8_0", meta_checkpoint)
    hub.sends_ranges = False
    assert "does not send parts" in refusal(f"{REPO}:Q4_0", meta_checkpoint)
    hub.failing, hub.failure = f"/{REPO}/resolve", (403, {"X-Error-Code": "GatedRepo"})
    assert "accept its terms" in refusal(f"{REPO}:Q4_0", meta_checkpoint)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf.co/o/r", HubName("o/r")),
        ("hf.co/o/r:Q4_K_M", HubName("o/r", "Q4_K_M")),
        ("hf.co/o/r:latest", HubName("o/r")),
        ("HuggingFace.co/o/r:q8_0/", HubName("o/r", "q8_0")),
        ("https://www.huggingface.co/o/r/?library=gguf#top", HubName("o/r")),
        ("https://huggingface.co/o/r?show_file_info=Q8%2Fa.gguf", HubName("o/r", "a.gguf", "main", "Q8/")),
        ("https://huggingface.co/o/r/tree/v1.5/", HubName("o/r", None, "v1.5")),
        ("https://huggingface.co/o/r/tree/main/Q3.5-Q8_0", HubName("o/r", None, "main", "Q3.5-Q8_0/")),
        ("https://huggingface.co/o/r/tree/refs%2Fpr%2F3:F16", HubName("o/r", "F16", "refs/pr/3")),
        ("http://hf.co/o/r/blob/main/config.json", HubName("o/r")),
        ("https://hf.co/o/r/resolve/main/a%20b.GGUF?download=true", HubName("o/r", "a b.GGUF")),
        ("hf://o/r@dev/a.gguf", HubName("o/r", "a.gguf", "dev")),
        ("o/r:a.gguf", HubName("o/r", "a.gguf")),
        ("models/a.gguf", None),
        ("a/b/c", None),
    ],
)
def test_addresses_are_hub_names(name, expected):
    assert parse_hub_name(name) == expected


@pytest.mark.parametrize(
    "address",
    [
        "https://example.invalid/owner/tiny",
        "https://huggingface.co.example.invalid/owner/tiny",
        "https://huggingface.co/datasets/owner/tiny",
        "hf.co/owner",
        "https://[",
        "https://huggingface.co/owner/tiny/tree/main/../..",
        "https://huggingface.co/owner/tiny/tree/..%2F..",
    ],
)
def test_other_addresses_are_refused_without_a_request(hub, address):
    assert "is not the address of a model" in refusal(address) and not hub.requests


def test_an_address_picks_its_file_and_revision_and_then_needs_no_hub(gguf_hub, capsys):
    hub, page = gguf_hub, f"https://huggingface.co/{REPO}"
    hub.proposed_files = {"tiny-Q4_0.gguf": hub.files["tiny-BF16.gguf"]}
    formats = {
        f"{page}/resolve/main/tiny-Q4_0.gguf?download=true": "Q4_0",
        f"{page}/blob/refs%2Fpr%2F7/tiny-Q4_0.gguf": "BF16",
        f"{page}/tree/{PROPOSED}": "BF16",
        f"{page}/blob/main/Q8_0/tiny-Q8_0-00002-of-00003.gguf": "Q8_0",
        f"{page}/tree/main/Q8_0/": "Q8_0",
    }
    for _ in range(2):
        hub.requests.clear()
        assert {address: format_of(address) for address in formats} == formats
    assert not hub.requests
    assert "has no branch, tag or commit 'old'" in refusal(f"{page}/tree/old")
    assert "has no folder 'Q9/'" in refusal(f"{page}/tree/main/Q9")
    assert "has no tiny.gguf model" in refusal(f"{page}/blob/main/tiny.gguf")


def test_safetensors_in_a_subfolder_come_with_every_template(safetensors_hub):
    templates = {"chat_template.json": b"{}", "additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    hub = safetensors_hub
    hub.files = {f"final/{name}": data for name, data in (hub.files | templates).items()}
    assert format_of(f"hf.co/{REPO}/tree/main/final") == "F32" and hub.fetched == set(hub.files)


def test_a_folded_model_is_refused_before_its_weights_come(safetensors_hub):
    safetensors_hub.files["hadamard_packing.json"] = b"{}"
    for opener in (meta_checkpoint, open_checkpoint):
        assert "Hadamard" in refusal(REPO, opener)
    assert safetensors_hub.fetched == {"config.json", "hadamard_packing.json"}


@pytest.fixture
def with_side_files(tiny_pair, tmp_path):
    """The contents of a model that has an MTP head, of that head alone, and of a DFlash draft."""
    folder, model = tiny_pair("qwen3_5")
    head = tiny_drafts.add_mtp(folder, model, tmp_path / "model")
    body = [name for name in tiny_conversion.converted_tensors(model) if "blk" in name]
    dflash = tiny_drafts.build_dflash(model, tmp_path / "draft")
    paths = (
        tiny_drafts.write_mtp_gguf(head, tmp_path / "whole"),
        tiny_drafts.write_mtp_gguf(head, tmp_path / "head", edit=edited(tensors=dict.fromkeys(body))),
        tiny_drafts.write_dflash_gguf(dflash, tmp_path / "dflash"),
    )
    return [path.read_bytes() for path in paths]


def side_files(head, dflash):
    return {
        **dict.fromkeys(["mtp-x-Q8_0.gguf", "MTP-x-Q4_0.GGUF", "x-mtp-Q8_0.gguf", "x-Q5_0-MTP.gguf"], head),
        **dict.fromkeys(["dflash-x-Q8_0.gguf", "x-DFlash-Q6_K.gguf"], dflash),
        **dict.fromkeys(["Eagle3-x-Q8_0.gguf", "dspark-x-Q8_0.gguf", "x.MMPROJ-Q8_0.gguf"], b"unread"),
        **dict.fromkeys(["imatrix.gguf", "x-imatrix.gguf", "Imatrix_unsloth.gguf"], b"unread"),
    }


@pytest.mark.parametrize("name", ["a-long-name-Q8_0.gguf", "long-MTP-Q8_0.gguf", "long-Q8_0-imatrix.gguf"])
def test_side_files_are_never_taken_for_the_model(hub, with_side_files, tmp_path, name):
    whole, head, dflash = with_side_files
    hub.files = side_files(head, dflash)
    assert "has drafts but no whole model" in refusal(f"{REPO}:Q8_0")
    hub.files[name] = whole
    assert refusal(f"{REPO}:Q4_0").endswith("with one of Q8_0") and not hub.fetched
    for side in ("mtp-x-Q8_0.gguf", "x-mtp-Q8_0.gguf"):  # These are now in the cache.
        assert "an MTP head without its model" in refusal(f"{REPO}:{side}")
    (folder := tmp_path / "folder").mkdir()
    for file, data in hub.files.items():
        (folder / file).write_bytes(data)
    for model in (f"{REPO}:Q8_0", REPO, folder):
        with closing(open_checkpoint(model)) as checkpoint:
            assert name in [path.name for path in checkpoint.paths]


def test_a_plan_with_a_draft_downloads_nothing(hub, with_side_files, tmp_path):
    whole, head, dflash = with_side_files
    hub.files = side_files(head, dflash) | {"x-Q8_0.gguf": whole}

    def parts(model, draft):
        return forecast(model, gpu="rtx-3060", ram="16G", draft=draft).plan.parts

    local = tmp_path / "whole"
    assert parts(REPO, "mtp") == parts(local, f"{REPO}:mtp-x-Q8_0.gguf") == parts(local, "mtp")
    assert parts(local, f"{REPO}:dflash") == parts(local, tmp_path / "dflash") and not hub.fetched


def test_an_mtp_file_drafts_as_the_models_own_head_does(with_side_files, tmp_path, tiny_pair):
    bare = tiny_models.write_gguf(tiny_pair("qwen3_5")[1], tmp_path / "bare.gguf", "F32")
    guesses = []
    for model, draft in [(tmp_path / "whole", "mtp"), (bare, tmp_path / "head")]:
        with engines.load(model, "cpu", draft=draft) as engine:
            follow_sizes(engine, [4])
            seen = watch_drafts(engine)
            answer(engine, "the gate", max_tokens=12, **FEW_TOKENS)
        guesses.append([logits[0] for _, logits, trees in seen if len(trees[0]) == 4])
    assert guesses[0]
    torch.testing.assert_close(*guesses)


def test_side_files_can_be_named_as_drafts(hub, with_side_files, tmp_path):
    whole, head, dflash = with_side_files
    hub.files = side_files(head, dflash) | {"x-Q8_0.gguf": whole}
    with closing(open_checkpoint(tmp_path / "whole")) as target:  # Like Ollama's blobs, it has no suffix.
        with closing(open_draft(f"{REPO}:dflash-x-Q8_0.gguf", target, meta=True)) as draft:
            assert draft.is_meta and draft.config.dflash and not hub.fetched
        for quant in ("dflash", "Q6_K"):
            with closing(open_draft(f"{REPO}:{quant}", target)) as draft:
                assert draft.config.dflash
        with closing(open_draft(f"{REPO}:mtp-x-Q8_0.gguf", target)) as draft:
            assert draft.config == mtp_head(target).config
            torch.testing.assert_close(decoded(draft), decoded(mtp_head(target)), rtol=0, atol=0)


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


def test_the_quants_on_offer_are_listed(gguf_hub):
    assert refusal(f"{REPO}:Q4").endswith("BF16, F16, Q4_0, Q8_0, UD-Q4_0")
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
