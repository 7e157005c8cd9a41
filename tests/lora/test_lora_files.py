"""Adapters that must be refused, and models that come with one."""

import shutil

import engines
import gguf
import pytest
import tiny_adapters
import tiny_models
import torch
from model_stores import Stores
from parity import PROMPT, agrees, logits_of
from refusals import refusal
from tiny_embedders import Tiny

from sluice.checkpoint import meta_checkpoint, open_checkpoint
from sluice.commands.convert.run import convert
from sluice.errors import InputError
from sluice.lora.choice import AdapterFile, parse_choice

SHORT = PROMPT[:20]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(adapter, tmp_path):
    return shutil.copytree(adapter()[0], tmp_path / "tuned")


@pytest.fixture
def refused(tiny_model):
    def refused(lora, variant="llama3", **settings):
        return refusal(tiny_model(variant), lambda model: engines.load(model, "cpu", lora=lora, **settings))

    return refused


def runs_as(oracle, model, **settings):
    with engines.load(model, "cpu", **settings) as engine:
        return agrees(engine.logits(SHORT), logits_of(oracle, SHORT))


def test_a_scale_follows_the_last_colon_unless_that_path_exists(tmp_path):
    (tmp_path / "a:2").mkdir()
    files = parse_choice([f"{tmp_path}/a:2", f"{tmp_path}/a:2:-1e-1", "b:c", tmp_path / "none"]).files
    expected = (f"{tmp_path}/a:2", 1), (f"{tmp_path}/a:2", -0.1), ("b:c", 1), (f"{tmp_path}/none", 1)
    assert list(files) == [AdapterFile(*each) for each in expected]
    for given in ("a:nan", "a:inf", "", 3, ["a", None]):
        with pytest.raises(InputError, match="give"):
            parse_choice(given)


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "use_dora": True,
        "modules_to_save": ["lm_head"],
        "bias": "all",
        "lora_bias": True,
        "peft_type": "IA3",
        "layer_replication": [[0, 2], [1, 2]],
        "trainable_token_indices": [3],
        "target_parameters": ["mlp.experts.down_proj"],
        "alora_invocation_tokens": [1, 2],
        "init_lora_weights": "pissa",
        "arrow_config": {"top_k": 3},
        "use_a_later_variant": True,
        "rank_pattern": {"(": 4},
    }.items(),
)
def test_a_setting_that_changes_the_arithmetic_is_refused_by_name(refused, folder, key, value):
    assert f"{key} is" in refused(tiny_adapters.edit(folder, **{key: value}))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(256)}, "lora_magnitude_vector"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 515)}, "lora_embedding_A"),
        ({f"{QUERY}.lora_B.weight": None}, "half of the LoRA"),
        ({f"{QUERY}.lora_B.weight": torch.ones(256, 5)}, "do not match"),
        ({f"{QUERY}.lora_A.weight": torch.ones(5, 256)}, "a rank of 4"),
        ({f"{QUERY}.lora_B.weight": torch.ones(128, 4)}, "is [256, 256], not [128, 256]"),
        ({f"{QUERY}.lora_B.weight": torch.full((256, 4), torch.nan)}, "not finite"),
        ({f"{QUERY}.lora_B.weight": torch.full((256, 4), 1e6)}, "not finite"),
        (
            {f"{QUERY.replace('.0.', '.2.')}.lora_{half}.weight": torch.ones(4, 4) for half in "AB"},
            "not exist",
        ),
        (
            {f"base_model.model.model.visual.qkv.lora_{half}.weight": torch.ones(4, 4) for half in "AB"},
            "besides",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused(refused, folder, change, words):
    def changed(tensors):
        return {name: each for name, each in (tensors | change).items() if each is not None}

    assert words in refused(tiny_adapters.edit(folder, changed))


@pytest.mark.parametrize(
    ("variant", "module", "words"),
    [
        ("llama3", "lm_head", "the output head"),
        ("qwen3_5_moe", "shared_expert.up_proj", "a shared expert"),
        ("deepseek_v3", "kv_b_proj", "MLA"),
    ],
)
def test_a_layer_that_cannot_be_adapted_is_refused(refused, tiny_pair, tmp_path, variant, module, words):
    tiny_adapters.build(tiny_pair(variant)[1], tmp_path, target_modules=[module])
    assert words in (message := refused(tmp_path, variant)) and module in message


def test_other_mistakes(refused, folder, tiny_model, tmp_path):
    assert "does not fit" in refused(folder, "qwen3")
    assert "does not exist" in refused(tmp_path / "nothing")
    assert "has no adapter_config.json" in refused(tiny_model("llama3"))
    (text := tmp_path / "text.txt").write_text(tiny_models.CORPUS * 30)
    assert "leave out --sparsity" in refused(folder, sparsity=0.3, calib_data=text)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert "pickled" in refused(folder)


@pytest.mark.parametrize(
    ("architecture", "edit", "words"),
    [
        ("qwen3", lambda writer: None, "for 'qwen3' models"),
        ("llama", lambda writer: writer.add_type("model"), "is not an adapter"),
        (
            "llama",
            lambda writer: writer.add_array("adapter.alora.invocation_tokens", [1]),
            "invocation_tokens",
        ),
        (
            "llama",
            lambda writer: writer.add_tensor("output_norm.weight", torch.ones(8).numpy()),
            "output_norm",
        ),
    ],
)
def test_a_gguf_that_is_no_plain_lora_of_the_model_is_refused(refused, tmp_path, architecture, edit, words):
    writer = gguf.GGUFWriter(path := tmp_path / "adapter.gguf", architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert words in refused(path)


def test_an_adapter_is_refused_as_a_model(folder, tiny_model):
    shutil.copy(
        tiny_model("llama3") / "config.json", tiny_adapters.edit(folder, base_model_name_or_path="o/r")
    )
    for path in (folder, folder / "adapter_model.safetensors", folder / "config.json"):
        for opener in (open_checkpoint, meta_checkpoint):
            assert "with --lora, and its base model ('o/r') with -m" in refusal(path, opener)


def test_an_adapter_beside_the_weights_needs_a_decision(refused, folder, tiny_pair, adapter, tmp_path):
    base, plain = tiny_pair("llama3")
    shutil.copytree(base, folder, dirs_exist_ok=True)
    for lora in (None, adapter(seed=1)[0], {"named": folder}):
        assert f"give --lora {folder} to" in refusal(
            folder, lambda model, lora=lora: runs_as(plain, model, lora=lora)
        )
    assert runs_as(adapter()[1], folder, lora=folder)
    assert runs_as(plain, folder / "model.safetensors", lora="None")
    assert "`sluice convert` cannot apply" in refusal(
        folder, lambda model: convert(model, str(tmp_path / "out"))
    )
    assert "a draft cannot apply" in refused(None, draft=folder)
    assert "--compress cannot apply" in refused(None, compress=folder)


def test_an_embedding_model_takes_no_adapter(folder, tmp_path):
    model = Tiny("bert", tmp_path / "bert").folder
    with pytest.raises(InputError, match="lora is for models that write text"):
        engines.load(model, "cpu", lora=folder)
    shutil.copy(folder / "adapter_config.json", model)
    assert "cannot apply" in refusal(model, lambda name: engines.load(name, "cpu"))
    engines.load(model, "cpu", lora="none").close()


def test_ollamas_adapter_is_applied(tiny_pair, adapter, tmp_path, monkeypatch):
    (base, plain), (folder, tuned) = tiny_pair("llama3"), adapter()
    weights = tiny_models.write_gguf(plain, tmp_path / "model.gguf")
    file = tiny_adapters.converted(folder, base, tmp_path / "adapter.gguf")
    Stores(tmp_path, monkeypatch).ollama("tuned/latest", weights.read_bytes(), adapter=file.read_bytes())
    assert runs_as(tuned, "tuned")
    assert runs_as(plain, "tuned", lora="none")
    assert runs_as(plain, "tuned", lora=f"{folder}:-1")
    assert "`sluice convert` cannot apply" in refusal(
        "tuned", lambda name: convert(name, str(tmp_path / "out"))
    )
    assert "pass this one with --lora" in refusal(file)
