"""GGUF files in the types that only llama.cpp's own gguf package decodes, and `.scale` tensors."""

import json
import re
import shutil
from contextlib import closing

import engines
import llama_tools
import newest_gguf
import numpy as np
import pytest
import tiny_models
import torch
from conversions import assert_same_blocks, converted, values
from draft_files import retensor
from parity import PROMPT, assert_agrees, logits_of
from quantized_files import write_quantized
from random_blocks import random_blocks
from refusals import refusal
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from sluice.checkpoint import open_checkpoint
from sluice.checkpoint.quantized.gguf_scales import apply_scales
from sluice.errors import ModelError
from sluice.quant.formats import F8_E4M3, F32, FORMATS, GGML_TYPES, Q2_0, Q4_K
from sluice.quant.weight import Weight

TOKENS = PROMPT[:24]
NEW_TYPES = ("Q1_0", "Q2_0", "F8_E4M3")
ATTENTION = re.compile(r"self_attn|linear_attn")


def formats(path):
    with closing(open_checkpoint(path)) as checkpoint:
        return {name: weight.format.name for name, weight in checkpoint.weights.items()}


def is_matrix(name, stored):
    return len(stored.shape) > 1 and "ffn_gate_inp" not in name


@pytest.fixture(scope="module", params=NEW_TYPES)
def twins(request, tiny_pair, tmp_path_factory):
    """A mixture of experts with every matrix in one type, and a file of the same values as float32."""
    name, folder, model = request.param, tmp_path_factory.mktemp("types"), tiny_pair("mixtral")[1]
    quants, kind, decoded = newest_gguf.module("quants"), newest_gguf.kind(name), {}

    def encode(writer):
        for tensor, stored in list(writer.tensors[0].items()):
            if is_matrix(tensor, stored):
                if name == "F8_E4M3":
                    blocks = torch.from_numpy(stored.tensor).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
                else:
                    blocks = quants.quantize(stored.tensor, kind)
                decoded[tensor] = quants.dequantize(blocks, kind)
                del writer.tensors[0][tensor]
                newest_gguf.add_blocks(writer, tensor, stored.shape, kind, blocks)

    def decode(writer):
        for tensor, floats in decoded.items():
            writer.tensors[0][tensor].tensor = floats

    path = tiny_models.write_gguf(model, folder / "model.gguf", "F32", edit=encode)
    return name, path, tiny_models.write_gguf(model, folder / "twin.gguf", "F32", edit=decode)


def test_every_matrix_is_held_narrow_with_its_exact_values(twins):
    name, path, twin = twins
    found, matrices = formats(path), ("token_embd", "blk.0.attn_q", "blk.1.ffn_up_exps", "output")
    held = {found[f"{matrix}.weight"] for matrix in matrices}
    assert held == {"FP8" if name == "F8_E4M3" else name}
    torch.testing.assert_close(values(path), values(twin), rtol=0, atol=0)


@engines.on_each_device
def test_the_logits_are_those_of_the_same_values_as_floats(twins, device):
    _, path, twin = twins
    with engines.load(twin, "cpu-reference", context=64) as engine:
        expected = engine.logits(TOKENS)
    with engines.load(path, device, context=64) as engine:
        errors = (engine.logits(TOKENS) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.median() < 0.03  # the CPU rounds activations to 8 bits, which may change a token's experts


@pytest.mark.parametrize("output", ["stream", "again.gguf"])
def test_convert_keeps_the_blocks(twins, tmp_path, output):
    _, path, _ = twins
    copy = converted(path, tmp_path / output)
    with closing(open_checkpoint(copy)) as found, closing(open_checkpoint(path)) as expected:
        assert_same_blocks(found.weights, expected.weights)


def modelopt_mix(source, folder):
    """Attention in FP8 with one scale a matrix, the rest in NVFP4, and scales for an FP8 KV cache."""

    def choose(name):
        return "fp8-tensor" if ATTENTION.search(name) else "modelopt-nvfp4"

    quantized, twin = write_quantized(source, folder, "modelopt-nvfp4", choose=choose)
    tensors = load_file(quantized / "model.safetensors")
    modules = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    layers = {name: {"quant_algo": "FP8" if ATTENTION.search(name) else "NVFP4"} for name in modules}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    shutil.copy(source / "config.json", quantized)
    stated = {"producer": {"name": "modelopt"}, "quantization": settings}
    (quantized / "hf_quant_config.json").write_text(json.dumps(stated))
    caches = [f"{name}.{name[-6]}_scale" for name in modules if name.endswith((".k_proj", ".v_proj"))]
    retensor(quantized, dict.fromkeys(caches, torch.tensor(0.02)))
    return quantized, twin


@pytest.fixture(scope="module", params=["llama3", "mixtral", "qwen3_5"])
def mix(request, tmp_path_factory):
    """The converter's file of a ModelOpt mix, the safetensors that it came from, and their logits."""
    folder, sizes = tmp_path_factory.mktemp("mix"), {"hidden_size": 256, "intermediate_size": 256}
    if hybrid := request.param == "qwen3_5":
        # DeltaNet's heads are reordered, so each must be whole blocks, as in the published models.
        sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    tiny_models.build(request.param, folder / "source", **sizes)
    quantized, twin = modelopt_mix(folder / "source", folder)
    expected = logits_of(AutoModelForCausalLM.from_pretrained(twin), TOKENS)
    return llama_tools.convert(quantized, folder / "model.gguf", *["--no-mtp"] * hybrid), quantized, expected


def test_the_converters_mix_of_fp8_and_nvfp4_is_held_as_its_safetensors_are(mix):
    path, quantized, _ = mix
    stored = {each.name: each.tensor_type.name for each in newest_gguf.reader(path).tensors}
    assert {"F8_E4M3", "NVFP4"} <= set(stored.values()) and "blk.1.attn_k.k_scale" in stored
    found, expected = (
        {name: format for name, format in formats(each).items() if format not in ("F32", "F16", "BF16")}
        for each in (path, quantized)
    )
    assert found == expected and set(found.values()) == {"FP8", "NVFP4_256"}


@engines.on_each_device
def test_the_converters_mix_gives_the_logits_of_transformers(mix, device):
    path, _, expected = mix
    with engines.load(path, "cpu-reference" if device == "cpu" else device) as engine:
        assert_agrees(engine, expected, "the converter's file")


@pytest.mark.parametrize("source", [0, 1], ids=["gguf", "safetensors"])
def test_convert_writes_the_converters_codes_and_scales(mix, tmp_path, source):
    def narrow_tensors(path):
        return {
            each.name: (each.tensor_type.name, each.shape.tolist(), each.data.tobytes())
            for each in newest_gguf.reader(path).tensors
            if each.name.endswith(".scale") or each.tensor_type.name in ("F8_E4M3", "NVFP4")
        }

    assert narrow_tensors(converted(mix[source], tmp_path / "model.gguf")) == narrow_tensors(mix[0])


def test_a_recipe_rounds_fp8_to_a_type_that_older_programs_open(mix, tmp_path):
    path = converted(mix[0], tmp_path / "model.gguf", quant="q8_0")
    found, expected = (values(each)["blk.1.attn_q.weight"] for each in (path, mix[0]))
    assert formats(path)["blk.1.attn_q.weight"] == "Q8_0"
    assert (found - expected).norm() < 0.01 * expected.norm()


def assert_near_llama_cpp(path, limit):
    tokens, expected = llama_tools.last_logits(path, tiny_models.CORPUS[:90])
    with engines.load(path, "cpu-reference", context=128) as engine:
        assert (engine.logits(tokens)[-1] - expected).norm() < limit * expected.norm()


def test_llama_cpp_gives_the_same_logits_for_each_type(twins):
    assert_near_llama_cpp(twins[1], 0.05)


def test_llama_cpp_gives_the_same_logits_for_the_mix_that_convert_writes(mix, tmp_path):
    llama_tools.program("llama-debug")
    assert_near_llama_cpp(converted(mix[1], tmp_path / "model.gguf"), 0.05)


def test_llama_quantize_leaves_scales_beside_the_types_that_it_makes(mix):
    path = llama_tools.quantize(mix[0], "Q4_K_M")
    assert "blk.1.attn_q.scale" in {tensor.name for tensor in newest_gguf.reader(path).tensors}
    assert formats(path)["blk.1.attn_q.weight"] == "Q4_K"
    assert_near_llama_cpp(path, 0.05)


def test_a_forks_q2_0_with_blocks_of_128_is_refused(tiny_pair, tmp_path):
    def edit(writer):
        shape = writer.tensors[0].pop("blk.0.ffn_up.weight").shape
        blocks = np.zeros((shape[0], shape[1] // 128 * 34), np.uint8)
        newest_gguf.add_blocks(writer, "blk.0.ffn_up.weight", shape, Q2_0.ggml_type, blocks)
        writer.tensors[0]["output.weight"] = writer.tensors[0].pop("output.weight")

    path = tiny_models.write_gguf(tiny_pair("llama3")[1], tmp_path / "model.gguf", edit=edit)
    assert "'blk.0.ffn_up.weight' is too short for ggml's Q2_0" in refusal(path)


def scaled_stack(format, columns, factors):
    """Two matrices once their `.scale` has been applied, and the values that they should have."""
    if format is F8_E4M3:
        blocks = (100 * torch.randn(8, columns)).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        blocks = random_blocks(format.name, 8 * columns // format.block_size, 100).view(8, -1)
    stack = Weight(format, (2, 4, columns), Weight.from_blocks(format, blocks).fill)
    factors = torch.tensor(factors)
    scale = Weight(F32, (2,), Weight.from_blocks(F32, factors[None].view(torch.uint8)).fill)
    apply_scales(weights := {"up.weight": stack, "up.scale": scale}, "the file")
    assert list(weights) == ["up.weight"]
    return weights["up.weight"], stack.decode() * factors[:, None, None]


@pytest.mark.parametrize("name", [format.name for format in GGML_TYPES.values() if format.half_scales])
def test_the_scales_that_llama_quantize_leaves_go_into_the_blocks(name):
    torch.manual_seed(0)
    weight, expected = scaled_stack(FORMATS[name], 512, [3e-3, 7e-4])
    assert weight.format.name == name
    assert ((weight.decode() - expected).norm(dim=-1) < 2e-3 * expected.norm(dim=-1)).all()


def test_a_scale_too_large_for_the_blocks_is_refused():
    weight, _ = scaled_stack(Q4_K, 256, [1.0, 1e9])
    with pytest.raises(ModelError, match="has a scale beyond float16's range"):
        weight.read()


@pytest.mark.parametrize(("columns", "held"), [(96, "Q8_0"), (40, "F16")])
def test_fp8_rows_that_are_not_whole_blocks_are_widened_aloud(columns, held):
    torch.manual_seed(0)
    with pytest.warns(RuntimeWarning, match=f"2 of its matrices are held as {held}"):
        weight, expected = scaled_stack(F8_E4M3, columns, [3e-3, 7e-4])
    assert ((weight.decode() - expected).norm(dim=-1) < 0.01 * expected.norm(dim=-1)).all()
