"""Files that the gguf package wrote, whole and then damaged."""

import dataclasses
import random
import struct
from contextlib import closing

import numpy as np
import pytest
import tiny_models
import torch
from refusals import refusal

from sluice.catalog import gguf_header
from sluice.catalog.files import ModelFile
from sluice.checkpoint import open_checkpoint
from sluice.commands.convert.tiled_heads import with_tiled_heads
from sluice.errors import ModelError
from sluice.models import FAMILIES
from sluice.specs.blocks import Attending, Moe
from sluice.text import load_text

gguf = pytest.importorskip("gguf")


@pytest.fixture
def write(tiny_pair, tmp_path):
    def write(variant="llama3", kind="F16", name="model.gguf", **options):
        return tiny_models.write_gguf(tiny_pair(variant)[1], tmp_path / name, kind, **options)

    return write


def opened(model):
    with closing(open_checkpoint(model)) as checkpoint:
        return checkpoint, {name: weight.decode() for name, weight in checkpoint.weights.items()}


def numbers(value):
    """All the numbers in a config, as one list."""
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value) if field.compare)
    if isinstance(value, tuple | frozenset):
        return [len(value), *(number for part in value for number in numbers(part))]
    return [] if isinstance(value, str) else [float(value or 0)]


def restated(**changes):
    """An edit of the architecture's keys. None removes one."""

    def edit(writer):
        for key, value in changes.items():
            writer.kv_data[0].pop(key := f"{writer.arch}.{key}", None)
            if value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    return edit


def take_tensors(writer, *names):
    return [writer.tensors[0].pop(name).tensor for name in names]


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_a_gguf_opens_as_its_folder_does(tiny_model, write, variant):
    (checkpoint, weights), (folder, expected) = opened(write(variant, "F32")), opened(tiny_model(variant))
    stated = folder.config
    if FAMILIES[stated.architecture].gguf.tiled_heads:  # The file keeps value heads in another order.
        stated = with_tiled_heads(folder).config
        for tensors in (weights, expected):
            tensors |= {name: tensor.flatten().sort().values for name, tensor in tensors.items()}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert FAMILIES[checkpoint.config.architecture].gguf_name == FAMILIES[stated.architecture].gguf_name
    assert numbers(checkpoint.config) == pytest.approx(numbers(stated), rel=1e-6)
    assert checkpoint.stop_ids == folder.stop_ids


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q5_1"])
def test_quantized_rows_come_back_in_hugging_face_order(tiny_model, write, kind):
    checkpoint, weights = opened(write("llama", kind))
    stored = gguf.GGMLQuantizationType[kind]
    for name, value in opened(tiny_model("llama"))[1].items():
        if value.ndim == 2:
            assert checkpoint.weights[name].format.name == kind
            expected = gguf.dequantize(gguf.quantize(value.numpy(), stored), stored)
            np.testing.assert_array_equal(weights[name], expected)


@pytest.mark.parametrize("fused", [True, False], ids=["gates fused with ups", "a tensor for each expert"])
def test_other_layouts_of_experts(write, fused):
    def edit(writer):
        parts = ("gate", "up") if fused else ("gate", "up", "down")
        stacks = take_tensors(writer, *(f"blk.1.ffn_{part}_exps.weight" for part in parts))
        tensors = {
            f"blk.1.ffn_{part}.{number}.weight": matrix
            for part, stack in zip(parts, stacks, strict=True)
            for number, matrix in reversed(list(enumerate(stack)))
        }
        if fused:
            tensors = {"blk.1.ffn_gate_up_exps.weight": np.concatenate(stacks, 1)}
        for name, data in tensors.items():
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)

    expected = opened(write("mixtral", "Q8_0"))[1]
    torch.testing.assert_close(opened(write("mixtral", "Q8_0", edit=edit))[1], expected, rtol=0, atol=0)


def test_an_older_deepseek_file_has_keys_and_values_in_one_matrix(tiny_pair, write):
    model, kind = tiny_pair("deepseek_v3")[1], gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(model.model.layers[1].self_attn.kv_b_proj.weight.numpy(), kind)
    lengths = {"key_length": 96, "value_length": 96, "key_length_mla": None, "value_length_mla": None}

    def edit(writer):
        restated(**{f"attention.{key}": lengths[key] for key in lengths}, **{"attention.head_count_kv": 3})(
            writer
        )
        take_tensors(writer, "blk.1.attn_k_b.weight", "blk.1.attn_v_b.weight")
        writer.add_tensor("blk.1.attn_kv_b.weight", blocks, raw_dtype=kind)

    newer, (older, weights) = opened(write("deepseek_v3"))[0], opened(write("deepseek_v3", edit=edit))
    assert (older.config, older.weights.keys()) == (newer.config, newer.weights.keys())
    keys, values = torch.from_numpy(gguf.dequantize(blocks, kind)).view(3, -1, 160).split([64, 96], 1)
    assert torch.equal(weights["blk.1.attn_k_b.weight"], keys.transpose(1, 2).half().float())
    assert torch.equal(weights["blk.1.attn_v_b.weight"], values)


def test_what_older_deepseek_and_kimi_files_leave_out_is_inferred(write):
    def config(**changes):
        unstated = {"expert_group_count": None, "expert_group_used_count": None}
        return opened(write("deepseek_v3", edit=restated(**unstated, **changes)))[0].config

    v3, k2 = config(expert_count=256), {"expert_count": 384, "rope.scaling.factor": 32.0}
    assert (v3.first(Moe).shape.groups, v3.first(Moe).shape.used_groups) == (8, 4)
    assert config(**k2).first(Moe).shape.groups == 1
    stated = [config(**k2, **{"rope.scaling.yarn_beta_fast": beta}) for beta in (1.0, 32.0)]
    assert config(**k2) == stated[0] != stated[1]


def test_a_prediction_head_among_the_blocks_is_left_out(write):
    def edit(writer):
        recurrent = {"attention.recurrent_layers": [True, False, True, False]}
        restated(block_count=4, nextn_predict_layers=1, full_attention_interval=None, **recurrent)(writer)
        for name in ("attn_q", "nextn.eh_proj"):
            writer.add_tensor(f"blk.3.{name}.weight", np.ones((2, 32), np.float32))

    plain, extended = opened(write("qwen3_5"))[0], opened(write("qwen3_5", edit=edit))[0]
    assert (extended.config, extended.weights.keys()) == (plain.config, plain.weights.keys())
    alone = write("qwen3_5", edit=lambda writer: take_tensors(writer, "blk.0.attn_norm.weight"))
    assert "name the model's main file" in refusal(alone)


@pytest.mark.parametrize(
    ("variant", "changes", "problem"),
    [
        ("mixtral", {"expert_used_count": 5}, "llama.expert_used_count is 5"),
        ("qwen3_moe", {"expert_count": None}, "does not state qwen3moe.expert_count"),
        ("granitemoe", {"residual_scale": -1.0}, "granitemoe.residual_scale is -1"),
        ("qwen3", {"rope.dimension_count": 64}, "qwen3.rope.dimension_count is 64"),
        ("qwen3", {"attention.value_length": 64}, "qwen3.attention.value_length is 64"),
        ("qwen3_5", {"ssm.group_count": 4}, "qwen35.ssm.group_count is 4"),
        ("qwen3_5", {"rope.dimension_count": 512}, "qwen35.rope.dimension_count is 512"),
        ("qwen3_5", {"nextn_predict_layers": 3}, "qwen35.nextn_predict_layers is 3"),
        ("deepseek_v3", {"expert_gating_func": None}, "deepseek2.expert_gating_func is 1"),
        ("deepseek_v3", {"expert_group_used_count": 4}, "deepseek2.expert_group_used_count is 4"),
    ],
)
def test_a_refusal_names_the_files_own_key(write, variant, changes, problem):
    assert problem in refusal(write(variant, edit=restated(**changes)))


def test_the_header_is_what_ggufs_reader_finds(write, monkeypatch):
    def edit(writer):
        writer.add_custom_alignment(256)
        for kind in ("int8", "int16", "int32", "int64", "float32", "float64"):
            getattr(writer, f"add_{kind}")(f"extra.{kind}", -3)
        for kind in ("uint8", "uint16", "uint32", "uint64"):
            getattr(writer, f"add_{kind}")(f"extra.{kind}", 200)
        writer.add_array("extra.flags", [True, False])

    monkeypatch.setattr(gguf_header, "READ_AHEAD", 13)
    path = write(edit=edit)
    reader = gguf.GGUFReader(path)
    with closing(ModelFile(path)) as file:
        header = gguf_header.read_header(file)
    stated = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata.values == stated
    assert [(t.name, t.shape, t.ggml_type, header.data_offset + t.offset) for t in header.tensors] == [
        (t.name, t.data.shape, t.tensor_type, t.data_offset) for t in reader.tensors
    ]


def test_a_split_model_opens_by_any_shard_or_its_folder(tiny_model, write, tmp_path):
    write(kind="F32", shard_tensors=8)
    shards, expected = sorted(tmp_path.iterdir()), opened(tiny_model("llama3"))[1]
    assert len(shards) == 3
    (tmp_path / "mmproj-f16.gguf").touch()
    for name in [*shards, tmp_path]:
        torch.testing.assert_close(opened(name)[1], expected, rtol=0, atol=0)


def test_stated_sampling_and_stops(write):
    def edit(writer):
        writer.add_float32("general.sampling.temp", 0.6)
        writer.add_int32("general.sampling.top_k", -1)
        writer.add_eot_token_id(7)

    checkpoint, _ = opened(write(edit=edit))
    assert checkpoint.sampling == {"temperature": 0.6, "top_k": 0}
    assert checkpoint.stop_ids == {7, tiny_models.EOS_ID}


@pytest.mark.parametrize(("stated", "magnitude"), [(1.5, 1.5), (0.88, 1 + 0.1 * np.log(4))])
def test_yarns_stated_magnitude(write, stated, magnitude):
    path = write(
        "yarn", edit=lambda writer: writer.add_float32("llama.rope.scaling.yarn_attn_factor", stated)
    )
    assert opened(path)[0].config.first(Attending).rope.magnitude == pytest.approx(magnitude)


def test_faults_among_shards_are_named(write, tmp_path):
    first = write(shard_tensors=8)
    _, second, third = sorted(tmp_path.iterdir())
    write("llama", shard_tensors=10, name="other.gguf")
    second.write_bytes((tmp_path / "other-00002-of-00003.gguf").read_bytes())
    assert f"the shards of {first} hold 24 tensors, not 22" in refusal(first)
    second.write_bytes(third.read_bytes())
    assert f"{second} does not belong" in refusal(first)
    second.unlink()
    assert f"{second} is missing (shard 2 of 3)" in refusal(first)
    assert "is one of 3 shards" in refusal(first.rename(tmp_path / "renamed.gguf"))
    assert f"{first} is missing (shard 1 of 3)" in refusal(third)


def test_a_folder_of_several_models_asks_for_one(write, tmp_path):
    first, _ = write(name="a.gguf"), write(name="b.gguf")
    assert f"holds 2 GGUF models; name one, such as {first}" in refusal(tmp_path)


def patched(code, value, at, after=b""):
    """Overwrites a number `at` bytes past the first `after`."""

    def damage(data):
        data = bytearray(data)
        struct.pack_into(code, data, data.index(after) + len(after) + at, value)
        return data

    return damage


EMBEDDING = b"token_embd.weight"


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:2], "is truncated"),
        (lambda data: data[:3000], "is truncated"),
        (lambda data: data[:-100], "is truncated"),
        (lambda data: b"<html><body>Sign in</body></html>", "HTML page"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"Entry not found", "not a GGUF file"),
        (patched("<I", 1, 4), "GGUF version 1"),
        (patched(">I", 3, 4), "big-endian"),
        (patched("<Q", 1 << 60, 8), "1,152,921,504,606,846,976 tensors"),
        (patched("<Q", 1 << 60, 16), "metadata keys"),
        (patched("<Q", 1 << 60, 24), "claims a length"),
        (patched("<I", 99, 0, b"general.architecture"), "unknown type 99"),
        (patched("<Q", 1 << 40, 8, b"tokenizer.ggml.tokens"), "items in one array"),
        (patched("<I", 1 << 31, 4, b"llama.block_count"), "llama.block_count is 2147483648"),
        (patched("<I", 1000, 0, EMBEDDING), "1,000 dimensions"),
        (patched("<Q", 1 << 50, 4, EMBEDDING), "claims the shape"),
        (patched("<I", 15, 20, EMBEDDING), "type Q8_K"),
        (patched("<I", 140, 20, EMBEDDING), "type 140"),
        (patched("<Q", 1 << 62, 24, EMBEDDING), "is truncated"),
        (lambda data: data.replace(b"llama", b"mamba"), "general.architecture is 'mamba'"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "appears twice"),
        (lambda data: data.replace(EMBEDDING, EMBEDDING.upper()), "not a whole model"),
    ],
)
def test_a_damaged_file_is_named(write, damage, problem):
    path = write()
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(path)
    assert str(path) in message and problem in message


def test_a_changed_byte_in_the_header_gives_a_model_or_one_line(write):
    path, generator, messages = write(), random.Random(0), []
    data = path.read_bytes()
    before, after = data.index(b"tokenizer.ggml.tokens") + 60, data.index(b"tokenizer.ggml.eos_token_id")
    with path.open("r+b", buffering=0) as file:
        for at in generator.sample([*range(before), *range(after, after + 1500)], 400):
            file.seek(at)
            file.write(bytes([data[at] ^ generator.randrange(1, 256)]))
            try:
                with closing(open_checkpoint(path)) as checkpoint:
                    load_text(checkpoint)
            except ModelError as error:
                messages.append(str(error))
            file.seek(at)
            file.write(data[at : at + 1])
    assert len(messages) > 100
    assert all(str(path) in message and "\n" not in message for message in messages)
