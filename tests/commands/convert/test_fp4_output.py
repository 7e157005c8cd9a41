"""FP4 safetensors, held to the layouts' definitions, and to their makers' packages where those install."""

import json
import shutil
from contextlib import closing

import makers
import pytest
import tiny_drafts
import torch
import transformers
from conversions import assert_same_text, calibration_file, converted, values, windows_of
from parity import PROMPT, logits_of
from quantized_files import E2M1, save, write_quantized
from safetensors.torch import load_file

from sluice.checkpoint import open_checkpoint
from sluice.commands.convert import safetensors_files
from sluice.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*of its matrices are held as")  # rows of 96, 160 or 224
PARTS = (".weight_scale", ".weight_scale_2", ".input_scale", ".weight_packed")
ERROR = 0.13  # of 4-bit floats, on normal weights


def tensors_of(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def by_definition(tensors):
    """Each module's values: the even code is low, and bit 3 is its sign."""
    plain = {name: each for name, each in tensors.items() if not name.endswith(PARTS)}
    for module in (name.removesuffix(PARTS[0]) for name in tensors if name.endswith(PARTS[0])):
        packed, scales = (
            tensors.get(module + PARTS[3], plain.get(f"{module}.weight")),
            tensors[module + PARTS[0]],
        )
        codes = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, -1).long()
        if scales.dtype == torch.uint8:
            steps = 2 ** (scales.float() - 127)
        else:
            steps = scales.float() * tensors[module + PARTS[1]]
        plain[f"{module}.weight"] = (torch.cat([E2M1, -E2M1])[codes] * steps[..., None]).flatten(1)
    return plain


def twin_of(source, tensors, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("variant", "format"),
    [
        ("llama", "nvfp4"),
        ("granitemoe", "nvfp4"),
        ("deepseek_v3", "mxfp4"),
        ("qwen3_5_moe", "mxfp4"),
        *((variant, "nvfp4") for variant in ("gemma4", "gemma4_moe", "muse_glimmer", "qwen3_vl_moe")),
    ],
)
def test_it_means_the_source_rounded_and_sluice_reads_that(tiny_pair, tmp_path, monkeypatch, variant, format):
    monkeypatch.setattr(safetensors_files, "FILE_BYTES", 1 << 20)
    source, model = tiny_pair(variant)
    if format == "mxfp4":
        tiny_drafts.add_mtp(source, model, source := tmp_path / "with head", fused_experts=variant[0] == "q")
    output = converted(source, tmp_path / "out", format=format)
    meant, found = (
        values(twin_of(source, by_definition(tensors_of(output)), tmp_path / "twin")),
        values(output),
    )
    for name, expected in values(source).items():
        assert (found[name] - meant[name]).norm() <= 0.005 * expected.norm(), name
        rounded = name.startswith("blk.") and expected.ndim > 1 and ("attn" in name or "ffn" in name)
        rounded = (rounded and not any(part in name for part in ("_inp", "k_b", "v_b"))) or "ssm_out" in name
        error = (meant[name] - expected).norm() / expected.norm()
        assert 0.05 < error < ERROR if rounded else error == 0, name
    with closing(open_checkpoint(source)) as expected, closing(open_checkpoint(output)) as checkpoint:
        assert checkpoint.config == expected.config
        assert_same_text(checkpoint, expected)


def test_dense_granite_4_keeps_its_names_which_resemble_those_of_experts(tiny_model, tmp_path):
    tensors = tensors_of(granite := tiny_model("granite"))
    for layer in ("model.layers.0", "model.layers.1"):
        gate, up, down = (tensors.pop(f"{layer}.mlp.{part}_proj.weight") for part in ("gate", "up", "down"))
        tensors[f"{layer}.shared_mlp.input_linear.weight"] = torch.cat([gate, up])
        tensors[f"{layer}.shared_mlp.output_linear.weight"] = down
    output = converted(twin_of(granite, tensors, tmp_path / "source"), tmp_path / "out", format="nvfp4")
    assert by_definition(tensors_of(output)).keys() == tensors.keys()
    found = values(output)
    for name, expected in values(granite).items():
        assert (found[name] - expected).norm() <= ERROR * expected.norm(), name


def test_input_scales_are_the_largest_inputs_and_fused_matrices_share_a_scale(tiny_pair, tmp_path):
    source, model = tiny_pair("llama3")
    text = calibration_file(tmp_path)
    output = converted(source, tmp_path / "out", format="nvfp4", calib_data=text)
    tensors, largest = tensors_of(output), {}
    hooks = [
        module.register_forward_pre_hook(lambda _, x, name=name: largest.update({name: x[0].abs().max()}))
        for name, module in model.named_modules()
        if name.endswith("_proj")
    ]
    with closing(open_checkpoint(source)) as checkpoint:
        model(windows_of(checkpoint, text))
    for hook in hooks:
        hook.remove()
    found = {name: tensors[f"{name}.input_scale"] * 6 * 448 for name in largest}
    torch.testing.assert_close(found, largest, rtol=1e-3, atol=0)
    for block, members in {"self_attn": "qkv", "mlp": ("gate", "up")}.items():
        names = [f"model.layers.1.{block}.{member}_proj.weight" for member in members]
        peak = max(model.state_dict()[name].abs().max() for name in names)
        for name in names:
            torch.testing.assert_close(tensors[f"{name}_scale_2"], peak / (6 * 448), rtol=1e-6, atol=0)
    stated = json.loads((output / "hf_quant_config.json").read_text())["quantization"]
    assert (stated["quant_algo"], stated["exclude_modules"]) == ("NVFP4", ["lm_head", "model.embed_tokens"])


def test_a_quantized_source_with_a_vision_tower(tiny_model, tmp_path):
    state = load_file(tiny_model("llama3") / "model.safetensors")
    tower = {"model.visual.patches.weight": torch.randn(4, 3, 2, 2), "model.visual.ids": torch.arange(5)}
    source, twin = write_quantized(
        tiny_model("llama3"), tmp_path, "fp8-block", state=state | tower, choose=lambda name: "fp8-block"
    )
    (source / "preprocessor_config.json").write_text("{}")
    output = converted(source, tmp_path / "out", format="safetensors", quant="fp4")
    found, expected = by_definition(tensors_of(output)), load_file(twin / "model.safetensors")
    assert found.keys() == expected.keys() and (output / "preprocessor_config.json").exists()
    assert all(torch.equal(found[name], tower[name]) for name in tower)
    assert torch.equal(found["lm_head.weight"], expected["lm_head.weight"].bfloat16())
    assert all((found[name] - expected[name]).norm() < ERROR * expected[name].norm() for name in state)
    stated = json.loads((output / "config.json").read_text())["quantization_config"]
    assert stated["quant_algo"] == "W4A16_NVFP4" and "model.visual.patches" in stated["ignore"]


def test_experts_with_biases_are_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="biases of gpt_oss's experts; write GGUF"):
        converted(tiny_model("gpt_oss"), tmp_path / "out", format="nvfp4")
    assert not list(tmp_path.iterdir())


def test_a_layers_unused_keys_do_not_cost_its_queries_their_input_scale(tiny_model, tmp_path):
    tensors, layers = tensors_of(tiny_model("gemma4")), "model.layers"
    tensors[f"{layers}.3.self_attn.k_proj.weight"] = tensors[f"{layers}.1.self_attn.k_proj.weight"].clone()
    source = twin_of(tiny_model("gemma4"), tensors, tmp_path / "source")
    output = converted(source, tmp_path / "out", format="nvfp4", calib_data=calibration_file(tmp_path))
    assert f"{layers}.3.self_attn.q_proj.input_scale" in tensors_of(output)
    assert values(output).keys() == values(source).keys()


def test_other_sources_are_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="name the model's own safetensors"):
        converted(converted(tiny_model("llama"), tmp_path / "in"), tmp_path / "out", format="mxfp4")


@pytest.mark.parametrize("variant", ["llama3", "granitemoe", "qwen3_5_moe"])
def test_model_optimizer_writes_the_same_tensors_and_reads_ours(tiny_model, tmp_path, variant):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    makers.modelopt(tiny_model(variant), tmp_path / "theirs", "NVFP4_DEFAULT")
    output = converted(
        tiny_model(variant), tmp_path / "out", format="nvfp4", calib_data=calibration_file(tmp_path)
    )
    ours, theirs = tensors_of(output), tensors_of(tmp_path / "theirs")
    assert {name: each.shape for name, each in ours.items()} == {n: each.shape for n, each in theirs.items()}
    for name, expected in by_definition(ours).items():
        if f"{name}_scale" in ours:
            own, other = ([each[name + end] for end in ("", "_scale", "_scale_2")] for each in (ours, theirs))
            assert [part.dtype for part in own] == [part.dtype for part in other]
            assert abs(own[2] / other[2] - 1) < 0.01  # it reads the source as BF16
            packed = qtensor.NVFP4QTensor(expected.shape, torch.float32, own[0])
            found = packed.dequantize(scale=own[1], double_scale=own[2], block_sizes={-1: 16})
            torch.testing.assert_close(found, expected)
    apart, other = (
        json.loads((f / "hf_quant_config.json").read_text()) for f in (output, tmp_path / "theirs")
    )
    assert apart["quantization"] == other["quantization"]
    stated = json.loads((output / "config.json").read_text())["quantization_config"]
    assert stated == convert_hf_quant_config_format(apart)


@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_moe"])
def test_transformers_loads_mxfp4_through_compressed_tensors(tiny_model, tmp_path, variant):
    pytest.importorskip("compressed_tensors")
    output = converted(tiny_model(variant), tmp_path / "out", format="mxfp4")
    twin = twin_of(tiny_model(variant), by_definition(tensors_of(output)), tmp_path / "twin")
    found, expected = (
        logits_of(transformers.AutoModelForCausalLM.from_pretrained(each, dtype=torch.bfloat16), PROMPT[:20])
        for each in (output, twin)
    )
    torch.testing.assert_close(found, expected)
