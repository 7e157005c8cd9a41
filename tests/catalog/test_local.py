"""What is listed from the hub's cache, Ollama's store and LM Studio's, and what the names open."""

import hashlib
import json
import struct
from contextlib import closing

import gguf as gguf_package
import pytest
from conversions import converted
from model_stores import MANIFEST_TYPE, blob, manifest, needs_links, write
from refusals import refusal

from sluice.catalog import architectures, describe, details, find_local, gguf_summary, local_models, ollama
from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import read_header
from sluice.checkpoint import meta_checkpoint, open_checkpoint
from sluice.models import FAMILIES


def names():
    return [model.name for model in local_models()]


def format_of(name):
    with closing(open_checkpoint(name)) as checkpoint:
        return checkpoint.weights["output.weight"].format.name


def restated(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def test_the_catalog_knows_the_names_of_every_family():
    assert {name for each in FAMILIES.values() for name in each.model_types} == architectures.MODEL_TYPES
    assert {
        name for each in FAMILIES.values() for name in each.gguf.names
    } == architectures.GGUF_ARCHITECTURES


def test_mixes_have_llama_cpps_numbers():
    assert all(
        gguf_package.LlamaFileType(number).name == f"MOSTLY_{mix}" for number, mix in details.MIXES.items()
    )


def test_each_quantization_is_listed_once_and_opens_by_its_name(stores, gguf, shards, safetensors):
    beside = {"mmproj-F16.gguf": gguf("F16"), "mtp-tiny-Q8_0.gguf": gguf(), "README.md": b"words"}
    files = {"tiny-q8_0.gguf": gguf(), "tiny-UD-Q4_0.gguf": gguf("Q4_0"), "plain.gguf": gguf("F16")}
    stores.hub("owner/tiny-GGUF", files | beside | {f"Q5_0/{name}": data for name, data in shards.items()})
    stores.hub("owner/tiny", safetensors)
    stores.hub("owner/two", {"a-Q8_0.gguf": gguf(), "b-Q8_0.gguf": gguf("BF16")})
    stores.lmstudio("maker/tiny-GGUF", {"tiny-Q4_0.gguf": gguf("Q4_0")} | beside)
    stores.lmstudio("maker/folder", safetensors)
    expected = {
        **{"maker/folder": "F32", "maker/tiny-GGUF:Q4_0": "Q4_0", "owner/tiny": "F32"},
        **{
            "owner/tiny-GGUF:plain.gguf": "F16",
            "owner/tiny-GGUF:Q5_0": "Q5_0",
            "owner/tiny-GGUF:Q8_0": "Q8_0",
        },
        **{
            "owner/tiny-GGUF:UD-Q4_0": "Q4_0",
            "owner/two:a-Q8_0.gguf": "Q8_0",
            "owner/two:b-Q8_0.gguf": "BF16",
        },
    }
    assert names() == list(expected)
    for model in local_models():
        assert format_of(model.name.upper()) == format_of(model.location) == expected[model.name]
    assert find_local("owner/tiny-gguf:q5_0").size == sum(map(len, shards.values()))


def test_what_is_unfinished_damaged_or_no_language_model_hides_nothing(stores, gguf, shards, safetensors):
    weights = safetensors["model.safetensors"]
    for repo, files in {
        "cut/gguf": {"x-Q8_0.gguf": gguf()[:-100], "x-Q4_0.gguf": gguf()[:3000], "x-F16.gguf": b""},
        "cut/shards": dict(list(shards.items())[1:]),
        "cut/weights": safetensors | {"model.safetensors": weights[:-1]},
        "cut/tokenizer": {name: data for name, data in safetensors.items() if "tokenizer" not in name},
        "only/config": {"config.json": safetensors["config.json"]},
        "bad/config": safetensors | {"config.json": b"[1"},
        "bad/table": safetensors | {"model.safetensors": struct.pack("<Q", 8) + b'{"a": 1}'},
        "other/family": restated(safetensors, model_type="mpnet")
        | {"x.gguf": gguf(general__architecture="rwkv")},
        "other/task": restated(safetensors, architectures=["LlamaForSequenceClassification"]),
        "other/mlx": restated(safetensors, quantization={"bits": 4}),
        "embeds/text": safetensors | {"modules.json": b"[]", "x-Q8_0.gguf": gguf(llama__pooling_type=3)},
        "sound/model": {"x-Q8_0.gguf": gguf(), "x-lora-F16.gguf": gguf(general__type="adapter")},
    }.items():
        stores.hub(repo, files)
        stores.lmstudio(f"{repo}-too", files)
    (stores.hub("lost/blob", {"x-Q4_0.gguf": gguf("Q4_0")}) / "x-Q4_0.gguf").resolve().unlink()
    write(stores.cache / "models--a--file", b"")
    write(stores.cache / "models--odd--ref/refs/main", b"\xff")
    (stores.lmstudio_store / "loop").symlink_to("loop")
    stores.lmstudio("half/way", {"downloading_x-Q8_0.gguf.part": gguf()})
    write(stores.home / ".lmstudio/settings.json", b'{"downloadsFolder": 7}')
    stores.ollama("sound/latest", gguf())
    stores.ollama("embed/latest", gguf(llama__pooling_type=1))
    stores.ollama("cloud/latest")
    stores.ollama("params/latest", gguf(), params={"temperature": "hot"})
    stores.ollama("talk/latest", gguf(), messages=[7])
    for number, text in enumerate([b"", b"[]", b'{"layers": [{"digest": 1}]}', b'{"manifests": 1}']):
        stores.ollama(f"bad/{number}").write_bytes(text)
    stores.ollama("cut/latest", gguf("F16"))
    write(
        stores.ollama_store / "blobs" / f"sha256-{hashlib.sha256(gguf('F16')).hexdigest()}", gguf("F16")[:99]
    )
    assert names() == ["sound/model-too:Q8_0", "sound/model:Q8_0", "sound:latest"]
    assert "run `ollama pull cut:latest`" in refusal("cut") and "cloud or MLX" in refusal("cloud")


def test_ollamas_names_come_from_every_store_and_registry(stores, gguf, shards, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(chosen := tmp_path / "chosen models"))
    monkeypatch.setattr(ollama, "SERVICE_STORES", (str(service := tmp_path / "service"), "/dev/null/none"))
    stores.ollama("qwen3.5/9b", gguf("Q4_0"), store=chosen, projector=b"for images")
    stores.ollama("qwen3.5/9b", gguf("F16"))
    stores.ollama("registry.ollama.ai/me/tuned/latest", gguf("F16"))
    stores.ollama("hf.co/Owner/Tiny-GGUF/Q8_0", gguf(), store=service)
    stores.ollama("split/latest", *shards.values())
    expected = {"hf.co/Owner/Tiny-GGUF:Q8_0": "Q8_0", "me/tuned:latest": "F16", "qwen3.5:9b": "Q4_0"}
    expected["split:latest"] = "Q5_0"
    before = stores.contents()
    assert {model.name: format_of(model.location) for model in local_models()} == expected
    assert {name: format_of(name) for name in expected} == expected
    assert find_local("ME/Tuned").source == "ollama" and find_local("qwen3.5") is None
    assert "did you mean qwen3.5:9b?" in refusal("qwen3.5")
    with closing(meta_checkpoint("qwen3.5:9b")) as planned:
        assert planned.name == "qwen3.5:9b" and not planned.is_meta
        assert [path.parent.name for path in planned.paths] == ["blobs"]
    assert stores.contents() == before


@needs_links
def test_a_list_of_builds_gives_the_gguf_that_was_pulled(stores, gguf):
    store = stores.ollama_store
    builds = [
        blob(store, MANIFEST_TYPE, manifest(store, tensor=b"mlx"))
        | {"runner": "mlx", "format": "safetensors"},
        {"digest": "sha256:" + "0" * 64, "runner": "llamacpp", "format": "gguf"},
        blob(store, MANIFEST_TYPE, manifest(store, gguf("Q4_0"))) | {"runner": "ggml", "format": "gguf"},
    ]
    listed = blob(store, "", {"schemaVersion": 2, "manifests": builds})["digest"]
    stores.ollama("new/latest", gguf("F16"))
    (link := stores.ollama("ollama.com/library/new/latest", tree="manifests-v2")).unlink()
    link.symlink_to(store / "blobs" / listed.replace(":", "-"))
    [model] = local_models()
    assert (model.name, format_of("new"), f"sha256:{describe(model.location).digest}") == (
        "new:latest",
        "Q4_0",
        listed,
    )


@pytest.mark.parametrize("name", ["tuned", "me/tuned"])
def test_a_model_with_an_adapter_is_listed_and_opened_with_it(stores, gguf, name):
    stores.ollama(
        f"registry.ollama.ai/{name if '/' in name else 'library/tuned'}/latest", gguf(), adapter=b"GGUF"
    )
    assert list(names()) == [f"{name}:latest"]
    for opener in (open_checkpoint, meta_checkpoint):
        (checkpoint := opener(name)).close()
        assert [path.read_bytes() for path in checkpoint.adapters] == [b"GGUF"]


def test_lm_studios_folders_may_be_anywhere(stores, gguf, tmp_path):
    home, downloads = tmp_path / "moved home", tmp_path / "downloads"
    write(stores.home / ".lmstudio-home-pointer", f"{home}\r\n".encode())
    write(home / "settings.json", json.dumps({"downloadsFolder": str(downloads)}).encode("utf-8-sig"))
    for number, store in enumerate([downloads, home / "models", stores.home / ".cache/lm-studio/models"]):
        stores.lmstudio(f"maker/m{number}", {"m-Q8_0.GGUF": gguf()}, store)
    assert names() == [f"maker/m{number}:Q8_0" for number in range(3)]


def test_earlier_commits_stay_listed_and_other_branches_have_their_own_names(stores, gguf):
    stores.hub("o/r", {"x-Q4_0.gguf": gguf("Q4_0"), "x-Q8_0.gguf": gguf("F16")}, "1" * 40)
    stores.hub("o/r", {"x-Q8_0.gguf": gguf()}, "2" * 40)
    stores.hub("o/r", {"x-BF16.gguf": gguf("BF16")}, "3" * 40, "refs/pr/7")
    expected = {"hf.co/o/r/tree/refs%2Fpr%2F7:BF16": "BF16", "o/r:Q4_0": "Q4_0", "o/r:Q8_0": "Q8_0"}
    assert {name: format_of(name) for name in names()} == expected
    assert "unset HF_HUB_OFFLINE" in refusal("o/r:BF16")


def test_a_path_wins_over_a_name(stores, gguf, tmp_path, monkeypatch):
    stores.ollama("tiny/latest", gguf("Q4_0"))
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "tiny", gguf("F16"))
    assert (format_of("tiny"), format_of("tiny:latest")) == ("F16", "Q4_0")


def test_every_format_is_described_from_its_headers(tiny_pair, gguf, shards, tmp_path):
    folder, model = tiny_pair("llama3")
    split = [write(tmp_path / "split" / name, data) for name, data in shards.items()]
    single = write(tmp_path / "blob", gguf(general__file_type=15, general__license="mit"))
    streamed = converted(folder, tmp_path / "streamed")
    for path, kinds in {
        folder: ("safetensors", "F32"),
        single: ("gguf", "Q4_K_M"),
        split[1]: ("gguf", "Q5_0"),
        split[0].parent: ("gguf", "Q5_0"),
        streamed: ("sluice", "F32"),
    }.items():
        found = describe(path)
        assert (found.format, found.quantization, found.family) == (*kinds, "llama")
        assert found.parameters == pytest.approx(
            model.num_parameters(), abs=64
        )  # A GGUF adds RoPE's divisors.
        assert found.context == model.config.max_position_embeddings and "messages" in found.template
    assert describe(single).license == "mit" and describe(single).size == single.stat().st_size


def test_skimming_passes_over_a_large_vocabulary_and_nothing_else(tmp_path):
    tokens = [f"t{number}" for number in range(250_000)]
    tokens[7:12] = ["", "\0" * 9, "\n", "é" * 64, "x" * 256]
    writer = gguf_package.GGUFWriter(path := tmp_path / "vocabulary.gguf", "llama")
    writer.add_array("tokenizer.ggml.tokens", tokens)
    writer.add_array("tokenizer.ggml.token_type", [1] * 2000)
    writer.add_array("general.tags", ["a", "b"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with closing(ModelFile(path)) as file:
        whole, skimmed = read_header(file), read_header(file, skim=True)
    skipped = dict.fromkeys(["tokenizer.ggml.tokens", "tokenizer.ggml.token_type"])
    assert whole.metadata.get("tokenizer.ggml.tokens") == tokens
    assert (skimmed.metadata.values, skimmed.data_offset) == (
        whole.metadata.values | skipped,
        whole.data_offset,
    )


def test_a_long_header_is_walked_once_until_its_file_changes(stores, gguf, tmp_path, monkeypatch):
    path = write(tmp_path / "x.gguf", gguf(general__description="long " * 300_000))
    first = describe(path)
    with monkeypatch.context() as patch:
        patch.delattr(gguf_summary, "read_header")
        assert describe(path) == first
    [entry] = (tmp_path / "sluice/headers").iterdir()
    entry.write_text("[1]")
    assert describe(path) == first
    path.write_bytes(path.read_bytes()[:-99])
    assert "truncated" in refusal(path, describe)
