"""The traps of Gemma 3 and Gemma 4."""

import json
import shutil
from contextlib import closing

import engines
import numpy as np
import pytest
import tiny_models
import torch
import transformers
from conversions import values
from draft_files import edited, restate, retensor, rounded
from engines import on_each_device
from parity import PROMPT, assert_agrees, logits_of
from refusals import refusal

from sluice.checkpoint import open_checkpoint
from sluice.checkpoint.hyperparameters import describe_gguf, describe_json
from sluice.checkpoint.quantized.gguf_scales import apply_scales
from sluice.quant import views
from sluice.quant.formats import NVFP4
from sluice.quant.weight import Weight
from sluice.specs.blocks import Attention, Mlp
from sluice.util.fields import Fields

HALF_RANGE = 65_504
STREAM_GAIN, PROJECTION_GAIN = 2.0**18, 2.0**7.5


def opened(path):
    with closing(open_checkpoint(path)) as checkpoint:
        return checkpoint


def configured(stated):
    return describe_json(Fields("config.json", stated)).config


@pytest.fixture
def write(tiny_pair, tmp_path):
    return lambda variant, keys=None, tensors=None, kind="F32": tiny_models.write_gguf(
        tiny_pair(variant)[1], tmp_path / "model.gguf", kind, edit=edited(keys, tensors)
    )


@on_each_device
@pytest.mark.parametrize("variant", ["gemma3", "gemma4_moe"])
def test_activations_beyond_float16s_range(tmp_path, variant, device):
    model, offset = tiny_models.build(variant, tmp_path, tie_word_embeddings=False), variant == "gemma3"
    for name, parameter in model.named_parameters():
        if name.endswith(tiny_models.SANDWICH_NORMS):
            parameter.copy_((parameter + offset) * STREAM_GAIN - int(offset))
        elif "embed_tokens" in name:
            parameter.mul_(STREAM_GAIN)
        elif name.endswith(("gate_proj.weight", "up_proj.weight", "gate_up_proj")):
            parameter.mul_(PROJECTION_GAIN)
    model.save_pretrained(tmp_path)
    inputs = []
    for layer in model.model.layers:
        for module in (layer.pre_feedforward_layernorm, layer.mlp.down_proj):
            module.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    expected = logits_of(model, PROMPT)
    assert min(each.abs().max() for each in inputs) > 2 * HALF_RANGE
    assert expected.std() > 2
    with engines.load(tmp_path, device) as engine:
        assert_agrees(engine, expected, "whole")
        engines.limit_chunks(engine, 1)
        assert_agrees(engine, expected[:20], "token by token")


@pytest.mark.parametrize(
    ("variant", "overrides"),
    [
        ("gemma3", {"num_hidden_layers": 2, "query_pre_attn_scalar": 100, "final_logit_softcapping": 5.0}),
        ("gemma3", {"num_hidden_layers": 2, "sliding_window": 1 << 31}),
        ("gemma4", {"attention_k_eq_v": True, "use_double_wide_mlp": False}),
        ("gemma4_moe", {"hidden_size_per_layer_input": 32}),
    ],
)
def test_other_settings(tmp_path, variant, overrides):
    model = tiny_models.build(variant, tmp_path, **overrides)
    with engines.load(tmp_path, "cpu") as engine:
        assert_agrees(engine, logits_of(model, PROMPT), "whole")


OLDER_CONFIGS = [
    {"model_type": "gemma3_text"},
    {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    {
        "model_type": "gemma3_text",
        "rope_theta": 5e5,
        "rope_local_base_freq": 2e3,
        "sliding_window_pattern": 3,
    },
    {"model_type": "gemma4_text"},
    {"model_type": "gemma4_text", "num_hidden_layers": 8, "num_global_key_value_heads": 1},
    {"model_type": "gemma4_unified_text"},
    {
        "model_type": "gemma4_text",
        "global_head_dim": 128,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
    },
    {"model_type": "gpt_oss"},
    {"model_type": "muse_glimmer_text", "num_hidden_layers": 6},
]


@pytest.mark.parametrize("stated", OLDER_CONFIGS, ids=lambda stated: stated["model_type"])
def test_defaults_and_older_keys_mean_what_transformers_makes_of_them(stated):
    tiny_models.require(stated["model_type"])
    respelled = json.loads(transformers.AutoConfig.for_model(**stated).to_json_string(use_diff=False))
    assert rounded(configured(stated)) == rounded(configured(respelled))


@pytest.mark.parametrize("source", ["safetensors", "gguf"])
def test_global_layers_turn_a_quarter_of_their_wide_heads(tiny_model, write, source):
    path = write("gemma4_unified") if source == "gguf" else tiny_model("gemma4_unified")
    sliding, full = opened(path).config.blocks(Attention)
    assert (len(sliding.rope.frequencies), sliding.rope.stride, sliding.keys_as_values) == (128, 0, False)
    assert (full.head_size, full.kv_heads, full.rope.stride, full.keys_as_values) == (512, 1, 256, True)
    assert full.rope.frequencies == pytest.approx(1e6 ** -(np.arange(64) / 256))


def test_a_gguf_without_its_rope_divisors_is_refused(write):
    assert "rope_freqs.weight is missing" in refusal(write("gemma4", tensors={"rope_freqs.weight": None}))


def test_the_last_layers_read_earlier_caches_and_have_wider_mlps(tiny_model):
    config = opened(tiny_model("gemma4")).config
    assert [block.kv_source for block in config.blocks(Attention)] == [None, None, None, 1, 2]
    assert [block.width for block in config.blocks(Mlp)] == [96, 96, 96, 192, 192]


def test_the_unused_keys_and_values_of_shared_layers_are_dropped(tiny_model, write, tmp_path):
    expected, matrix = values(tiny_model("gemma4")), torch.ones(64, 96)
    spare = {"k_proj": matrix, "v_proj": matrix, "k_norm": matrix[:, 0]}
    folder = shutil.copytree(tiny_model("gemma4"), tmp_path / "model")
    retensor(folder, {f"model.layers.3.self_attn.{name}.weight": spare[name] for name in spare})
    apart = {f"blk.3.attn_{name.removesuffix('_proj')}.weight": spare[name].contiguous() for name in spare}
    fused = {"blk.3.attn_qkv.weight": torch.cat([expected["blk.3.attn_q.weight"], matrix, matrix])}
    torch.testing.assert_close(values(folder), expected)
    for tensors in (apart, fused | {"blk.3.attn_q.weight": None}):
        torch.testing.assert_close(values(write("gemma4", tensors=tensors)), expected)


def test_the_routers_scales_do_not_widen_the_experts(write):
    weights = opened(write("gemma4_moe", kind="Q4_0")).weights
    assert weights["blk.0.ffn_down_exps.weight"].format.name == "Q4_0"
    assert weights["blk.0.ffn_down_exps.weight"].locate
    assert [weights[f"blk.0.ffn_{name}.scale"].shape for name in ("gate_inp", "down_exps")] == [(96,), (6,)]


def test_the_scale_of_nvfp4_experts_is_folded_in_all_the_same():
    blocks = torch.randint(0x70, (4, NVFP4.row_bytes(64)), generator=torch.Generator().manual_seed(0))
    stack = views.stacked([Weight.from_blocks(NVFP4, blocks.byte())] * 3)
    weights = {"down.weight": stack, "down.scale": views.constant(3, 0.25)}
    apply_scales(weights, "the file", own=("down.scale",))
    assert torch.equal(weights["down.weight"].decode(), stack.decode() / 4)
    assert weights["down.scale"].decode().tolist() == [1, 1, 1]


def test_suppressed_tokens_are_read_from_both_formats(tiny_model, write, tmp_path):
    folder, ids = shutil.copytree(tiny_model("gemma4_unified"), tmp_path / "model"), [7, 502, 1 << 20]
    assert opened(folder).suppressed_ids == frozenset()
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": ids}))
    for path in (folder, write("gemma4_unified", {"tokenizer.ggml.suppress_tokens": ids})):
        assert opened(path).suppressed_ids == {7, 502}


@pytest.mark.parametrize(("layers", "width"), [(62, 168), (48, 128)])
def test_only_gemma_3_27b_scales_scores_by_another_width(layers, width):
    stated = {
        "block_count": layers,
        "embedding_length": 5376,
        "feed_forward_length": 64,
        "context_length": 64,
    }
    stated |= {
        "attention.head_count": 32,
        "attention.key_length": 128,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    metadata = {"general.architecture": "gemma3"} | {f"gemma3.{key}": stated[key] for key in stated}
    assert describe_gguf(Fields("the file", metadata), 100).config.first(Attention).scale == width**-0.5


@pytest.mark.parametrize("marks", [{"vision.block_count": 27}, {"context_length": 131_072}], ids=str)
def test_ollamas_gemma_3_leaves_out_its_rope_scaling(tiny_model, write, tmp_path, marks):
    absent = ("freq_base", "freq_base_swa", "scaling.type", "scaling.factor")
    keys = {f"rope.{key}": None for key in absent} | {"attention.layer_norm_rms_epsilon": None}
    keys |= {"rope.global.freq_base": 1e5, "rope.local.freq_base": 1e3} | marks
    path = write("gemma3", {f"gemma3.{key}": keys[key] for key in keys}, {"v.patch.weight": torch.ones(2, 2)})
    folder = restate(shutil.copytree(tiny_model("gemma3"), tmp_path / "model"), rms_norm_eps=1e-6)
    assert rounded(opened(path).config.layers) == rounded(opened(folder).config.layers)
    torch.testing.assert_close(values(path), values(folder))


def test_ollamas_gemma_4_has_towers_and_another_name_for_the_experts_scales(tiny_model, write):
    expected = values(tiny_model("gemma4_moe"))
    tensors = {f"{tower}.0.weight": torch.ones(2, 2) for tower in ("a", "v", "mm", "model.vision_tower")}
    tensors["blk.1.ffn_gate_inp.per_expert_scale"] = expected["blk.1.ffn_down_exps.scale"]
    path = write("gemma4_moe", tensors=tensors | {"blk.1.ffn_down_exps.scale": None})
    torch.testing.assert_close(values(path), expected)
