"""`sluice train-draft` from end to end, on a clock that moves only with the work."""

import json
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from engines import GREEDY, assert_follows, load, random_tokens
from filelock import lock_descriptor
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny_models import CORPUS

from sluice.cli import main
from sluice.commands.train import capacity, clock, run
from sluice.commands.train.trainer import Trainer

WORDS = CORPUS.split()
PROMPTS = [" ".join(WORDS[start : start + 3]) for start in range(22)]
SMALL = ["--layers", "1", "--block-size", "4", "--max-tokens", "6", "-c", "64", "--threads", "1"]


def use_a_clock_of_steps(patch):
    """Makes a step take 10 s and a poll of the answers 1 ms. Returns a dict of actions to run, by step."""
    time, after_step = SimpleNamespace(now=0.0), {}
    real_sleep, real_step = run.time.sleep, Trainer.step

    def sleep(seconds):
        time.now += 0.001
        real_sleep(0.002)

    def step(trainer, indices, number, factor):
        real_step(trainer, indices, number, factor)
        time.now += 10
        after_step.pop(number, lambda: None)()

    time.monotonic, time.sleep = lambda: time.now, sleep
    patch.setattr(run, "time", time)
    patch.setattr(clock, "time", time)
    patch.setattr(Trainer, "step", step)
    patch.setitem(capacity.STEP_ROWS, "cpu", (256,))
    return after_step


@pytest.fixture
def after_step(monkeypatch):
    return use_a_clock_of_steps(monkeypatch)


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    """Training notes its draft's folder in the cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLUICE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def command(tiny_model, tmp_path_factory):
    prompts = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    prompts.write_text("\n".join([*PROMPTS, CORPUS.replace("\n", " ")]), encoding="utf-8")

    def command(folder, *flags, model=None):
        given = ["-m", model or tiny_model("llama"), "-o", folder, "--prompts", prompts, "--device", "cpu"]
        return main(["train-draft", *map(str, given), *SMALL, "--minutes", "1", *map(str, flags)])

    return command


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    with pytest.MonkeyPatch.context() as patch:
        use_a_clock_of_steps(patch)
        assert command(folder) == 0
    return folder


@pytest.fixture
def trained(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "draft")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def summary(capsys):
    return json.loads(capsys.readouterr().out)


def test_auto_finds_the_draft_of_these_weights(command, finished, tiny_model, tmp_path):
    def chosen(model, **settings):
        with load(model, "cpu", draft="auto", **settings) as engine:
            return engine.draft.removesuffix(" and lookup")

    assert chosen(tiny_model("llama")) == str(finished)
    moved = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    folder = shutil.copytree(finished, tmp_path / "first")
    assert command(folder) == 0
    assert chosen(moved) == chosen(moved, quant="q8_0") == str(folder)
    assert chosen(tiny_model("llama3")) == "lookup"
    path = folder / "training/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fingerprint": "another model's"}))
    assert chosen(moved) == "lookup"
    shutil.rmtree(folder / "training")
    assert chosen(moved) == str(folder)
    shutil.rmtree(folder)
    assert chosen(moved) == "lookup"


def test_the_answers_are_the_targets_greedy_ones(finished, tiny_pair):
    saved = load_file(finished / "training" / "answers.safetensors")
    sequences = saved["tokens"].long().split(saved["lengths"].tolist())
    assert len(sequences) == len(PROMPTS)
    for tokens, prompt in zip(sequences, saved["prompts"], strict=True):
        logits = tiny_pair("llama")[1](tokens[None]).logits[0, prompt - 1 : -1]
        assert (logits.amax(-1) - logits.gather(1, tokens[prompt:, None])[:, 0]).max() < 0.2


def test_a_finished_run_only_reports_and_more_minutes_train_on(command, trained, after_step, capsys):
    before = contents(trained)
    assert command(trained, "--json") == 0
    first = summary(capsys)
    assert contents(trained) == before
    weights = load_file(trained / "model.safetensors")
    assert {tensor.dtype for tensor in weights.values()} == {torch.bfloat16}
    assert first["parameters"] == sum(tensor.numel() for tensor in weights.values())
    assert (first["answers"], first["steps"], len(first["accuracy_by_depth"])) == (len(PROMPTS), 5, 3)
    assert 50 < sum(first["seconds"].values()) <= 60

    assert command(trained, "--minutes", 3, "--json") == 0
    second = summary(capsys)
    assert (second["answers"], second["steps"]) == (len(PROMPTS), 17)
    assert 170 < sum(second["seconds"].values()) <= 180 and second["loss"] < first["loss"]
    assert not load_file(trained / "model.safetensors")["fc.weight"].equal(weights["fc.weight"])
    assert (trained / "config.json").read_bytes() == before[trained / "config.json"]


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_saves_and_the_next_run_has_the_same_state(command, tmp_path, after_step, capsys, monkeypatch):
    after_step[2] = lambda: signal.raise_signal(signal.SIGINT)
    assert command(tmp_path) == 130
    assert "Skipped 1 prompts too long" in capsys.readouterr().err
    assert (tmp_path / "model.safetensors").exists()
    saved, step, resumed = load_file(tmp_path / "training" / "state.safetensors"), Trainer.step, {}

    def watch(trainer, indices, number, factor):
        state = trainer._network.state_dict() | trainer._optimizer.state
        resumed[number] = all(tensor.equal(saved[name]) for name, tensor in state.items())
        step(trainer, indices, number, factor)

    monkeypatch.setattr(Trainer, "step", watch)
    assert command(tmp_path) == 0
    assert resumed == {3: True, 4: False, 5: False}
    assert "5 steps" in capsys.readouterr().out


def test_running_out_of_memory_keeps_the_last_save(command, trained, after_step, capsys):
    def exhaust():
        raise torch.OutOfMemoryError("CUDA out of memory")

    after_step[13] = exhaust
    assert command(trained, "--minutes", 9) == 1
    assert "error: memory ran out" in capsys.readouterr().err
    with safe_open(trained / "training" / "state.safetensors", "pt") as file:
        assert json.loads(file.metadata()["facts"])["record"]["steps"] == 11  # a minute into this run


def test_a_folder_of_something_else_is_refused_and_untouched(command, trained, tiny_model, tmp_path, capsys):
    def refusal(folder, *flags, **model):
        before = contents(tmp_path)
        assert command(folder, "--minutes", 5, *flags, **model) == 2
        assert contents(tmp_path) == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    tuned = shutil.copytree(tiny_model("llama"), tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"] *= 1.01
    save_file({name: tensor.clone() for name, tensor in weights.items()}, tuned / "model.safetensors")
    assert "another model" in refusal(trained, model=tuned)
    assert "give --layers 1 --block-size 4 --context 64" in refusal(trained, "--layers", 2)
    assert "holds a model" in refusal(tuned)
    assert "holds files" in refusal(tmp_path)
    assert "is a file" in refusal(trained / "config.json")
    descriptor = os.open(trained, os.O_RDONLY)
    lock_descriptor(descriptor)
    assert "another run" in refusal(trained)
    os.close(descriptor)
    (trained / "training" / "state.safetensors").write_bytes(b"\x80\x04 a pickle")
    assert "state.safetensors is damaged" in refusal(trained)
    (trained / "training" / "run.json").write_text('{"format": 2}')
    assert "format 2" in refusal(trained)
    (trained / "training" / "run.json").write_text("[")
    assert "run.json is damaged" in refusal(trained)


@pytest.mark.parametrize(
    "flags", ["--minutes 0", "--minutes nan", "--layers 0", "--block-size 1", "--seed -1", "--prompts none"]
)
def test_a_bad_flag_is_named_before_anything_is_written(command, tmp_path, capsys, flags):
    assert command(tmp_path / "draft", *flags.split()) == 2
    assert flags.split()[flags.endswith("none")] in capsys.readouterr().err
    assert not (tmp_path / "draft").exists()


def test_help_does_not_import_torch():
    script = (
        "import sys, sluice.cli as c; c.main(['train-draft', '--help']); sys.exit('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "--minutes" in result.stdout


@pytest.mark.parametrize("variant", ["gemma4", "gpt_oss"])
def test_a_draft_trains_for_other_kinds_of_layer_and_changes_no_answer(
    command, tiny_pair, tmp_path, after_step, variant
):
    (folder, oracle), prompt = tiny_pair(variant), random_tokens(9)
    assert command(tmp_path / "draft", model=folder) == 0
    with load(folder, "cpu", draft=tmp_path / "draft") as engine:
        answer = engine.stream(prompt, max_tokens=12, **GREEDY)
        answer.wait()
    assert_follows(oracle, prompt, answer.token_ids)
