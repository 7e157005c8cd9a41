"""Engines that skip neurons, against transformers with the same neurons zeroed."""

import copy
from contextlib import closing
from statistics import fmean

import engines
import pytest
import torch
from conversions import windows_of
from drafting import answer, foretell
from engines import GREEDY, finished, limit_chunks, on_each_device, random_tokens
from squeezing import squeezed
from tiny_models import CORPUS

import sluice
from sluice import calibrate
from sluice.checkpoint import open_checkpoint
from sluice.errors import CapacityError, InputError
from sluice.kernels.cpu.backend import CpuBackend
from sluice.kernels.sparse import GROUP_NEURONS
from sluice.quant.encode import encode
from sluice.quant.formats import Q4_0
from sluice.sparsity import fits
from sluice.sparsity import setup as sparsity_setup
from sluice.sparsity.regression import DecodedPredictor, fit_predictor

PROMPT = random_tokens(70)
PROMPTS = [random_tokens(count) for count in (70, 3, 21, 1)]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("fits")
        patch.setattr(fits, "cache_folder", lambda name: folder)
        yield folder


@pytest.fixture(scope="module")
def half(cache, tmp_path_factory):
    """The settings that skip half of the neurons."""
    text = tmp_path_factory.mktemp("text") / "calib.txt"
    text.write_text("\n\n".join([CORPUS] * 2), encoding="utf-8")
    return {"sparsity": 0.5, "calib_data": text}


@pytest.fixture
def fitted(monkeypatch):
    """A list to which the predictors of each loaded engine are appended."""
    found, load_or_fit = [], sparsity_setup.load_or_fit

    def noting(*arguments):
        result = load_or_fit(*arguments)
        found.append(result.predictors)
        return result

    monkeypatch.setattr(sparsity_setup, "load_or_fit", noting)
    return found


def best_half(scores):
    return torch.cat(
        [group > group.median(-1, keepdim=True).values for group in scores.split(GROUP_NEURONS, -1)], -1
    )


def with_zeroed_neurons(model, predictors):
    model = copy.deepcopy(model)
    for layer, predictor in predictors.items():
        mlp, scorer = model.model.layers[layer].mlp, DecodedPredictor(predictor, torch.device("cpu"))
        mlp.up_proj.register_forward_hook(lambda _, x, up, scorer=scorer: up * best_half(scorer(x[0])))
    return model


def typical_error(logits, model):
    """Returns the logit error of the median token, since rounding changes a close choice now and then."""
    return (logits - model(torch.tensor([PROMPT])).logits[0]).std(1).median().item()


def answers(engine, prompts=PROMPTS):
    streams = engine.stream_batch(prompts, max_tokens=6, logprobs=0, reuse_prefix=False, **GREEDY)
    return [[(one.token_id, one.logprob) for one in finished(stream).logprobs] for stream in streams]


@pytest.mark.parametrize("mode", [*engines.DEVICES, "cpu-reference"])
@pytest.mark.parametrize("variant", ["llama", "qwen3_5", "deepseek_v3"])
def test_logits_are_those_of_the_chosen_neurons(load, tiny_pair, half, fitted, mode, variant):
    engine, dense = load(mode, variant, **half), tiny_pair(variant)[1]
    sparse = with_zeroed_neurons(dense, fitted[0])
    for chunk in (128, 8):
        limit_chunks(engine, chunk)
        logits = engine.logits(PROMPT)
        assert typical_error(logits, sparse) < typical_error(logits, dense) / (
            20 if "reference" in mode else 4
        )


@on_each_device
def test_with_every_neuron_kept_it_is_the_dense_model(load, oracle, half, device):
    engine = load(device, **half | {"sparsity": 0.001})
    assert engine.sparsity.skipped == 0
    assert typical_error(engine.logits(PROMPT), oracle) < 0.03
    generation = finished(engine.stream(PROMPT, max_tokens=12, **GREEDY))
    engines.assert_follows(oracle, PROMPT, generation.token_ids)


def test_sparsity_is_off_by_default_and_at_zero(load):
    plain, zero = load("cpu"), load("cpu", sparsity=0)
    assert plain.sparsity is None and zero.sparsity is None
    assert torch.equal(plain.logits(PROMPT), zero.logits(PROMPT))


def test_on_the_cpu_batches_and_budgets_change_no_bit(load, tiny_model, half):
    engine = load("cpu", "deepseek_v3", **half)
    alone = [answers(engine, [prompt])[0] for prompt in PROMPTS]
    assert answers(engine) == alone
    with squeezed(tiny_model("deepseek_v3"), "cpu", ram=0.1, **half) as engine:
        assert answers(engine) == alone
        assert engine.tiers().traffic.read_bytes > 0


@on_each_device
def test_other_weights_are_offloaded_around_the_neurons(load, tiny_model, half, device):
    expected = load(device, **half).logits(PROMPT)
    with squeezed(tiny_model("llama3"), device, vram=0, ram=0, **half) as engine:
        assert (engine.logits(PROMPT) - expected).std(1).median() < 0.1
        assert engine.tiers().traffic.read_bytes > 0


@on_each_device
@pytest.mark.parametrize("draft", ["lookup", "self"])
def test_a_draft_gives_the_sparse_models_answer(load, half, device, draft):
    options = {"max_tokens": 24, **GREEDY}
    plain = load(device, **half)
    expected = answer(plain, PROMPT, **options).token_ids
    engine = load(device, draft=draft, tree_budget=12, **half)
    if draft == "lookup":
        foretell(engine, [PROMPT + expected])
    generation = answer(engine, PROMPT, **options)
    if device == "cpu":
        assert generation.token_ids == expected
        assert generation.tokens_per_step > 1
    scores = plain.logits(PROMPT + generation.token_ids)[len(PROMPT) - 1 : -1]
    assert (scores.amax(1) - scores[range(len(scores)), generation.token_ids]).mean() < engines.MARGIN / 3


def test_sparsity_works_with_quantized_weights(load, oracle, half, fitted):
    logits = load("cpu", quant="q8_0", **half).logits(PROMPT)
    assert typical_error(logits, with_zeroed_neurons(oracle, fitted[0])) < typical_error(logits, oracle) / 3


def test_the_down_matrix_is_rounded_only_once(load, tiny_pair, half, monkeypatch):
    loaded, load_neurons = [], CpuBackend.load_neurons
    monkeypatch.setattr(CpuBackend, "load_neurons", lambda ops, w: loaded.append(w) or load_neurons(ops, w))
    load("cpu", "llama", quant="int4", **half)
    rows = torch.empty(loaded[0].rows, loaded[0].row_bytes, dtype=torch.uint8)
    loaded[0].fill(0, rows)
    assert torch.equal(rows, encode(Q4_0, tiny_pair("llama")[1].model.layers[0].mlp.down_proj.weight.T))


# The profile and the fit


def test_the_profile_describes_the_held_out_tokens(load, tiny_model, oracle, half, fitted):
    profile, seen = load("cpu", **half).sparsity, {}
    with closing(open_checkpoint(tiny_model("llama3"))) as checkpoint:
        windows = windows_of(checkpoint, half["calib_data"])
    model = copy.deepcopy(oracle)
    for number, layer in enumerate(model.model.layers):
        layer.mlp.register_forward_pre_hook(lambda _, x, number=number: seen.update({number: x[0]}))
    model(windows)

    assert profile.skipped == 0.5 and [layer.layer for layer in profile.layers] == list(seen)
    for layer in profile.layers:
        mlp, x = model.model.layers[layer.layer].mlp, seen[layer.layer].flatten(0, 1)
        x = x[-(len(x) // fits.HELD_OUT) :]
        energies = (mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x) * mlp.down_proj.weight.norm(dim=0)) ** 2
        best, picked = best_half(energies), best_half(DecodedPredictor(fitted[0][layer.layer], x.device)(x))
        shares = [((energies * kept).sum(1) / energies.sum(1)).mean().item() for kept in (best, picked)]
        recall = ((best & picked).sum() / best.sum()).item()
        assert [layer.concentration, layer.captured, layer.recall] == pytest.approx(
            [*shares, recall], abs=2e-3
        )
    assert fmean(layer.captured for layer in profile.layers) > 0.8  # chance would capture half


def test_the_fit_finds_the_few_directions_that_inputs_have():
    torch.manual_seed(0)
    inputs = torch.randn(600, 24) @ torch.randn(24, 256) / 5 + torch.randn(600, 256) / 100
    ffn = calibrate.DenseFfn(0, inputs, *(torch.randn(3, 256, 256) / 16))
    scores = DecodedPredictor(fit_predictor(ffn, inputs[:500], 32), inputs.device)(inputs[500:])
    best = best_half(ffn.neurons(inputs[500:]).abs() * ffn.down.norm(dim=0))
    assert (best & best_half(scores)).sum() / best.sum() > 0.9


def test_a_fit_is_kept_until_its_text_or_its_file_changes(tiny_model, half, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fits, "cache_folder", lambda name: tmp_path / "cache")
    other = tmp_path / "other.txt"
    other.write_text(CORPUS, encoding="utf-8")

    def is_fitted(**changes):
        engines.load(tiny_model("llama"), "cpu", **half | changes).close()
        return "Fitting" in capsys.readouterr().err

    assert is_fitted() and not is_fitted(sparsity=0.25)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert is_fitted() and not is_fitted()
    assert is_fitted(calib_data=other)


# Refusals


@pytest.mark.parametrize("share", [1, 50, -0.1, float("nan"), "half", True])
def test_a_sparsity_is_a_share_below_one(tiny_model, half, share):
    with pytest.raises(InputError, match=r"sparsity is .*; give the share of neurons to skip"):
        sluice.Engine(tiny_model("llama3"), **half | {"sparsity": share})


def test_refusals_come_before_the_fit(tiny_model, half, monkeypatch):
    monkeypatch.setattr(calibrate, "observe", lambda *_, **__: pytest.fail("the text was run"))
    with pytest.raises(InputError, match="--calib-data"):
        engines.load(tiny_model("llama3"), "cpu", sparsity=0.5)
    for quant in (None, "q8_0"):
        with pytest.raises(InputError, match=r"has routed experts in every.*; leave out --sparsity"):
            engines.load(tiny_model("mixtral"), "cpu", quant=quant, **half)
    for variant in ("gemma3", "muse_glimmer"):
        with pytest.raises(InputError, match=r"has GeGLU .* norms the output.*; leave out --sparsity"):
            engines.load(tiny_model(variant), "cpu", **half)
    with pytest.raises(CapacityError, match=r"leave out --sparsity \(it keeps \d+ MiB"):
        engines.load(tiny_model("qwen3"), "cpu", ram=100, **half)
