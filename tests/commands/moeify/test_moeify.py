"""`sluice moeify` on tiny models, from the command line to the logits."""

import errno
import json
import random
import shutil
from contextlib import closing

import pytest
import tiny_drafts
import tiny_models
import torch
from conversions import assert_same_blocks, assert_same_text, contents
from draft_files import retensor
from engines import load, on_each_device
from parity import PROMPT, agrees, assert_agrees, logits_of
from squeezing import squeezed
from torch.nn.functional import one_hot

from sluice import calibrate
from sluice.checkpoint import mtp_head, open_checkpoint
from sluice.cli import main
from sluice.commands.convert.sink import Sink
from sluice.commands.evaluate.perplexity import perplexity
from sluice.commands.moeify import texts
from sluice.commands.moeify.run import moeify
from sluice.specs.blocks import Moe

TEXT = " ".join(random.Random(0).choices(tiny_models.CORPUS.split(), k=150))
SHORT = PROMPT[:48]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calib.txt"
    path.write_text(TEXT, encoding="utf-8-sig")
    return path


@pytest.fixture
def cut(text, tmp_path):
    """Returns the new model's folder."""

    def cut(model, count, used, name="out", **options):
        options = {"calib_data": str(text), "calib_tokens": 128, "device": "cpu", "threads": 1} | options
        moeify(str(model), str(tmp_path / name), num_experts=count, top_k=used, **options)
        return tmp_path / name

    return cut


@pytest.fixture
def command(capsys, tiny_model, text, tmp_path):
    """Later flags override these. It returns the exit code, standard output and standard error."""

    def command(*flags, calibration=("--calib-data", text)):
        words = ["moeify", "-m", tiny_model("llama"), "-o", tmp_path / "out", "--threads", 1, *calibration]
        capsys.readouterr()
        return main([str(word) for word in (*words, "--calib-tokens", 128, *flags)]), *capsys.readouterr()

    return command


@on_each_device
@pytest.mark.parametrize(
    ("variant", "count", "method"),
    [
        ("llama", 4, "cluster"),
        ("mistral", 3, "svd"),  # with zeros to fill the experts
        ("qwen2", 4, "random"),
        ("qwen3", 32, "random"),  # more than a router can pick
        ("qwen3_5", 36, "svd"),
    ],
)
def test_with_every_expert_it_is_the_dense_model(tiny_pair, cut, variant, count, method, device):
    folder, model = tiny_pair(variant)
    with load(cut(folder, count, count, method=method, device=device), device) as engine:
        assert_agrees(engine, logits_of(model, SHORT), variant)


def test_mla_with_only_dense_layers_is_cut_too(cut, tmp_path):
    model = tiny_models.build("deepseek_v3", tmp_path / "dense", num_hidden_layers=1)
    with load(cut(tmp_path / "dense", 4, 4), "cpu") as engine:
        assert_agrees(engine, logits_of(model, SHORT), "deepseek_v3")


@on_each_device
@pytest.mark.parametrize(("count", "used"), [(4, 2), (44, 36)])
def test_the_engine_runs_the_moe_that_the_files_state(tiny_pair, cut, count, used, device):
    """The oracle is transformers, with each feed-forward block's output replaced."""
    folder, model = tiny_pair("llama")
    output = cut(folder, count, used, device=device)
    with closing(open_checkpoint(output)) as checkpoint:
        weights = {name: weight.decode() for name, weight in checkpoint.weights.items()}
    shape = checkpoint.config.first(Moe).shape
    assert (shape.count, shape.used) == {2: (4, 2), 36: (39, 31)}[used]
    margins = []

    def mixture(prefix, x):
        def experts(kind):
            gate, up, down = (weights[f"{prefix}ffn_{part}_{kind}.weight"] for part in ("gate", "up", "down"))
            return (torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)) @ down.mT

        scores = x[0] @ weights[f"{prefix}ffn_gate_inp.weight"].T + weights[f"{prefix}exp_probs_b.bias"]
        best, choices = scores.topk(shape.used + 1)
        margins.append(best[:, -2] - best[:, -1])
        chosen = one_hot(choices[:, :-1], shape.count).sum(1).T[..., None]
        return (experts("exps") * chosen).sum(0) + (experts("shexp") if shape.shared_width else 0)

    hooks = [
        layer.mlp.register_forward_hook(lambda _, x, __, number=number: mixture(f"blk.{number}.", *x))
        for number, layer in enumerate(model.model.layers)
    ]
    try:  # single tokens, so that one whose choice is nearly a tie can be left out
        expected = model(
            torch.tensor([SHORT]), attention_mask=torch.eye(len(SHORT)).log()[None, None]
        ).logits[0]
    finally:
        for hook in hooks:
            hook.remove()
    decided = (torch.stack(margins).amin(0) > 5e-4).nonzero()[:8, 0]
    assert len(decided) >= 4
    with load(output, device) as engine:
        assert agrees(torch.cat([engine.logits([SHORT[at]]) for at in decided]), expected[decided])


def test_it_streams_under_a_budget_with_the_same_bits(tiny_model, cut):
    output = cut(tiny_model("llama3"), 8, 3)
    with load(output, "cpu") as engine:
        expected = engine.logits(SHORT)
    with squeezed(output, "cpu", ram=0.1) as engine:
        assert torch.equal(engine.logits(SHORT), expected)
        assert engine.tiers().traffic.read_bytes > 0


def test_of_a_quantized_source_only_down_is_rounded_again(tiny_pair, cut, tmp_path):
    source = tiny_models.write_gguf(tiny_pair("llama")[1], tmp_path / "model.gguf", "Q4_0")
    notes = []
    whole, half = cut(source, 4, 4, "whole"), cut(source, 4, 2, "half", note=notes.append)
    assert any("rounded a second time (Q4_0 to IQ4_NL)" in note for note in notes)
    with closing(open_checkpoint(source)) as before, closing(open_checkpoint(half)) as after:
        kept = {name: weight for name, weight in before.weights.items() if name in after.weights}
        assert_same_blocks({name: after.weights[name] for name in kept}, kept)
        assert_same_text(after, before)
        rows = before.weights["blk.1.ffn_up.weight"].read(), after.weights["blk.1.ffn_up_exps.weight"].read()
        assert torch.equal(*(each[each.bool().any(1)].unique(dim=0) for each in rows))
    with load(source, "cpu-reference") as dense, load(whole, "cpu-reference") as mixture:
        assert agrees(mixture.logits(SHORT), dense.logits(SHORT))


def test_a_recipe_quantizes_the_result_but_not_its_routers(tiny_pair, cut):
    folder, model = tiny_pair("llama")
    output = cut(folder, 3, 3, quant="Q8_0")
    with closing(open_checkpoint(output)) as checkpoint:
        formats = {name: weight.format.name for name, weight in checkpoint.weights.items() if weight.rows > 1}
    assert formats == {name: "F32" if "gate_inp" in name else "Q8_0" for name in formats}
    with load(output, "cpu") as engine:
        assert (engine.logits(SHORT) - logits_of(model, SHORT)).abs().mean() < 0.1


def test_an_mtp_head_stays_dense(tiny_pair, cut, tmp_path):
    tiny_drafts.add_mtp(*tiny_pair("qwen3_5"), tmp_path / "source")
    output = cut(tmp_path / "source", 4, 2)
    with closing(open_checkpoint(tmp_path / "source")) as before, closing(open_checkpoint(output)) as after:
        assert mtp_head(after).config == mtp_head(before).config
        assert_same_blocks(after.mtp_weights(), before.mtp_weights())


def test_it_reports_both_perplexities_on_text_that_it_did_not_fit(command, tiny_model, tmp_path, monkeypatch):
    fitted, cut_windows = [], calibrate.cut_windows
    monkeypatch.setattr(
        calibrate, "cut_windows", lambda *given: fitted.append(given[1]) or cut_windows(*given)
    )
    code, out, err = command("--num-experts", 4, "--top-k", 1, "--method", "SVD", "--device", "cpu", "--json")
    assert code == 0, err
    summary = json.loads(out)
    assert TEXT.startswith(fitted[0])
    for model, key in ((tiny_model("llama"), "perplexity_before"), (tmp_path / "out", "perplexity_after")):
        with load(model, "cpu", context=512) as engine:
            assert summary[key] == pytest.approx(perplexity(engine, TEXT[len(fitted[0]) :]).perplexity)
    assert summary["bytes"] == sum(path.stat().st_size for path in (tmp_path / "out").iterdir())


def test_without_a_text_the_model_writes_one(command):
    code, out, err = command("--num-experts", 4, calibration=())
    assert code == 0, err
    assert "128 tokens of the model's own text" in out
    assert "Perplexity before" in out
    assert "Perplexity after" in out


@pytest.mark.parametrize("content", ["x" * 999, "one two " * 200, "a line\n" * 50_000])
def test_a_split_loses_nothing_and_cuts_no_word(content):
    fitted, scored = texts.split(texts.Text("text", content))
    assert fitted.content + scored.content == content
    assert 0 < len(scored.content) <= min(len(content) / 8, texts.MAX_HELD_OUT)
    assert fitted.content[-1].isspace() or " " not in content


def test_a_seed_decides_the_files(tiny_model, cut):
    first, same, other = (cut(tiny_model("llama"), 4, 2, str(at), seed=at // 2) for at in range(3))
    assert contents(first) == contents(same) != contents(other)


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--num-experts", 1], 2, "--num-experts is 1; give a whole number from 2 to 1024"),
        (["--num-experts", 45], 2, "has 352 neurons and an expert needs 8; give 44 or fewer"),
        (["--num-experts", 4, "--top-k", 5], 2, "--top-k is 5; give a whole number from 1 to 4"),
        (["--top-k", 0], 2, "--top-k is 0"),
        (["--method", "pca"], 2, "choose one of random, cluster, svd"),
        (["-q", "q9"], 2, "cannot quantize to 'q9'"),
        (["--calib-tokens", 5], 2, "of 128 or more"),
        (["--calib-data", "absent.txt"], 2, "cannot read absent.txt"),
        (["--calib-data", "{short}"], 2, "needs at least 128"),
        (["--eval-data", "{text}"], 2, "is the calibration text"),
        (["-o", "{dense}", "--force"], 2, "is never changed"),
        (["-o", "{text}", "--force"], 2, "is never changed"),
        (["-o", "{tmp}/model.GGUF"], 2, "GGUF cannot state"),
        (["-m", "{mixture}"], 1, "is already a mixture of 10 experts"),
        (["-m", "{gemma}"], 1, "moeify needs plain SwiGLU blocks"),
    ],
)
def test_a_mistake_is_refused_before_any_work(
    command, tiny_model, text, tmp_path, monkeypatch, flags, code, message
):
    (short := tmp_path / "short.txt").write_text("Too short.")
    places = {"dense": tiny_model("llama"), "mixture": tiny_model("qwen3_moe"), "text": text, "short": short}
    places["gemma"] = tiny_model("gemma4")
    monkeypatch.delattr("sluice.engine.engine.Engine.load")
    result = command(*(str(flag).format(tmp=tmp_path, **places) for flag in flags))
    assert result[:2] == (code, "")
    assert message in result[2]
    assert list(tmp_path.iterdir()) == [short]


def test_a_source_that_lacks_a_tensor_is_refused_by_its_name(command, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model("llama"), tmp_path / "source")
    retensor(source, {"model.layers.1.mlp.up_proj.weight": None})
    code, _, err = command("-m", source)
    assert code == 1
    assert "blk.1.ffn_up.weight is missing" in err


@pytest.mark.parametrize(
    ("place", "name", "failure", "code"),
    [
        (calibrate, "observe", KeyboardInterrupt(), 130),
        (Sink, "write_rows", OSError(errno.ENOSPC, "No space left on device"), 1),
    ],
)
def test_a_failed_run_leaves_the_earlier_model_and_nothing_else(
    command, request, tmp_path, monkeypatch, place, name, failure, code
):
    shutil.copytree(request.config.rootpath / "tests/data/stream-v1", tmp_path / "out")
    before = contents(tmp_path)
    assert "pass --force" in command()[2]

    def fail(*arguments, **keywords):
        raise failure

    monkeypatch.setattr(place, name, fail)
    assert command("--force", "--method", "random")[:2] == (code, "")
    assert contents(tmp_path) == before
