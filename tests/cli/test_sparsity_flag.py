"""`--sparsity` and its benchmark, on tiny models inside the test process."""

import codecs
import json
import re
import sys

import pytest
import sparsity as benchmark
from tiny_models import CORPUS

import sluice
from sluice.cli import main


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparsity")
    (folder / "calib.txt").write_bytes(codecs.BOM_UTF8 + CORPUS.replace("\n", "\r\n\r\n").encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLUICE_CACHE", str(folder))
        yield folder / "calib.txt"


@pytest.fixture
def run(capsys, tiny_model, text):
    """Gives the JSON, unless the command fails, and standard error."""

    def run(*arguments, variant="llama", calibrated=True, code=0):
        model = "-m", tiny_model(variant), "--device", "cpu", *("--calib-data", text) * calibrated
        assert main(list(map(str, (*arguments, *model, "--json")))) == code
        out, err = capsys.readouterr()
        return None if code else json.loads(out), err

    return run


def test_generate_answers_as_the_engine_does_and_shows_the_profile(run, tiny_model, text):
    answer, notes = run(
        "generate", "Hello", "--raw", "-v", "--temp", 0, "--max-tokens", 8, "--sparsity", 0.75
    )
    with sluice.Engine(tiny_model("llama"), sparsity=0.75, calib_data=text, device="cpu") as engine:
        assert answer["text"] == engine.generate("Hello", temperature=0, max_tokens=8)
        last = engine.sparsity.layers[-1]
    assert "Skipping 75.0% of neurons" in notes
    assert re.search(rf"layer 1 +{last.concentration:.1%} +{last.captured:.1%} +{last.recall:.1%}\n", notes)


def test_perplexity_goes_through_the_sparse_blocks_and_its_base_does_not(run, tiny_model, text):
    scoring = "perplexity", text, "-c", 128, "--base", tiny_model("llama"), "--sparsity"
    less, more = (run(*scoring, share)[0] for share in (0.25, 0.75))
    assert less["base_perplexity"] == more["base_perplexity"]
    assert 0 < 3 * less["kl_divergence"] < more["kl_divergence"]


def test_plan_counts_the_neurons_that_are_read_and_needs_no_text(run):
    def speed(*flags):
        plan = run("plan", "--gpu", "none", "--ram", "8G", *flags, variant="llama3", calibrated=False)[0]
        return plan["estimate"]["decode_tok_s"]

    assert speed() < speed("--sparsity", 0.25) < speed("--sparsity", 0.75)


def test_refusals(run):
    assert "sparsity is 50" in run("generate", "Hi", "--sparsity", 50, code=2)[1]
    assert "--calib-data" in run("generate", "Hi", "--sparsity", 0.5, calibrated=False, code=2)[1]
    for command in ("bench", "plan"):
        assert "experts in every layer" in run(command, "--sparsity", 0.5, variant="mixtral", code=2)[1]


def test_the_benchmark_has_a_row_for_each_sparsity(tiny_model, text, monkeypatch, capsys):
    def output(*arguments):
        shared = "--sparsity", 0.5, "--repeats", 1, "--device", "cpu", "--threads", 1
        monkeypatch.setattr(sys, "argv", list(map(str, ("sparsity.py", *arguments, *shared))))
        benchmark.main()
        return capsys.readouterr().out

    monkeypatch.setattr(benchmark, "MAX_BLOCKS", 2)
    block = output("block", "--hidden", 256, "--width", 512)
    assert re.findall(r"sparsity (\S+): +\S+ us a block", block) == ["0.000", "0.500"]
    curve = output("curve", "-m", tiny_model("llama"), "--calib-data", text, "--text", text)
    dense, sparse = (line.strip("| ").split(" | ") for line in curve.splitlines()[2:])
    assert (dense[0], sparse[0]) == ("0", "0.5") and dense[1] != sparse[1] and all(sparse)
