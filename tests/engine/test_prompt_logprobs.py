"""A prompt's log-probabilities are transformers', however its tokens come to be computed."""

import math

import engines
import pytest
import torch
from drafting import dflash_for, with_mtp
from engines import (
    GREEDY,
    assert_follows,
    await_saved,
    finished,
    in_each_mode,
    limit_chunks,
    on_each_device,
    paused,
    random_tokens,
    scheduler_of,
    watch_steps,
)
from parity import logits_of

import sluice

PROMPT = random_tokens(210)


def assert_scored(oracle, prompt, answer, top=2, atol=0.08):
    first, *rest = finished(answer).prompt_logprobs
    assert (first.token_id, math.isnan(first.logprob), first.top) == (prompt[0], True, ())
    assert [entry.token_id for entry in rest] == prompt[1:]
    rows = logits_of(oracle, prompt).log_softmax(-1)[:-1]
    ids = torch.tensor([[each.token_id for each in (entry, *entry.top)] for entry in rest])
    values = torch.tensor([[each.logprob for each in (entry, *entry.top)] for entry in rest])
    torch.testing.assert_close(values, rows.gather(1, ids), atol=atol, rtol=0)
    torch.testing.assert_close(values[:, 1:], rows.topk(top).values, atol=atol, rtol=0)


@in_each_mode
@pytest.mark.parametrize("variant", ["llama3", "sliding", "qwen3_5", "gemma4"])
def test_a_cached_prompt_is_still_scored_and_serves_others(load, tiny_pair, mode, variant):
    engine, oracle = load(mode, variant), tiny_pair(variant)[1]
    limit_chunks(engine, 80)
    for count in (0, 3, 0):
        with paused(engine):
            other = engine.stream(random_tokens(5), max_tokens=8, logprobs=1, **GREEDY)
            answer = engine.stream(PROMPT, max_tokens=count, prompt_logprobs=2, **GREEDY)
        assert_scored(oracle, PROMPT, answer, atol=0.15 if variant == "gemma4" else 0.08)
        assert (answer.cached_tokens, len(answer.token_ids), answer.finish_reason) == (0, count, "length")
        assert_follows(oracle, random_tokens(5), finished(other).token_ids)
        plain = finished(engine.stream([*PROMPT, 7], max_tokens=3, **GREEDY))
        assert plain.cached_tokens >= len(PROMPT) - 1 and not plain.prompt_logprobs
        assert_follows(oracle, [*PROMPT, 7], plain.token_ids)


@on_each_device
def test_the_disk_cache_skips_no_score(load, oracle, tmp_path, device):
    first, second = (load(device, prompt_cache=tmp_path) for _ in range(2))
    finished(first.stream(PROMPT, max_tokens=0, prompt_logprobs=0))
    await_saved(first)
    assert_scored(oracle, PROMPT, second.stream(PROMPT, max_tokens=0, prompt_logprobs=2, keep_prefix=False))
    assert finished(second.stream(PROMPT, max_tokens=1)).cached_tokens > 128


@in_each_mode
@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
@pytest.mark.parametrize("reuse_prefix", [True, False])
def test_a_preempted_prompt_keeps_its_scores(load, tiny_pair, mode, variant, reuse_prefix):
    engine = load(mode, variant)
    scheduler, at = scheduler_of(engine), [100, 180]
    limit_chunks(engine, 48)
    schedule = scheduler.schedule

    def preempting(*, step_in_flight):
        if at and scheduler.running and scheduler.running[0].state.kv.length >= at[0]:
            scheduler._preempt(scheduler.running[0])
            del at[0]
        return schedule(step_in_flight=step_in_flight)

    scheduler.schedule = preempting
    answer = engine.stream(PROMPT, max_tokens=2, prompt_logprobs=2, reuse_prefix=reuse_prefix, **GREEDY)
    assert_scored(tiny_pair(variant)[1], PROMPT, answer)
    is_kept = reuse_prefix or mode == "cuda"  # A card swaps a preempted request out.
    assert not at and (engine.status().prefill_tokens == len(PROMPT)) == is_kept


@in_each_mode
@pytest.mark.parametrize("kind", ["dflash", "mtp"])
def test_a_draft_changes_no_score(tiny_pair, mode, kind):
    model, oracle = tiny_pair("qwen3_5")
    model = with_mtp(tiny_pair, "qwen3_5")[0] if kind == "mtp" else model
    draft = dflash_for(tiny_pair, "qwen3_5")[0] if kind == "dflash" else kind
    with engines.load(model, mode, draft=draft, tree_budget=3) as engine:
        limit_chunks(engine, 80)
        assert_scored(oracle, PROMPT, engine.stream(PROMPT, max_tokens=0, prompt_logprobs=2))
        answer = engine.stream(PROMPT, max_tokens=9, prompt_logprobs=2, **GREEDY)
        assert_scored(oracle, PROMPT, answer)
        assert_follows(oracle, PROMPT, answer.token_ids)


def test_other_answers_go_on_while_a_long_prompt_is_scored(load):
    engine = load("cpu")
    limit_chunks(engine, 256)
    steps, other = watch_steps(engine), engine.stream([1], max_tokens=900, **GREEDY)
    next(other)
    finished(engine.stream(random_tokens(600), max_tokens=0, prompt_logprobs=20))
    chunks = [step for step in steps if step.rows > 1]
    assert len(chunks) >= 9 and all(step.outputs == 1 and step.rows <= 65 for step in chunks)


def test_limits(load, oracle):
    engine = load("cpu", context=64)
    assert_scored(oracle, PROMPT[:64], engine.stream(PROMPT[:64], max_tokens=0, prompt_logprobs=2))
    assert len(finished(engine.stream([5], max_tokens=0, prompt_logprobs=0)).prompt_logprobs) == 1
    with pytest.raises(sluice.ContextError):
        engine.stream(PROMPT[:64], max_tokens=1, prompt_logprobs=0)
    for options, words in [
        ({"prompt_logprobs": 21}, "is 21"),
        ({"prompt_logprobs": 0, "keep": 0.5}, "compre"),
    ]:
        with pytest.raises(sluice.InputError, match=words):
            engine.stream("a", **options)


def test_damaged_weights_give_an_error_and_no_score(load, monkeypatch):
    engine = load("cpu")
    runner = engine._loaded.loop._runner
    project = runner._project
    monkeypatch.setattr(runner, "_project", lambda hidden: project(hidden).fill_(math.nan))
    with pytest.raises(sluice.ModelError, match="damaged"):
        engine.generate(PROMPT, max_tokens=0, prompt_logprobs=0)
