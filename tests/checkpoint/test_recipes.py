"""Quantizing at load."""

from contextlib import closing

import pytest
import tiny_models
import torch

from sluice.checkpoint import open_checkpoint
from sluice.errors import InputError

NAMES = ("token_embd", "blk.0.attn_q", "blk.0.ffn_down", "output", "output_norm")


@pytest.mark.parametrize(
    ("variant", "quant", "formats"),
    [
        ("llama3", "q8_0", "Q8_0 Q8_0 Q8_0 Q8_0 F32"),
        ("llama3", "Q4_K", "Q4_K Q4_K Q4_K Q6_K F32"),
        ("qwen3", "q4_K", "Q6_K Q4_K Q4_K F32"),  # tied
        ("mistral", "q4_k", "Q5_0 Q5_0 Q4_K Q8_0 F32"),  # 320 wide
    ],
)
def test_each_matrix_gets_its_format_and_stays_close(tiny_model, variant, quant, formats):
    folder = tiny_model(variant)
    with closing(open_checkpoint(folder, quant=quant)) as narrow, closing(open_checkpoint(folder)) as plain:
        chosen = [narrow.weights.get(f"{name}.weight") for name in NAMES]
        assert [weight.format.name for weight in chosen if weight] == formats.split()
        for name, weight in plain.weights.items():
            error = (narrow.weights[name].decode() - weight.decode()).norm() / weight.decode().norm()
            assert error < (0.006 if quant == "q8_0" else 0.08), name


def test_experts_are_quantized_and_what_steers_them_is_not(tiny_model):
    with closing(open_checkpoint(tiny_model("qwen3_5_moe"), quant="q4_k")) as checkpoint:
        formats = {name: weight.format.name for name, weight in checkpoint.weights.items()}
    expected = {
        "Q4_K": ["ffn_gate_exps", "ffn_up_exps", "ffn_up_shexp", "attn_qkv", "ssm_out"],
        "Q5_0": ["ffn_down_exps"],  # 96 wide
        "F32": ["ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "ssm_alpha", "ssm_beta"],
    }
    for format, names in expected.items():
        assert {formats[f"blk.0.{name}.weight"] for name in names} == {format}


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        (
            "gemma4",
            {"Q8_0": ["per_layer_token_embd", "per_layer_model_proj", "blk.0.inp_gate", "blk.0.proj"]},
        ),
        # The keys of its global layer are its values too.
        ("gemma4_unified", {"Q8_0": ["blk.0.attn_v", "blk.1.attn_k"], "Q5_0": ["blk.0.attn_k"]}),
        (
            "gemma4_moe",
            {"F32": ["blk.0.ffn_gate_inp", "blk.0.layer_output_scale", "blk.0.ffn_down_exps.scale"]},
        ),
        ("gpt_oss", {"F32": ["blk.0.attn_sinks", "blk.0.ffn_up_exps.bias"], "Q5_0": ["blk.0.ffn_up_exps"]}),
    ],
)
def test_per_layer_embeddings_and_values_are_wider_and_biases_stay_floats(tiny_model, variant, expected):
    """These models are too narrow for K-quants, so Q8_0 stands for Q6_K and Q5_0 for Q4_K."""
    with closing(open_checkpoint(tiny_model(variant), quant="q4_k")) as checkpoint:
        formats = {
            name.removesuffix(".weight"): each.format.name for name, each in checkpoint.weights.items()
        }
    for format, names in expected.items():
        assert {formats[name] for name in names} == {format}


@pytest.mark.parametrize(("kind", "twin_quant"), [("F32", "q8_0"), ("Q4_0", None)])
def test_a_gguf_is_narrowed_but_never_widened(tiny_pair, tmp_path, kind, twin_quant):
    pytest.importorskip("gguf")
    folder, model = tiny_pair("llama")
    path = tiny_models.write_gguf(model, tmp_path / "model.gguf", kind)
    with (
        closing(open_checkpoint(path, quant="q8_0")) as checkpoint,
        closing(open_checkpoint(folder if twin_quant else path, quant=twin_quant)) as twin,
    ):
        for name, weight in twin.weights.items():
            assert torch.equal(checkpoint.weights[name].read(), weight.read()), name


def test_an_unknown_name_is_refused_before_the_model_is_sought():
    with pytest.raises(InputError, match=r"\Acannot quantize to 'q3'; choose one of fp16, .*, q2_k\Z"):
        open_checkpoint("nothing", quant="q3")
