"""MTP heads, in the published names of both file formats."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest
import tiny_drafts
import tiny_models
import torch
from draft_files import decoded, edited, restate, retensor, rounded
from refusals import refusal
from safetensors.torch import load_file

from sluice.checkpoint import meta_checkpoint, mtp_head, open_checkpoint
from sluice.specs.blocks import Attending

tiny_conversion = pytest.importorskip("tiny_conversion")

OWN = {f"nextn.{part}.weight" for part in ("enorm", "hnorm", "eh_proj", "shared_head_norm")}


@pytest.fixture
def with_head(tiny_pair, tmp_path):
    def with_head(variant, **options):
        return tmp_path / "model", tiny_drafts.add_mtp(*tiny_pair(variant), tmp_path / "model", **options)

    return with_head


def head_of(model, opener=open_checkpoint, **options):
    with closing(opener(model, **options)) as target:
        head = mtp_head(target)
        return head, decoded(head), target


@pytest.mark.parametrize(
    ("variant", "fused"),
    [("qwen3_5", False), ("qwen3_5_moe", False), ("qwen3_5_moe", True), ("deepseek_v3", False)],
)
def test_a_head_is_arranged_as_a_layer_of_its_model_is(tiny_pair, with_head, tmp_path, variant, fused):
    folder, oracle = with_head(variant, fused_experts=fused)
    head, weights, target = head_of(folder)
    layer = target.config.numbered(Attending)[-1][0]
    state = load_file(folder / "model.safetensors")
    prefix = "mtp.layers.0." if oracle.is_qwen else "model.layers.3."
    own = tuple(f"{prefix}{module}" for module in ("self_attn", "mlp", "input_", "post_"))
    moved = {
        f"model.layers.{layer}.{name.removeprefix(prefix)}": state[name]
        for name in state
        if name.startswith(own)
    }
    twin = shutil.copytree(tiny_pair(variant)[0], tmp_path / "twin")
    retensor(twin, dict.fromkeys(name for name in state if name.startswith(f"model.layers.{layer}.")) | moved)
    with closing(open_checkpoint(twin)) as model:
        assert (model.config, model.weights.keys()) == (target.config, target.weights.keys())
        block = f"blk.{layer}."
        expected = {
            name.replace(block, "blk.0."): each for name, each in decoded(model).items() if block in name
        }
    expected |= {
        "nextn.enorm.weight": oracle.enorm.weight + oracle.is_qwen,
        "nextn.hnorm.weight": oracle.hnorm.weight + oracle.is_qwen,
        "nextn.eh_proj.weight": oracle.eh_proj.weight,
        "nextn.shared_head_norm.weight": oracle.norm_weight,
    }
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert head.config == replace(target.config, layers=(target.config.layers[layer],), mtp=head.config.mtp)

    from_gguf, gguf_weights, _ = head_of(tiny_drafts.write_mtp_gguf(oracle, tmp_path / "model.gguf"))
    torch.testing.assert_close(gguf_weights, expected, rtol=0, atol=0)
    assert rounded(from_gguf.config) == rounded(head.config)


@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe", "deepseek_v3"])
def test_the_oracle_is_causal_and_makes_mistakes_show(with_head, variant):
    oracle, generator = with_head(variant)[1], torch.Generator().manual_seed(0)
    hidden = torch.randn(12, oracle.model.config.hidden_size, generator=generator)
    tokens = torch.randint(tiny_models.VOCABULARY, (12,), generator=generator)
    logits = oracle.logits(oracle(hidden, tokens))
    assert 1.5 < logits.std() < 4
    torch.testing.assert_close(oracle.logits(oracle(hidden[:5], tokens[:5])), logits[:5], atol=1e-4, rtol=0)
    assert (oracle.logits(oracle(hidden[5:], tokens[5:])) - logits[5:]).std() > 0.2


def test_a_head_shares_the_recipe_and_the_files(with_head):
    with closing(open_checkpoint(with_head("qwen3_5_moe")[0], quant="q8_0")) as target:
        head = mtp_head(target)
        formats = {name: weight.format.name for name, weight in head.weights.items()}
        for name in formats.keys() - OWN:
            assert formats[name] == target.weights[name.replace("blk.0", "blk.2")].format.name
        assert formats["blk.0.ffn_up_exps.weight"] == formats["nextn.eh_proj.weight"] == "Q8_0"
        head.close()
        assert head.weights["nextn.eh_proj.weight"].decode().any()


def test_only_the_first_of_several_heads_is_read(with_head):
    folder, _ = with_head("qwen3_5")
    names = head_of(folder)[1].keys()
    retensor(folder, {"mtp.layers.1.mlp.up_proj.weight": torch.arange(3)})
    assert head_of(folder)[1].keys() == names > OWN


@pytest.mark.parametrize(
    ("variant", "changes", "problem"),
    [
        ("qwen3_5", {"mtp.fc.weight": torch.ones(2, 2, dtype=torch.int8)}, "'mtp.fc.weight' has type 'I8'"),
        ("qwen3_5", {"mtp.norm.weight": None}, "has no tensor nextn.shared_head_norm.weight"),
        ("qwen3_5_moe", {"mtp.layers.0.mlp.experts.1.up_proj.weight": None}, "expert 1 of"),
        ("deepseek_v3", {"model.layers.3.mlp.experts.1.up_proj.weight": torch.ones(2, 2)}, "differ in shape"),
        ("deepseek_v3", {"model.layers.3.mlp.gate.weight": None}, "has no tensor blk.0.ffn_gate_inp.weight"),
    ],
)
def test_a_damaged_head_is_refused_only_when_asked_for(with_head, variant, changes, problem):
    with closing(open_checkpoint(retensor(with_head(variant)[0], changes), quant="q8_0")) as target:
        assert problem in refusal(target, mtp_head)


@pytest.mark.parametrize("variant", ["llama", "qwen3_5", "deepseek_v3"])
def test_a_model_without_a_head(tiny_pair, tmp_path, variant):
    folder, model = tiny_pair(variant)
    for path in (folder, tiny_models.write_gguf(model, tmp_path / "model.gguf")):
        message = refusal(path, head_of)
        assert "has no MTP head" in message and "--draft lookup" in message


def test_a_plan_finds_the_head_unless_it_has_only_a_config(with_head):
    folder, _ = with_head("qwen3_5")
    assert head_of(folder, meta_checkpoint)[1].keys() > OWN
    (folder / "model.safetensors").unlink()
    assert "gives only a config" in refusal(meta_checkpoint(folder), mtp_head)


def test_a_head_without_its_model_is_named(with_head, tmp_path):
    folder, oracle = with_head("qwen3_5")
    body = [name for name in load_file(folder / "model.safetensors") if not name.startswith("mtp.")]
    layers = [name for name in tiny_conversion.converted_tensors(oracle.model) if "blk" in name]
    alone = tiny_drafts.write_mtp_gguf(
        oracle, tmp_path / "mtp.gguf", edit=edited(tensors=dict.fromkeys(layers))
    )
    for path in (alone, retensor(folder, dict.fromkeys(body))):
        assert "is an MTP head without its model" in refusal(path)
    assert "is an MTP head without its model" in refusal(restate(folder, model_type="qwen3_5_mtp"))
