"""Logits with an adapter against peft's, from its folders and from llama.cpp's conversions of them."""

import copy
import shutil

import engines
import pytest
import tiny_adapters
import tiny_models
import torch
from engines import GREEDY, assert_follows, finished, on_each_device
from parity import PROMPT, agrees, assert_agrees, logits_of
from squeezing import squeezed

SHORT = PROMPT[:80]
# These have every layout of a matrix's rows, every kind of block and every gated unit of a dense block.
VARIANTS = (
    *("llama", "qwen3_5", "qwen3_next", "phi3", "granite", "gemma3", "gemma4", "gemma4_moe", "deepseek_v3"),
    *("muse_glimmer", "gpt_oss"),
)


def assert_matches(engine, tuned, tokens=8):
    assert_agrees(engine, logits_of(tuned, SHORT), "with the adapter")
    prompts = [SHORT[:20], SHORT[5:8]]
    for prompt, answer in zip(
        prompts, engine.stream_batch(prompts, max_tokens=tokens, **GREEDY), strict=True
    ):
        assert_follows(tuned, prompt, finished(answer).token_ids)


@on_each_device
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_peft_folder(load, tiny_pair, adapter, variant, device):
    folder, tuned = adapter(variant)
    if tuned.peft_config["default"].target_parameters:
        pytest.skip("this release of peft extends the dense block's adapter to the experts")
    assert (logits_of(tuned, SHORT) - logits_of(tiny_pair(variant)[1], SHORT)).abs().mean() > 0.2
    assert_matches(load(device, variant, lora=folder), tuned)


@pytest.mark.parametrize("variant", ["llama", "qwen3_5", "phi3"])
def test_either_format_of_adapter_on_either_format_of_model(tiny_pair, adapter, tmp_path, variant):
    (base, model), (folder, tuned) = tiny_pair(variant), adapter(variant)
    file = tiny_adapters.converted(folder, base, tmp_path / "adapter.gguf")
    gguf = tiny_models.write_gguf(model, tmp_path / "model.gguf")
    for weights, lora in ((gguf, folder), (gguf, file), (base, file)):
        with engines.load(weights, "cpu", lora=lora) as engine:
            assert_agrees(engine, logits_of(tuned, SHORT), f"{lora.name} on {weights.name}")


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 20},
        {
            "rank_pattern": {"q_proj": 9, r"1\.mlp.*": 2},
            "alpha_pattern": {"proj": 99, "^model.*0.*k_proj": 1},
        },
        {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    ],
)
def test_the_settings_of_peft(load, oracle, tmp_path, settings):
    tuned = tiny_adapters.build(oracle, tmp_path, **settings)
    assert_matches(load("cpu", lora=tmp_path), tuned)


def test_scaled_adapters_add_up(load, oracle, adapter):
    (first, one), (second, other), merged = adapter(), adapter(seed=1), copy.deepcopy(oracle)
    for tuned, scale in ((one, 0.5), (other, -0.75)):
        for name, layer in tuned.base_model.model.named_modules():
            if hasattr(layer, "lora_A"):
                merged.get_submodule(name).weight += scale * layer.get_delta_weight("default")
    assert_matches(load("cpu", lora=[f"{first}:0.5", f"{second / 'adapter_model.safetensors'}:-.75"]), merged)


def test_an_update_far_below_the_quantization_step_still_acts(load, adapter):
    """Merged into 4-bit weights, most of this adapter would be rounded away."""
    scaled = {"small": f"{adapter()[0]}:0.01", "larger": f"{adapter()[0]}:0.02"}
    engine = load("cpu-reference", quant="int4", lora=scaled)
    plain, small, larger = (engine.logits(SHORT, lora=name) for name in (None, "small", "larger"))
    assert torch.equal(plain, load("cpu-reference", quant="int4").logits(SHORT))
    assert (small - plain).abs().mean() > 0.003
    assert (larger - plain - 2 * (small - plain)).norm() < 0.15 * (larger - plain).norm()


def test_quantized_weights_take_the_adapter(load, adapter):
    folder, tuned = adapter()
    error = load("cpu", quant="q8_0", lora=folder).logits(SHORT) - logits_of(tuned, SHORT)
    assert error.abs().mean() < 0.1


def test_untrained_pairs_of_layers_that_cannot_be_adapted_are_passed_over(load, adapter, tmp_path):
    folder, tuned = adapter()
    tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_"
    more = {f"{tower}A.weight": torch.ones(4, 16), f"{tower}B.weight": torch.zeros(16, 4)}
    tiny_adapters.edit(shutil.copytree(folder, tmp_path / "copy"), lambda tensors: tensors | more)
    assert agrees(load("cpu", lora=tmp_path / "copy").logits(SHORT), logits_of(tuned, SHORT))


@on_each_device
def test_offloaded_weights_take_the_adapter(tiny_model, adapter, device):
    folder, tuned = adapter()
    with squeezed(tiny_model("llama3"), device, lora=folder) as engine:
        assert engine.tiers().weight_bytes.disk
        assert_matches(engine, tuned)


@pytest.mark.parametrize(("variant", "offloaded"), [("llama3", False), ("llama3", True), ("qwen3_5", False)])
def test_the_cuda_back_end_without_a_card(tiny_pair, adapter, variant, offloaded):
    (base, model), (folder, tuned) = tiny_pair(variant), adapter(variant)
    lora = {None: folder, "zero": f"{folder}:0", "plain": "none"}
    with (squeezed if offloaded else engines.load)(base, "cpu-emulated", context=256, lora=lora) as engine:
        assert_matches(engine, tuned, tokens=2)
        for name in ("zero", "plain"):  # Their blocks are like the default's, and must not be copies of them.
            assert agrees(engine.logits(SHORT[:8], lora=name), logits_of(model, SHORT[:8]))
