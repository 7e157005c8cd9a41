"""A setting that changes the arithmetic is implemented or refused, and a harmless one is ignored."""

import json
import re
import shutil
from contextlib import closing

import llama_tools
import pytest
import tiny_models
import torch
from draft_files import edited, restate
from refusals import refusal

from sluice.catalog.files import ModelFile
from sluice.catalog.gguf_header import read_header
from sluice.checkpoint import meta_checkpoint, open_checkpoint
from sluice.checkpoint.hyperparameters import describe_gguf, describe_json
from sluice.specs.blocks import Attending, Moe
from sluice.util.fields import Fields

# llama.cpp's file for each architecture, and a tiny variant of it.
LOADERS = {
    "llama": "mixtral",
    "mistral3": "mistral",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "granite-moe": "granitemoe",
    "deepseek2": "deepseek_v3",
    "gemma3": "gemma3",
    "gemma4": "gemma4_moe",
    "openai-moe": "gpt_oss",
    "muse-glimmer": "muse_glimmer",
    "qwen3vl": "qwen3_vl",
    "qwen3vlmoe": "qwen3_vl_moe",
}
# The keys that llama.cpp reads and Sluice need not, by the reason.
HARMLESS = {
    "The tensors show it.": "vocab_size expert_shared_feed_forward_length attention.value_length",
    "It concerns a classifier's head.": "embedding_length_out pooling_type classifier.* decision.*",
    "It qualifies another key.": "attention.temperature_length expert_group_used_count .*_swa",
    "Text has one position on every axis.": "rope.dimension_sections rope.section_order",
    "It concerns images or drafts.": "n_deepstack_layers target_layers",
    "Only other architectures act on it.": "rope.scaling.finetuned features_length posnet.* convnext.*",
}


def keys_read_by_llama_cpp(loader):
    sources = llama_tools.source() / "src"
    spellings = dict(re.findall(r'(LLM_KV_\w+),\s*"%s\.([\w.]+)"', (sources / "llama-arch.cpp").read_text()))
    shared = re.search(
        r"llama_model_base::load_hparams\(.*?\n}", (sources / "llama-model.cpp").read_text(), re.S
    )
    code = shared[0] + (sources / "models" / f"{loader}.cpp").read_text()
    return {spellings[key] for key in re.findall(r"LLM_KV_\w+", code) if key in spellings}


@pytest.mark.parametrize("loader", LOADERS)
def test_every_key_that_llama_cpp_reads_is_read_or_known_to_be_harmless(
    tiny_pair, tmp_path, monkeypatch, loader
):
    """This fails when a later llama.cpp reads a new key, which then needs a decision."""
    expected, read, get = keys_read_by_llama_cpp(loader), set(), Fields.get
    path = tiny_models.write_gguf(tiny_pair(LOADERS[loader])[1], tmp_path / "model.gguf")

    def watched(fields, key):
        read.add((fields.prefix + key).partition(".")[2])
        return get(fields, key)

    monkeypatch.setattr(Fields, "get", watched)
    open_checkpoint(path).close()
    harmless = "|".join(" ".join(HARMLESS.values()).split())
    assert len(expected) > 30
    assert {key for key in expected - read if not re.fullmatch(harmless, key)} == set()


@pytest.fixture
def write(tiny_pair, tmp_path):
    return lambda variant, keys: tiny_models.write_gguf(
        tiny_pair(variant)[1], tmp_path / "model.gguf", edit=edited(keys)
    )


@pytest.mark.parametrize(
    ("variant", "key", "value"),
    [
        ("llama3", "llama.attention.causal", False),
        ("llama3", "llama.attention.rope_pattern", [True, False]),
        ("llama3", "llama.attention.scale", 0.5),
        ("llama3", "llama.final_logit_softcapping", 30.0),
        ("llama3", "llama.hidden_activation", "gelu"),
        ("mistral", "llama.attention.sliding_window_pattern", 4),
        ("mixtral", "llama.expert_weights_scale", 2.5),
        ("qwen3_moe", "qwen3moe.expert_group_count", 2),
        ("qwen3_moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3_moe", "qwen3moe.expert_used_count", [4, 2]),
        ("qwen3_5_moe", "qwen35moe.norm_top_k_prob", False),
        ("qwen3_5_moe", "qwen35moe.swiglu_clamp_exp", [0.0, 0.0, 7.0]),
        ("granitemoe", "granitemoe.rope.scaling.finetuned", False),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.5),
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0),
        ("gemma3", "gemma3.attention.scale", 0.5),
        ("gemma4", "gemma4.attention.causal", False),
        ("gemma4", "gemma4.attention.value_length_swa", 32),
        ("gemma4", "gemma4.hidden_activation", "silu"),
        ("gpt_oss", "gpt-oss.swiglu_clamp_exp", [5.0, 5.0]),
        ("gpt_oss", "gpt-oss.rope.freq_base_swa", 100.0),
        ("muse_glimmer", "muse-glimmer.rope.freq_base_swa", 100.0),
    ],
)
def test_a_gguf_key_that_is_not_implemented_is_refused(write, variant, key, value):
    assert f"{key} is {value!r}, which Sluice does not run" in refusal(write(variant, {key: value}))


def test_neutral_and_unknown_gguf_keys_change_nothing(write):
    own = {
        "attention.causal": True,
        "attention.head_count": [6, 6],
        "attention.rope_pattern": [True, True],
        "attention.scale": 0.125,
        "expert_gating_func": 1,
        "expert_group_count": 0,
        "expert_shared_feed_forward_length": 0,
        "expert_weights_scale": 1.0,
        "pooling_type": 0,
        "rope.scaling.finetuned": False,
        "swiglu_clamp_exp": [0.0, 0.0],
        "tensor_data_layout": "Meta AI original pth",
        "vision.attention.scale": 0.5,
    }
    keys = {f"qwen3moe.{key}": value for key, value in own.items()}
    keys |= {
        "quantize.imatrix.file": "hadamard.dat",
        "general.name": "prism.hadamard.",
        "other.logit_scale": 2.0,
    }
    with closing(open_checkpoint(write("qwen3_moe", {}))) as plain:
        expected = plain.config
    with closing(open_checkpoint(write("qwen3_moe", keys))) as checkpoint:
        assert checkpoint.config == expected


def test_the_headers_of_llama_cpps_own_vocabulary_files_are_not_refused():
    """They were converted from published models, and keep those models' hyperparameters."""
    for name, layers in {"llama-spm": 32, "deepseek-coder": 32, "qwen2": 32, "gemma-4": 30}.items():
        with closing(ModelFile(llama_tools.source() / "models" / f"ggml-vocab-{name}.gguf")) as file:
            assert len(describe_gguf(read_header(file).metadata, 1000).config.layers) == layers


def test_unnormalized_routing_in_ollamas_spelling_is_followed(write):
    with closing(open_checkpoint(write("qwen3_moe", {"qwen3moe.norm_top_k_prob": False}))) as checkpoint:
        assert not checkpoint.config.first(Moe).shape.normalize


def test_untruncated_yarn_is_followed(tmp_path):
    rope = tiny_models.VARIANTS["yarn"]["rope_parameters"] | {"truncate": False}
    model = tiny_models.build("yarn", tmp_path / "model", rope_parameters=rope)
    keys = {"llama.rope.scaling.yarn_truncate": False}
    with closing(
        open_checkpoint(tiny_models.write_gguf(model, tmp_path / "m.gguf", edit=edited(keys)))
    ) as found:
        torch.testing.assert_close(
            torch.tensor(found.config.first(Attending).rope.frequencies), model.model.rotary_emb.inv_freq
        )


@pytest.mark.parametrize(
    ("variant", "changes", "problem"),
    [
        ("qwen3", {"is_causal": False}, "is_causal is False"),
        ("llama", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config is {"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta is 0.1"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50.0"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config is {"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers is 3"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input is 100"),
        ("gemma4", {"attention_bias": True}, "attention_bias is True"),
        ("gpt_oss", {"swiglu_limit": 10.0}, "swiglu_limit is 10.0"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
        ("muse_glimmer", {"layer_rope_theta": [1e4, 1e3, 0]}, "layer_rope_theta is ["),
    ],
)
def test_a_config_field_that_is_not_implemented_is_refused(tiny_model, tmp_path, variant, changes, problem):
    shutil.copy(tiny_model(variant) / "config.json", tmp_path)
    assert problem in refusal(restate(tmp_path, **changes), meta_checkpoint)


def test_neutral_and_unknown_config_fields_change_nothing(tiny_model):
    stated = json.loads((tiny_model("qwen3_5_moe") / "config.json").read_text())
    harmless = {"is_causal": True, "output_gate_type": "swish", "per_layer_config": {}, "unsloth_fixed": True}
    harmless |= {"norm_topk_prob": True, "use_bidirectional_attention": False, "llama_4_scaling": None}
    plain, found = (describe_json(Fields("config.json", each)).config for each in (stated, stated | harmless))
    assert found == plain


def test_a_gguf_with_a_folded_rotation_is_refused(write):
    path = write("qwen3", {"prism.hadamard.version": 1, "prism.hadamard.block_size": 64})
    assert "Hadamard rotation folded into its weights" in refusal(path)


@pytest.mark.parametrize("weights", [True, False], ids=["whole", "only its settings"])
def test_a_folder_with_a_folded_rotation_is_refused(tiny_model, tmp_path, weights):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    (folder / "hadamard_packing.json").write_text(json.dumps({"kind": "hadamard-weight-fold"}))
    if not weights:
        (folder / "model.safetensors").unlink()
    assert "hadamard_packing.json" in refusal(folder, open_checkpoint if weights else meta_checkpoint)
