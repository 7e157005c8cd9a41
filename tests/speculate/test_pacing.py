"""The controller in the real loop, beside an imagined card whose steps advance an imagined clock.

A small model's step is hardly longer than its launch, so a change of size costs as much as a step does.
"""

from dataclasses import replace

import pytest
from drafting import FEW_TOKENS, PROMPT, answer, dflash_for, speculator_of
from engines import GREEDY, finished, in_each_mode, paused

from sluice.speculate.costs import StepCosts

# These costs are in units of a plain step on the card.
PLAIN_LAUNCH, TREE_LAUNCH, START_UP = 0.55, 1.4, 0.4
TOKENS = 150

# Lookup is never right under the first options, and always right under the second.
USELESS, GOOD = {"presence_penalty": 100}, {"logit_bias": {11: 100}}


def tree_cost(rows):
    return 1.35 + rows / 64


COSTS = StepCosts([0.0] * 65, list(map(tree_cost, range(65))), switch=2 * PLAIN_LAUNCH)


class Card:
    """Runs the steps in turn. One that finds the card idle first has to start up."""

    def __init__(self, runner):
        self.now = self._free_at = 0.0
        self.tree_sizes = []
        launch, launch_trees = runner.launch, runner.launch_trees

        def trees(step, size, *arguments, **keywords):
            self.tree_sizes.append(size)
            launched = launch_trees(step, size, *arguments, **keywords)
            return self._queue(launched, TREE_LAUNCH, tree_cost(len(step.spans) * size))

        runner.launch = lambda *arguments, **keywords: self._queue(
            launch(*arguments, **keywords), PLAIN_LAUNCH, 1
        )
        runner.launch_trees = trees

    def _queue(self, launch, host_cost, cost):
        self.now += host_cost
        self._free_at = done_at = max(self._free_at, self.now + START_UP) + cost

        def wait():
            self.now = max(self.now, done_at)

        return replace(launch, wait=wait)


def speed(engine, streams, options):
    """Return a stream's tokens in the time of a plain step."""
    speculator_of(engine).go_by(COSTS)
    card = Card(speculator_of(engine).runner)
    with paused(engine):
        batch = engine.stream_batch([[1, 2]] * streams, max_tokens=TOKENS, **GREEDY, **options)
    assert [len(finished(each).token_ids) for each in batch] == [TOKENS] * streams
    return TOKENS / card.now


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize(
    ("kind", "options", "least"), [("lookup", USELESS, 0.99), ("dflash", USELESS, 0.97), ("lookup", GOOD, 3)]
)
def test_a_draft_is_used_only_if_it_is_good(load, tiny_pair, streams, kind, options, least):
    draft = dflash_for(tiny_pair, "llama3")[0] if kind == "dflash" else kind
    assert speed(load("cpu-overlapped", draft=draft, cache_tokens=4096), streams, options) > least


@in_each_mode
def test_a_request_gets_the_same_steps_whatever_came_before(load, tiny_pair, mode):
    engine = load(mode, "qwen3_5", draft=[dflash_for(tiny_pair, "qwen3_5")[0], "lookup"], max_batch=3)
    runner, steps = speculator_of(engine).runner, []
    launch_trees = runner.launch_trees

    def watched(step, size, *arguments, **keywords):
        steps.append(
            (len(speculator_of(engine)._controller._prospects[step.spans[0].slot].repeats._text), size)
        )
        return launch_trees(step, size, *arguments, **keywords)

    def run():
        steps.clear()
        options = FEW_TOKENS | {"temperature": 1.5, "seed": 3, "logprobs": 1, "reuse_prefix": False}
        return answer(engine, PROMPT, max_tokens=80, **options).logprobs, list(steps)

    runner.launch_trees = watched
    first = run()
    assert len(first[1]) > 3
    for options in (GOOD, USELESS):
        for each in engine.stream_batch([[1, 2]] * 2, max_tokens=30, **GREEDY, **options):
            each.wait()
        assert run() == first
