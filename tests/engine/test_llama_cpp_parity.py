"""Files that llama.cpp's tools wrote, and its logits for them. llama_tools.py says how to switch these on."""

import json
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import conversions
import engines
import llama_tools
import pytest
import tiny_models
import torch
from engines import on_each_device
from parity import PROMPT, assert_agrees, logits_of
from safetensors.torch import load_file, save_file

from sluice.checkpoint import open_checkpoint

ROOT = Path(__file__).parents[2]
MAKERS = [path for folder in (ROOT, ROOT.parent) for path in folder.glob("shared/tools/make_gguf.py")]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WINDOW = 512
TEXTS = [tiny_models.CORPUS[:length] for length in (11, 90, 300)]


def distances(engine, path):
    """From llama.cpp's logits after each text, in relative norm."""
    for text in TEXTS:
        tokens, expected = llama_tools.last_logits(path, text)
        assert engine.encode(text) == tokens
        yield float((engine.logits(tokens)[-1] - expected).norm() / expected.norm())


def assert_near_llama_cpp(path, device, limit):
    with engines.load(path, device, context=512) as engine:
        found = list(distances(engine, path))
    print(f"{path.name} is from llama.cpp by", *(f"{distance:.2e}" for distance in found))
    assert max(found) < limit


def with_prediction_head(folder, model, copy):
    """A Qwen3.5 folder with an MTP head, which the converter counts among the blocks."""
    shutil.copytree(folder, copy)
    tensors, hidden = load_file(copy / "model.safetensors"), model.config.hidden_size
    layer = f"model.layers.{model.config.layer_types.index('full_attention')}."
    head = {name.replace(layer, "mtp.layers.0."): tensors[name].clone() for name in tensors if layer in name}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    head |= {f"mtp.{norm}.weight": torch.zeros(hidden) for norm in norms}
    save_file(tensors | head | {"mtp.fc.weight": torch.eye(hidden, 2 * hidden)}, copy / "model.safetensors")
    config = json.loads((copy / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@on_each_device
@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("qwen3_5", []),
        ("qwen3_5_moe", []),
        ("qwen3_5_moe", ["--fuse-gate-up-exps"]),
        ("qwen3_moe", []),
        ("granitemoe", []),
        ("mixtral", []),
        ("deepseek_v3", []),
    ],
    ids=str,
)
def test_tiny_models_from_the_converter(tiny_pair, tmp_path, variant, options, device):
    folder, model = tiny_pair(variant)
    if variant.startswith("qwen3_5"):
        folder = with_prediction_head(folder, model, tmp_path / "model")
    path = llama_tools.convert(folder, tmp_path / f"{variant}.gguf", "--outtype", "f32", *options)
    with engines.load(path, device) as engine:
        assert_agrees(engine, logits_of(model, PROMPT), "whole")
    assert_near_llama_cpp(path, device, 0.003)
    assert_near_llama_cpp(llama_tools.quantize(path, "Q8_0"), device, 0.03)

    twin = tiny_models.write_gguf(model, tmp_path / "twin.gguf", "F32")
    with closing(open_checkpoint(path)) as converted, closing(open_checkpoint(twin)) as written:
        weights = [{name: w.decode() for name, w in each.weights.items()} for each in (converted, written)]
    torch.testing.assert_close(*weights)


@on_each_device
@pytest.mark.skipif(not MAKERS, reason="there is no shared/tools folder")
@pytest.mark.parametrize(("shape", "limit"), [("qwen3.5-9b", 0.12), ("qwen3.6-35b-a3b", 0.25)])
@pytest.mark.parametrize("decoded", [False, True], ids=["Q4_K_M", "F16"])
def test_four_layers_of_a_published_shape(tmp_path, shape, limit, decoded, device):
    """For quantized weights llama.cpp rounds activations to 8 bits, which also changes choices of experts."""
    llama_tools.program("llama-debug")  # skips before gigabytes are written
    path, fewer_experts = tmp_path / f"{shape}.gguf", ["--experts", "32"] * decoded
    try:
        subprocess.run([sys.executable, MAKERS[0], shape, path, "--layers", "4", *fewer_experts], check=True)
        if decoded:
            path, limit = llama_tools.quantize(path, "F16"), 0.003
        assert_near_llama_cpp(path, device, limit)
    finally:
        shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    llama_tools.program("llama-quantize")  # skips before the download
    folder = tmp_path_factory.mktemp("granite")
    yield conversions.converted(GRANITE, folder / "granite.gguf", quant="fp16")
    shutil.rmtree(folder)


def window_logs(path, tokens):
    with engines.load(path, "cpu", context=WINDOW + 1) as engine:
        return engine.logits(tokens)[WINDOW // 2 : -1].log_softmax(-1)


@pytest.mark.timeout(1800)  # llama-quantize takes minutes over an IQ type
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q2_K", "Q3_K_M", "IQ3_S", "IQ4_XS", "MXFP4_MOE"])
def test_granite_quantized_by_llama_cpp(granite, kind):
    """The two engines are much closer to each other than the file is to the 16-bit model."""
    path = llama_tools.quantize(granite, kind)
    tokens, theirs = llama_tools.scored_window(path, topics["execmodel"], WINDOW)
    ours, wide = window_logs(path, tokens), window_logs(granite, tokens)
    theirs /= theirs.sum(-1, keepdim=True)
    apart, lost = (
        float(torch.nn.functional.kl_div(logs, theirs, reduction="batchmean")) for logs in (ours, wide)
    )
    same = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
    print(f"{kind}: KL from llama.cpp {apart:.4f}, same top token {same:.1%}; the F16 file's KL {lost:.4f}")
    assert apart < lost / 5
