import codecs
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from conversions import windows_of
from engines import on_each_device
from tiny_models import CORPUS, MERGED_TOKENS, VARIANTS

from sluice import calibrate
from sluice.calibrate import calibration_pass
from sluice.checkpoint import open_checkpoint
from sluice.errors import InputError, ModelError
from sluice.quant.formats import F32
from sluice.quant.weight import Weight

TEXT = "\n\n".join([CORPUS] * 4)
WINDOWS = torch.randint(MERGED_TOKENS, (3, 56), generator=torch.Generator().manual_seed(0))
MODULES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.out_proj": "ssm_out",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
}


@pytest.fixture
def checkpoint(tiny_model):
    with closing(open_checkpoint(tiny_model("llama"))) as opened:
        yield opened


def inputs_of(model, windows):
    """What transformers gives each of its modules, by the module's name."""
    seen, hooks = {}, []
    for name, module in model.named_modules():
        if name.endswith((*MODULES, "lm_head", ".experts")):
            hooks.append(module.register_forward_pre_hook(lambda _, x, name=name: seen.update({name: x})))
    model(windows)
    for hook in hooks:
        hook.remove()
    return seen


def assert_describes(statistics, inputs):
    inputs = inputs.flatten(0, -2)
    torch.testing.assert_close(statistics.mean_squares, inputs.square().mean(0), rtol=2e-3, atol=1e-6)
    torch.testing.assert_close(statistics.largest, inputs.abs().max(), rtol=2e-3, atol=0)
    assert statistics.tokens == len(inputs)


@on_each_device
@pytest.mark.parametrize("variant", [*VARIANTS, "lfm3", "nemotron_latent"])
def test_every_matrix_sees_what_it_does_in_transformers(tiny_pair, monkeypatch, variant, device):
    folder, model = tiny_pair(variant)
    monkeypatch.setattr(calibration_pass, "STEP_ROWS", 2 * WINDOWS.shape[1])
    with closing(open_checkpoint(folder)) as checkpoint:
        found = calibrate.statistics(checkpoint, WINDOWS, device=device)
    head = "output.weight" if "output.weight" in checkpoint.weights else "token_embd.weight"
    matrices = {name: weight for name, weight in checkpoint.weights.items() if len(weight.shape) > 1}
    unmultiplied = "conv1d.weight", "conv.weight", ".bias", "token_embd.weight"
    assert set(found) == {name for name in matrices if not name.endswith(unmultiplied)} | {head}
    for name, seen in found.items():
        assert seen.mean_squares.shape == (*matrices[name].shape[:-2], matrices[name].columns)

    seen = inputs_of(model, WINDOWS)
    assert_describes(found[head], *seen.pop("lm_head"))
    for name, (inputs, *routing) in seen.items():
        layer, _, module = name.removeprefix("model.layers.").partition(".")
        if not routing:
            assert_describes(found[f"blk.{layer}.{MODULES[module]}.weight"], inputs)
            continue
        stack = found[f"blk.{layer}.ffn_up_exps.weight"]
        for expert in routing[0].unique():
            own = calibrate.InputStatistics(*(part[expert] for part in vars(stack).values()))
            assert_describes(own, inputs[(routing[0] == expert).any(1)])


def test_an_expert_that_no_token_chose_gets_its_layers_statistics(tiny_model):
    with closing(open_checkpoint(tiny_model("qwen3_moe"))) as checkpoint:
        stack = calibrate.statistics(checkpoint, WINDOWS[:1, :1])["blk.0.ffn_down_exps.weight"]
    chosen = stack.tokens > 0
    assert chosen.sum() == 4
    for unseen in stack.mean_squares[~chosen]:
        torch.testing.assert_close(unseen, stack.mean_squares[chosen].mean(0))
    assert (stack.largest[~chosen] == stack.largest[chosen].max()).all()


def test_an_observer_may_stand_in_for_a_dense_block(checkpoint):
    class Standing(calibrate.Observer):
        def __init__(self, factor):
            self.factor, self.layers = factor, []

        def matmul(self, name, inputs, number):
            self.last = inputs.clone()

        def feed_forward(self, ffn):
            self.layers.append(ffn.layer)
            return None if self.factor is None else ffn.neurons(ffn.inputs) @ ffn.down.T * self.factor

    idle, same, halved = observers = [Standing(factor) for factor in (None, 1, 0.5)]
    for observer in observers:
        calibrate.observe(checkpoint, WINDOWS, observer)
    assert same.layers == [0, 1]
    torch.testing.assert_close(same.last, idle.last, rtol=1e-3, atol=1e-4)
    assert (halved.last - idle.last).abs().max() > 0.1


def test_weights_that_give_nan_are_named_by_their_layer(checkpoint):
    name = "blk.1.ffn_down.weight"
    damaged = Weight.from_blocks(F32, torch.full(checkpoint.weights[name].shape, torch.nan).view(torch.uint8))
    with pytest.raises(ModelError, match=r"layer 1 .* not finite"):
        calibrate.statistics(replace(checkpoint, weights={**checkpoint.weights, name: damaged}), WINDOWS)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        f"\n\n{TEXT}\n\n".replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
    ],
    ids=["bom", "crlf", "utf-16"],
)
def test_a_texts_encoding_does_not_change_its_windows(checkpoint, tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    windows = windows_of(checkpoint, tmp_path / "text")
    assert torch.equal(windows, calibrate.cut_windows(checkpoint, TEXT, "text"))


def test_a_long_text_is_sampled_from_end_to_end(checkpoint):
    windows = calibrate.cut_windows(checkpoint, "0" * 3000 + "1" * 3000 + "2" * 3000, "text", max_tokens=1600)
    assert windows.shape == (3, 512)
    assert len(windows.unique()) == 3


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read"),
        (b"", "holds no text"),
        (codecs.BOM_UTF8 + b"\r\n \r\n", "holds no text"),
        (b"GGUF\3\0\0\0" + bytes(range(256)), "not Unicode|not text"),
        (b"Hello, world!", "needs at least 128"),
    ],
)
def test_a_file_that_cannot_calibrate_is_refused(checkpoint, tmp_path, data, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match=message):
        windows_of(checkpoint, tmp_path / "text")
