"""The costs of speculative steps are measured once for a model, and then read from the cache."""

import json
from dataclasses import asdict

import engines
import pytest
from drafting import FEW_TOKENS, PROMPT, answer, dflash_for, speculator_of
from engines import GREEDY, assert_follows, on_each_device

from sluice.speculate import timing
from sluice.speculate.costs import StepCosts, stored_costs
from sluice.speculate.tree_runner import TreeRunner

COSTS = StepCosts([0.5] * 65, [1 + rows / 10 for rows in range(65)], 1e-5, 1e-6, 0.1)


@pytest.fixture(autouse=True)
def measuring(tmp_path, monkeypatch):
    """Only the costs get a new folder, since a card would compile every kernel again."""
    monkeypatch.setattr("sluice.speculate.costs.cache_folder", tmp_path.joinpath)
    monkeypatch.setattr("sluice.engine.step_costs.MIN_CONTEXT", timing.MIN_CONTEXT)
    monkeypatch.setattr(timing, "MAX_ROUNDS", 1)


def costs_of(engine):
    return speculator_of(engine)._controller._costs


@on_each_device
@pytest.mark.parametrize(("variant", "drafted"), [("gemma4", False), ("qwen3_5", True)])
def test_only_a_first_start_measures_and_that_leaves_no_trace(
    tiny_pair, monkeypatch, device, variant, drafted
):
    (folder, oracle), sizes, launch_trees = tiny_pair(variant), [], TreeRunner.launch_trees

    def watched(runner, step, size, *arguments, **keywords):
        launch = launch_trees(runner, step, size, *arguments, **keywords)
        launch.wait()
        sizes.append((size, int(runner.workspace.step(runner._roots(1), 0, 0).spans[0, 1])))
        return launch

    settings = {"draft": dflash_for(tiny_pair, variant)[0] if drafted else "lookup", "context": 512}
    with monkeypatch.context() as patch:
        patch.setattr(TreeRunner, "launch_trees", watched)
        patch.setattr(timing, "MIN_DEEP", 256)
        first = engines.load(folder, device, **settings)
    with first:
        assert len(sizes) > 3 and all(size == rows for size, rows in sizes if size <= 16)
        assert_follows(oracle, PROMPT, answer(first, PROMPT, max_tokens=12, **GREEDY).token_ids)
        measured = costs_of(first)
    monkeypatch.setattr(timing, "MIN_DEEP", 256)
    monkeypatch.setattr(timing.StepTimer, "measure", lambda timer: COSTS)
    with engines.load(folder, device, **settings) as second:
        assert costs_of(second) == measured
    if device == "cpu":
        with engines.load(folder, device, quant="q8_0", **settings) as other:
            assert costs_of(other) == COSTS


def test_a_fixed_budget_measures_nothing(load, tmp_path):
    assert answer(load("cpu", draft="lookup", tree_budget=3), PROMPT, max_tokens=9, **FEW_TOKENS).steps < 9
    assert not (tmp_path / "step-costs").exists()


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"drafting": 1}', {"verifying": [0] * 65}, {"drafting": []}, {"switch": "x"}]
)
def test_a_damaged_file_is_measured_again(tmp_path, damage):
    stored_costs("model", lambda: StepCosts([0.0] * 65, [1.0] * 65))
    (path,) = tmp_path.glob("step-costs/*.json")
    path.write_text(damage if isinstance(damage, str) else json.dumps(asdict(COSTS) | damage))
    assert stored_costs("model", lambda: COSTS) == stored_costs("model", pytest.fail) == COSTS


def test_a_folder_that_cannot_be_written_gets_a_note(tmp_path):
    (tmp_path / "step-costs").touch()
    with pytest.warns(RuntimeWarning, match="cannot be saved .* set SLUICE_CACHE"):
        assert stored_costs("model", lambda: COSTS) == COSTS
