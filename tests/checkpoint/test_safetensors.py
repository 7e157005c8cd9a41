"""Folders that transformers wrote, whole and then damaged."""

import codecs
import json
import shutil
from contextlib import closing

import pytest
import tiny_models
import torch
from refusals import refusal
from safetensors.torch import load_file, save_file

from sluice.checkpoint import open_checkpoint, weight_files
from sluice.errors import InputError, ModelError
from sluice.text import load_text

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 269060552\n"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama3"), tmp_path / "my model")


@pytest.fixture
def sharded(tiny_pair, tmp_path):
    tiny_pair("llama3")[1].save_pretrained(tmp_path, max_shard_size="2MB")
    return tmp_path


def weights_of(model, **options):
    with closing(open_checkpoint(model, **options)) as checkpoint:
        return {name: weight.decode() for name, weight in checkpoint.weights.items()}


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("variant", ["llama", "mistral", "qwen2", "qwen3"])
def test_weights_have_the_names_that_gguf_gives_them(tiny_pair, variant):
    gguf = pytest.importorskip("gguf")
    folder, model = tiny_pair(variant)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    expected = {names.get_name(key, (".weight", ".bias")): value for key, value in model.named_parameters()}
    assert_same(weights_of(folder), expected)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda matrix: None, "expert 1 of blk.0.ffn_up is missing"),
        (lambda matrix: matrix[1:], "differ in shape or type"),
        (torch.Tensor.half, "differ in shape or type"),
        (lambda matrix: matrix.to(torch.float8_e4m3fn), "has type 'F8_E4M3'"),
    ],
)
def test_a_faulty_expert_is_named(tiny_model, tmp_path, change, problem):
    path = shutil.copytree(tiny_model("mixtral"), tmp_path / "model") / "model.safetensors"
    tensors, name = load_file(path), "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    save_file(tensors, path)
    assert problem in refusal(path.parent)


@pytest.mark.parametrize(("dtype", "format"), [(torch.float16, "F16"), (torch.bfloat16, "BF16")])
def test_weights_keep_their_precision(folder, dtype, format):
    expected = {name: value.to(dtype).float() for name, value in weights_of(folder).items()}
    path = folder / "model.safetensors"
    save_file({name: value.to(dtype) for name, value in load_file(path).items()}, path)
    assert_same(weights_of(folder), expected)
    with closing(open_checkpoint(folder)) as checkpoint:
        assert {weight.format.name for weight in checkpoint.weights.values()} == {format}


def test_shards_open_by_folder_by_any_shard_and_without_an_index(tiny_model, sharded):
    expected, shards = weights_of(tiny_model("llama3")), sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    assert_same(weights_of(sharded), expected)
    assert_same(weights_of(shards[1]), expected)
    (sharded / "model.safetensors.index.json").unlink()
    assert_same(weights_of(sharded), expected)


def test_a_read_shared_among_threads_gives_the_same_bytes(folder, monkeypatch):
    expected = weights_of(folder)
    monkeypatch.setattr(weight_files, "MIN_THREAD_BYTES", 1001)
    monkeypatch.setattr(weight_files.os, "cpu_count", lambda: 7)
    assert_same(weights_of(folder), expected)


@pytest.mark.parametrize(
    "name", ["~/my model", "~/my model/", "my model/", "./my model/config.json", "my model/model.safetensors"]
)
def test_paths_as_people_type_them(folder, monkeypatch, name):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder.parent)
    assert_same(weights_of(name), weights_of(folder))


def test_files_saved_on_windows_read_the_same(tiny_model, folder):
    (folder / "chat_template.jinja").write_text(tiny_models.CHATML)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))

    def summary(model):
        with closing(open_checkpoint(model)) as checkpoint:
            prompt = load_text(checkpoint)[1].prepare([{"role": "user", "content": "Hello"}], {}).tokens
            return checkpoint.config, checkpoint.stop_ids, prompt

    assert summary(folder) == summary(tiny_model("llama3"))


def test_stated_sampling_and_stops(folder):
    edit_json(folder / "generation_config.json", temperature=0.6, top_k=20, top_p=None, eos_token_id=[7, 9])
    with closing(open_checkpoint(folder)) as checkpoint:
        assert checkpoint.sampling == {"temperature": 0.6, "top_k": 20}
        assert checkpoint.stop_ids == {7, 9, tiny_models.EOS_ID}


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_head_is_dropped_only_if_it_is_a_copy(folder, differs):
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1, -1] += differs
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert ("output.weight" in weights_of(folder)) == differs


def test_code_in_the_folder_is_not_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Tokenizer", None]})
    with closing(open_checkpoint(folder)) as checkpoint:
        assert load_text(checkpoint)[0].encode("Hello")
    assert not (folder / "ran").exists()


def with_header(header):
    text = json.dumps(header).encode()
    return lambda data: len(text).to_bytes(8, "little") + text + bytes(64)


def with_entry(dtype="F32", shape=(2, 2), offsets=(0, 16)):
    return with_header({"x": {"dtype": dtype, "shape": shape, "data_offsets": offsets}})


@pytest.mark.parametrize(
    ("name", "damage", "problem"),
    [
        ("model.safetensors", lambda data: b"", "is empty"),
        ("model.safetensors", lambda data: data[:5], "is truncated"),
        ("model.safetensors", lambda data: data[:100], "is truncated"),
        ("model.safetensors", lambda data: data[:-1], "is truncated"),
        ("model.safetensors", lambda data: LFS_POINTER, "git lfs pull"),
        ("model.safetensors", lambda data: b"\n<!DOCTYPE html><html></html>", "HTML page"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "claims a length"),
        ("model.safetensors", lambda data: bytes(len(data)), "not a JSON table"),
        ("model.safetensors", with_header({"x": 3}), "malformed"),
        ("model.safetensors", with_entry(dtype="F8_E4M3", offsets=(0, 4)), "F8_E4M3"),
        ("model.safetensors", with_entry(shape=[1 << 40, 1 << 40]), "claims the shape"),
        ("model.safetensors", with_entry(shape=[3, 2]), "claims the shape"),
        ("model.safetensors", with_entry(offsets=[-16, 0]), "malformed"),
        ("config.json", lambda data: b"", "is empty"),
        ("config.json", lambda data: data[:40], "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: b"\xff\x00\xfe", "not UTF-8"),
        ("generation_config.json", lambda data: b'{"top_p": "high"}', "top_p is 'high'"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, problem):
    path = folder / name
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(folder)
    assert str(path) in message and problem in message


def test_a_file_cut_short_after_opening_is_named(folder):
    with closing(open_checkpoint(folder)) as checkpoint:
        (folder / "model.safetensors").write_bytes(b"")
        with pytest.raises(ModelError, match=r"model\.safetensors is truncated"):
            checkpoint.weights["output.weight"].read()


def test_a_missing_config_is_named(folder):
    (folder / "config.json").unlink()
    assert "config.json is missing" in refusal(folder)


def test_a_missing_head_is_not_taken_for_a_tied_one(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert "no lm_head.weight" in refusal(folder)


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.unlink()
    assert f"{shard} is missing (shard 2 of" in refusal(sharded)


def test_an_index_cannot_point_outside_its_folder(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={"x": "../model.safetensors"})
    assert "in its own folder" in refusal(sharded)


def test_pickles_are_refused(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"x": torch.ones(1)}, folder / "pytorch_model.bin")
    assert "only pickled weights" in refusal(folder)
    assert "is a pickled checkpoint" in refusal(folder / "pytorch_model.bin")


@pytest.mark.parametrize("name", ["nothing", "models/nothing.gguf", "./models/nothing", "~nobody-here/x"])
def test_a_missing_path_is_named(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert refusal(name).startswith(f"{name} does not exist")


def test_an_empty_folder_and_an_empty_name_are_refused(tmp_path):
    assert refusal(tmp_path).startswith(f"{tmp_path} holds no")
    with pytest.raises(InputError, match="not a model's name"):
        open_checkpoint("")


def test_an_endless_type_is_quoted_in_part(folder):
    path = folder / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["model.norm.weight"]["dtype"] = "X" * 5000
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    message = refusal(folder)
    assert "has type 'XXX" in message and "X" * 100 not in message
