"""Tiny quantized models, against twins that hold the same values as float32."""

import json
import re
import shutil
from contextlib import closing

import engines
import pytest
import tiny_drafts
import tiny_models
import torch
import transformers
from conversions import converted
from draft_files import retensor
from parity import PROMPT, assert_agrees, logits_of
from quantized_files import LAYOUTS, assert_holds, nvfp4, save, write_quantized
from refusals import refusal
from safetensors.torch import load_file
from squeezing import squeezed

import sluice
from sluice.checkpoint import meta_checkpoint, mtp_head, open_checkpoint
from sluice.cli.app import main

TOKENS = PROMPT[:24]
WIDENED = pytest.mark.filterwarnings("ignore:.*matrices are held as")


def formats(checkpoint):
    return {name: weight.format.name for name, weight in checkpoint.weights.items() if len(weight.shape) > 1}


def assert_twins(weights, twins):
    assert weights.keys() == twins.keys()
    for name, weight in weights.items():
        values = twins[name].decode()
        if name.endswith("attn_k_b.weight"):  # transposed, perhaps after a stay in Q8_0
            assert (weight.decode() - values).abs().max() <= values.abs().max() / 127
        else:
            assert_holds(weight, values, rounded=weight.format.name in ("Q8_0", "F16"))


def assert_opens_as_its_twin(quantized, twin, *, also_meta=True):
    with closing(open_checkpoint(quantized)) as model, closing(open_checkpoint(twin)) as plain:
        assert_twins(model.weights, plain.weights)
    if also_meta:
        alone = shutil.copytree(
            quantized, quantized.with_name("alone"), ignore=shutil.ignore_patterns("model.*")
        )
        assert formats(meta_checkpoint(alone)) == formats(model)
    return formats(model)


def expected_logits(twin):
    return logits_of(transformers.AutoModelForCausalLM.from_pretrained(twin), TOKENS)


@WIDENED
@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("llama", "gptq-reordered"),
        ("qwen2", "awq-32"),
        ("qwen3_5", "gptq-32"),
        ("qwen3_5", "fp8-block-bf16"),
        ("qwen3_moe", "modelopt-nvfp4"),
        ("mixtral", "gptq"),
        ("deepseek_v3", "fp8-block"),
        ("deepseek_v3", "awq-32"),
        ("phi3", "gptq-32"),
        ("phi3", "modelopt-nvfp4"),
        ("ministral3", "fp8-tensor"),
        ("glm4_moe_lite", "fp8-block"),
        ("qwen3_next", "fp8-block"),
        ("qwen3_next", "awq-32"),
    ],
)
def test_a_model_has_its_twins_weights_and_the_formats_that_its_config_implies(
    tiny_model, tmp_path, variant, layout
):
    spared = {"modules_to_not_convert": ["linear_attn.in_proj_a", "in_proj_b", "in_proj_ba"]}
    assert_opens_as_its_twin(*write_quantized(tiny_model(variant), tmp_path, layout, **spared))


@WIDENED
@pytest.mark.parametrize(
    ("variant", "layout", "format"),
    [
        ("granitemoe", "fp8-block", "FP8"),
        ("granitemoe", "compressed-nvfp4", "NVFP4_64"),
        ("qwen3_moe", "fp8-tensor", "FP8"),
        ("qwen3_moe", "modelopt-nvfp4", "NVFP4_64"),
        ("qwen3_moe", "mxfp4", "MXFP4"),
        ("qwen3_moe", "int4-64-asymmetric", "Q4_1"),
    ],
)
def test_fused_experts_keep_their_own_scales(tiny_pair, tmp_path, variant, layout, format):
    folder, model = tiny_pair(variant)
    state = model.state_dict() if variant == "qwen3_moe" else None
    pair = write_quantized(folder, tmp_path, layout, state=state)
    assert any(tensor.ndim > 2 for tensor in load_file(pair[1] / "model.safetensors").values())
    assert assert_opens_as_its_twin(*pair, also_meta=False)["blk.1.ffn_up_exps.weight"] == format


@engines.on_each_device
@pytest.mark.parametrize(
    ("variant", "layout"),
    [
        ("llama3", "fp8-block"),
        ("llama3", "awq"),
        ("mixtral", "modelopt-nvfp4"),
        ("qwen3_5", "compressed-mxfp4"),
        ("deepseek_v3", "int4-32"),
    ],
)
def test_logits_are_those_of_transformers_on_the_same_values(tiny_model, tmp_path, device, variant, layout):
    quantized, twin = write_quantized(tiny_model(variant), tmp_path, layout)
    expected = expected_logits(twin)
    with engines.load(quantized, "cpu-reference" if device == "cpu" else device) as engine:
        assert_agrees(engine, expected, layout)


def test_a_plan_follows_a_config_that_spares_granites_down_matrices(tiny_model, tmp_path):
    def choose(name):
        return None if "down_proj" in name else "fp8-tensor"

    pair = write_quantized(
        tiny_model("granite"), tmp_path, "fp8-tensor", choose=choose, ignored_layers=["mlp.down_proj"]
    )
    assert assert_opens_as_its_twin(*pair)["blk.0.ffn_down.weight"] == "F32"


def test_mixed_precision_from_modelopts_own_file_alone(tiny_model, tmp_path):
    def choose(name):
        return "fp8-tensor" if re.search("[qo]_proj", name) else None if "attn" in name else "modelopt-nvfp4"

    pair = write_quantized(source := tiny_model("mixtral"), tmp_path, "modelopt-nvfp4", choose=choose)
    shutil.copy(source / "config.json", pair[0])
    layers = {"lm_head": {"quant_algo": "W4A16_NVFP4"}}
    for prefix in ("model.layers.0.", "model.layers.1."):
        layers[f"{prefix}block_sparse_moe.experts"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        layers |= {f"{prefix}self_attn.{part}_proj": {"quant_algo": "FP8"} for part in "qo"}
    settings = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    (pair[0] / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    retensor(pair[0], {f"model.layers.0.self_attn.{part}_proj.{part}_scale": torch.ones(()) for part in "kv"})
    found = assert_opens_as_its_twin(*pair)
    names = ("output", "blk.0.ffn_down_exps", "blk.1.attn_q", "blk.1.attn_k")
    assert [found[f"{name}.weight"] for name in names] == ["NVFP4_256", "NVFP4_256", "FP8", "F32"]


def test_gptqs_own_file_gives_its_version_and_its_spare_biases_are_dropped(tiny_model, tmp_path):
    def choose(name):
        return None if "k_proj" in name else "gptq-v2-64"

    pair = write_quantized(source := tiny_model("llama"), tmp_path, "gptq-v2-64", choose=choose)
    shutil.copy(source / "config.json", pair[0])
    settings = {"bits": 4, "group_size": 64, "sym": False, "checkpoint_format": "GPTQ_V2"}
    settings["dynamic"] = {r"-:.*\.k_proj": {}}
    (pair[0] / "quantize_config.json").write_text(json.dumps(settings, indent=1), "utf-8-sig", newline="\r\n")
    retensor(pair[0], {"model.layers.1.mlp.down_proj.bias": torch.zeros(192)})
    assert assert_opens_as_its_twin(*pair)["blk.0.attn_q.weight"] == "Q4_1"


@WIDENED
@pytest.mark.parametrize(
    ("variant", "fused", "layout"),
    [
        ("qwen3_5_moe", True, "compressed-mxfp4"),
        ("qwen3_5", False, "awq-32"),
        ("deepseek_v3", False, "fp8-block"),
    ],
)
def test_an_mtp_head_is_repacked_too(tiny_pair, tmp_path, variant, fused, layout):
    tiny_drafts.add_mtp(*tiny_pair(variant), tmp_path / "source", fused_experts=fused)
    quantized, twin = write_quantized(tmp_path / "source", tmp_path, layout)
    with closing(open_checkpoint(quantized)) as model, closing(open_checkpoint(twin)) as plain:
        assert_twins(mtp_head(model).weights, mtp_head(plain).weights)
        assert mtp_head(model).weights["nextn.eh_proj.weight"].format.block_size > 1


def test_one_expert_in_activation_order_widens_its_stack_with_one_warning(tiny_model, tmp_path, capsys):
    def choose(name):
        return "gptq-reordered" if "experts.2.w1" in name else "gptq"

    pair = write_quantized(tiny_model("mixtral"), tmp_path, "gptq-reordered", choose=choose)
    with pytest.warns(
        RuntimeWarning, match="8 of its matrices are held as Q8_0, because activation"
    ) as caught:
        found = assert_opens_as_its_twin(*pair, also_meta=False)
    assert len(caught) == 1
    assert (found["blk.0.ffn_gate_exps.weight"], found["blk.0.ffn_up_exps.weight"]) == ("Q8_0", "INT4")
    assert main(["plan", "-m", str(pair[0]), "--gpu", "none", "--ram-bandwidth", "50"]) == 0
    assert re.fullmatch(r"warning: .* MiB in place of .*\n", capsys.readouterr().err)


def test_quantizing_again_only_narrows(tiny_model, tmp_path):
    def choose(name):
        return "fp8-block" if "mlp" in name else "awq" if "attn" in name else None

    quantized, twin = write_quantized(tiny_model("llama3"), tmp_path, "awq", choose=choose)
    with closing(open_checkpoint(quantized, quant="q4_k")) as model:
        weights = [model.weights[f"blk.0.{name}.weight"] for name in ("ffn_up", "attn_q")]
        assert [weight.format.name for weight in weights] == ["Q4_K", "INT4"]
        with closing(open_checkpoint(twin, quant="q4_k")) as plain:
            assert torch.equal(weights[0].read(), plain.weights["blk.0.ffn_up.weight"].read())


@engines.on_each_device
@WIDENED
def test_weights_that_cannot_stream_are_offloaded_to_ram(tiny_model, tmp_path, device):
    quantized, _ = write_quantized(tiny_model("mixtral"), tmp_path, "gptq-3-32")
    with engines.load(quantized, device) as engine:
        expected = engine.logits(TOKENS)
    with squeezed(quantized, device) as engine:
        plan = engine._loaded.plan
        assert plan.experts.ram > 0 == plan.experts.disk == plan.dense.disk
        assert (engine.logits(TOKENS) - expected).abs().mean() < 0.05


def test_a_model_beyond_ram_is_sent_to_convert_which_loses_nothing(tiny_model, tmp_path):
    quantized, _ = write_quantized(tiny_model("llama3"), tmp_path, "awq")
    with pytest.raises(sluice.CapacityError, match="run `sluice convert` on it"):
        sluice.Engine(quantized, device="cpu", ram=1)
    output = converted(quantized, tmp_path / "stream")
    with closing(open_checkpoint(quantized)) as model, closing(open_checkpoint(output)) as stream:
        assert all(weight.locate for weight in stream.weights.values())
        for name, weight in model.weights.items():
            assert torch.equal(weight.read(), stream.weights[name].read())


def test_a_plan_from_the_config_alone_says_so_too(tiny_model, tmp_path, capsys):
    stated = json.loads((tiny_model("mixtral") / "config.json").read_text())
    stated |= {"num_local_experts": 256, "intermediate_size": 16384}
    command = ["plan", "-m", str(tmp_path), "--gpu", "none", "--ram-bandwidth", "50", "--disk-bandwidth", "5"]
    for layout, flags, noted in (
        ("gptq-3", "--ram 2G", True),
        ("gptq-3", "--ram 8G", False),
        ("gptq-3", "--ram 2G -q q4_k", False),
        ("awq", "--ram 2G", False),
        ("fp8-block", "--ram 2G", False),
    ):
        (tmp_path / "config.json").write_text(
            json.dumps(stated | {"quantization_config": LAYOUTS[layout][1]})
        )
        assert main(command + flags.split()) == 0
        assert ("run `sluice convert` first" in capsys.readouterr().err) == noted


def test_granites_experts_as_modelopt_splits_them(tiny_model, tmp_path):
    source, split = tiny_model("granitemoe"), {}
    for name, tensor in load_file(source / "model.safetensors").items():
        block, _, stack = name.removesuffix("put_linear.weight").rpartition(".")
        if tensor.ndim < 3:
            split[name] = tensor
            continue
        parts = ("gate", "up") if stack == "in" else ("down",)
        for number, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                split[f"{block}.experts.{number}.{part}_proj.weight"] = matrix
    shutil.copy(source / "config.json", tmp_path)
    save(split, tmp_path / "model.safetensors")
    assert_opens_as_its_twin(tmp_path, source, also_meta=False)


def test_a_bad_pattern_in_a_config_is_named(tiny_model, tmp_path):
    quantized, _ = write_quantized(tiny_model("llama3"), tmp_path, "int4", ignore=["re:(lm_head"])
    (quantized / "model.safetensors").unlink()
    assert "'re:(lm_head' is not a valid pattern" in refusal(quantized, meta_checkpoint)


def _scaled_gguf(model, path, scales):
    """With the matrices of `scales` as NVFP4, in the blocks and siblings of llama.cpp's converter."""
    import gguf

    expected = {}

    def edit(writer):
        for name, scale in scales.items():
            stored = writer.tensors[0].pop(f"{name}.weight")
            values = torch.from_numpy(stored.tensor)
            tensors, _ = nvfp4(values.flatten(0, -2))
            codes = torch.stack([tensors["weight"] & 15, tensors["weight"] >> 4], -1).view(-1, 4, 2, 8)
            codes = (codes[:, :, 0] | codes[:, :, 1] << 4).flatten(1)
            blocks = torch.cat([tensors["weight_scale"].view(torch.uint8).view(-1, 4), codes], 1)
            blocks, kind = blocks.view(*values.shape[:-1], -1).numpy(), gguf.GGMLQuantizationType.NVFP4
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
            writer.add_tensor(f"{name}.input_scale", torch.ones(1).numpy())
            factors = torch.tensor(scale or [1.0])
            if scale:
                writer.add_tensor(f"{name}.scale", factors.numpy())
            values = torch.from_numpy(gguf.dequantize(blocks, kind))
            expected[f"{name}.weight"] = values * factors.view(-1, *[1] * (values.ndim - 1))[: len(values)]
        writer.add_tensor("output.scale", torch.tensor([0.5]).numpy())

    return tiny_models.write_gguf(model, path, "F32", edit=edit), expected


def test_a_ggufs_scales_multiply_its_matrices(tiny_pair, tmp_path):
    model = tiny_pair("mixtral")[1]
    scales = {"blk.0.attn_k": [0.3], "blk.0.attn_v": None, "blk.1.ffn_up_exps": [0.1, 0.2, 0.7, 3.0]}
    path, expected = _scaled_gguf(model, tmp_path / "model.gguf", scales)
    keys = expected["blk.0.attn_k.weight"]
    expected["blk.0.attn_k.weight"] = keys.view(2, 32, 2, -1).transpose(1, 2).reshape(keys.shape)
    with (
        pytest.warns(RuntimeWarning, match="1 of its matrices"),
        closing(open_checkpoint(path)) as checkpoint,
    ):
        assert not any(name.endswith("scale") for name in checkpoint.weights)
        assert [formats(checkpoint)[name] for name in expected] == ["NVFP4_256", "NVFP4", "NVFP4_256"]
        for name, values in expected.items():
            assert_holds(checkpoint.weights[name], values)
        assert_holds(checkpoint.weights["output.weight"], model.lm_head.weight / 2, rounded=True)
    path, _ = _scaled_gguf(model, tmp_path / "bad.gguf", {"blk.1.ffn_up_exps": [1.0] * 5})
    assert "one number for each matrix" in refusal(path)
