"""The stacks of gpt-oss, Qwen3-VL and Gemma 4, which are transposed, alternating or quantized."""

import shutil
from contextlib import closing

import engines
import llama_tools
import pytest
import quantized_files
import tiny_models
import torch
from conversions import assert_same_blocks, values
from draft_files import edited, restate, retensor, rounded
from engines import on_each_device
from parity import PROMPT, agrees, logits_of
from safetensors.torch import load_file, save_file
from squeezing import squeezed

from sluice.checkpoint import meta_checkpoint, open_checkpoint
from sluice.specs.blocks import Attention

PARTS = ("gate", "up", "down")


@pytest.fixture(scope="module")
def published_gpt_oss(tmp_path_factory):
    """Return a folder with experts in MXFP4, as they were published, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("mxfp4")
    model, packed = tiny_models.build("gpt_oss", folder), {}
    for name, stack in model.named_parameters():
        if stack.ndim == 3:
            tensors, meant = zip(
                *(quantized_files.mxfp4(each.T.contiguous(), blocks=True) for each in stack), strict=True
            )
            stack.copy_(torch.stack(meant).mT)
            for last in tensors[0]:
                packed[name + last.removeprefix("weight")] = torch.stack([each[last] for each in tensors])
            packed[name] = None
    return restate(retensor(folder, packed), quantization_config={"quant_method": "mxfp4"}), model


def test_gpt_oss_keeps_its_mxfp4_blocks_as_llama_cpp_does(published_gpt_oss, tmp_path):
    folder, model = published_gpt_oss
    path = llama_tools.convert(folder, tmp_path / "model.gguf", "--outtype", "f32")
    names = [f"blk.1.ffn_{part}_exps.weight" for part in PARTS]
    meta = meta_checkpoint(shutil.copy(folder / "config.json", tmp_path / "shape.json"))
    with closing(open_checkpoint(folder)) as ours, closing(open_checkpoint(path)) as theirs:
        assert {each.weights[name].format.name for name in names for each in (ours, meta)} == {"MXFP4"}
        assert_same_blocks(*({name: each.weights[name] for name in names} for each in (ours, theirs)))
    found, experts = values(folder), model.model.layers[1].mlp.experts
    torch.testing.assert_close(found, values(path))
    assert torch.equal(found["blk.1.ffn_up_exps.weight"], experts.gate_up_proj[..., 1::2].mT)


@on_each_device
def test_gpt_oss_runs_from_mxfp4(published_gpt_oss, device):
    """The CPU rounds activations to 8 bits for these weights."""
    folder, model = published_gpt_oss
    with engines.load(folder, device) as engine:
        expected = logits_of(model, PROMPT)
        assert (engine.logits(PROMPT) - expected).norm() < 0.02 * expected.norm()


def test_gpt_oss_streams_from_mxfp4_in_place(published_gpt_oss):
    with engines.load(published_gpt_oss[0], "cpu") as engine:
        expected = engine.logits(PROMPT)
    with squeezed(published_gpt_oss[0], "cpu") as engine:
        assert engine._loaded.plan.experts.disk > 0 and torch.equal(engine.logits(PROMPT), expected)


def test_gpt_oss_numbers_its_shards_from_0(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("gpt_oss"), tmp_path / "model")
    tensors = list(load_file(folder / "model.safetensors").items())
    for number in range(3):
        save_file(dict(tensors[number::3]), shard := folder / f"model-0000{number}-of-00002.safetensors")
    (folder / "model.safetensors").unlink()
    for path in (folder, shard):
        torch.testing.assert_close(values(path), values(tiny_model("gpt_oss")))


def test_the_tiny_gpt_oss_reaches_its_clamps(tmp_path):
    model = tiny_models.build("gpt_oss", tmp_path)
    clamped, model.model.layers[1].mlp.experts.limit = logits_of(model, PROMPT), 1e9
    assert not agrees(logits_of(model, PROMPT), clamped)


@pytest.mark.parametrize("maker", ["an older llama.cpp", "Ollama"])
def test_a_gguf_of_gpt_oss_need_not_say_that_yarn_is_untruncated(tmp_path, maker):
    rope = tiny_models.VARIANTS["gpt_oss"]["rope_parameters"] | {"rope_theta": 150_000.0}
    model = tiny_models.build("gpt_oss", folder := tmp_path / "model", rope_parameters=rope)
    expected = values(folder)

    def edit(writer):
        keys, tensors = writer.kv_data[0], writer.tensors[0]
        del keys["gpt-oss.rope.scaling.yarn_truncate"]
        if maker == "Ollama":
            del keys["gpt-oss.rope.scaling.type"], keys["gpt-oss.expert_feed_forward_length"]
            writer.kv_data[0] = {key.replace("gpt-oss.", "gptoss."): keys[key] for key in keys}
            edited({"general.architecture": "gptoss"})(writer)
            spellings = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"}
            for usual, own in spellings.items():
                tensors = writer.tensors[0] = {name.replace(usual, own): tensors[name] for name in tensors}

    path = tiny_models.write_gguf(model, tmp_path / "model.gguf", "F32", edit=edit)
    with closing(open_checkpoint(path)) as found, closing(open_checkpoint(folder)) as source:
        assert rounded(found.config) == rounded(source.config)
        frequencies = torch.tensor(found.config.first(Attention).rope.frequencies)
    torch.testing.assert_close(frequencies, model.model.rotary_emb.inv_freq)
    torch.testing.assert_close(values(path), expected)


@pytest.mark.parametrize("width", [32, 64, 128], ids=["oblong", "square gates and ups", "square downs"])
def test_qwen3_vls_stacks_open_in_either_orientation(tmp_path, width):
    model = tiny_models.build("qwen3_vl_moe", tmp_path, moe_intermediate_size=width)
    transposed = values(tmp_path)
    torch.testing.assert_close(values(retensor(tmp_path, model.state_dict())), transposed, rtol=0, atol=0)
    assert torch.equal(transposed["blk.1.ffn_down_exps.weight"], model.model.layers[1].mlp.experts.down_proj)


def test_transposed_fp8_stacks_are_rounded_with_a_warning(tiny_model, tmp_path):
    folder, twin = quantized_files.write_quantized(tiny_model("qwen3_vl_moe"), tmp_path, "fp8-block")
    with pytest.warns(RuntimeWarning, match="FP8 experts are stored transposed, so they are rounded to Q8_0"):
        checkpoint = open_checkpoint(folder)
    with closing(checkpoint):
        for name in (f"blk.1.ffn_{part}_exps.weight" for part in PARTS):
            assert checkpoint.weights[name].format.name == "Q8_0"
            expected = values(twin)[name]
            assert (checkpoint.weights[name].decode() - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("apart", [False, True], ids=["stacked", "a tensor for each expert"])
def test_gemmas_experts_alone_may_be_nvfp4(tmp_path, apart):
    """The config leaves out `mlp*`, which in other families would cover the experts."""
    tiny_models.build("gemma4_moe", source := tmp_path / "source", hidden_size=128)
    expected, state = values(source), load_file(source / "model.safetensors")
    for name in [name for name in state if apart and ".experts." in name]:
        experts, _, matrix = name.rpartition(".")
        parts = matrix.split("_")[:-1]
        for number, whole in enumerate(state.pop(name)):
            for part, rows in zip(parts, whole.chunk(len(parts)), strict=True):
                state[f"{experts}.{number}.{part}_proj.weight"] = rows.clone()
    folder, twin = quantized_files.write_quantized(
        source,
        tmp_path,
        "modelopt-nvfp4",
        state=state,
        choose=lambda name: "modelopt-nvfp4" if ".experts." in name else None,
        ignore=["lm_head", "*.mlp*", "*.router*", "*.self_attn*"],
    )
    meta = meta_checkpoint(shutil.copy(folder / "config.json", tmp_path / "shape.json"))
    with closing(open_checkpoint(folder)) as real:
        assert real.weights.keys() == expected.keys()
        for name, weight in real.weights.items():
            stacked = name.endswith("_exps.weight")
            assert weight.format.name == meta.weights[name].format.name == ("NVFP4_64" if stacked else "F32")
    torch.testing.assert_close(values(folder), values(twin))
