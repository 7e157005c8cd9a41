"""KV pages and recurrent states that leave a card for RAM give the same tokens as those that never moved."""

import random
import threading

import drivers
import engines
import pytest
from backends import needs_gpu
from drafting import dflash_for
from engines import GREEDY, finished, paused, random_tokens

import sluice
from sluice.cache import storage
from sluice.cache.disk_prefixes import DiskPrefixes
from sluice.kernels.backend import Backend

FAMILIES = ["llama3", "qwen3_5", "deepseek_v3", "sliding"]
CUDA = pytest.param("cuda", marks=needs_gpu)
idle_modes = pytest.mark.parametrize("mode", ["cpu-overlapped", CUDA])
live_modes = pytest.mark.parametrize("mode", ["cpu-reference", CUDA])  # the CPU's kernels have no overflow
SMALL = {"context": 512, "cache_tokens": 320}


@pytest.fixture
def on_card(load, monkeypatch):
    """Any back end passes for a card, and so gets RAM beside it."""
    monkeypatch.setattr(Backend, "device_capacity", lambda self: 1 << 30)
    return load


def answer(engine, prompt, count=6, **options):
    return finished(engine.stream(prompt, max_tokens=count, **GREEDY, **options))


def scored(generation):
    return [(entry.token_id, entry.logprob) for entry in generation.logprobs]


@idle_modes
@pytest.mark.parametrize("kv_quant", ["f16", "q4"])
@pytest.mark.parametrize("variant", FAMILIES)
def test_idle_conversations_come_back_from_ram(on_card, mode, variant, kv_quant):
    def converse(engine):
        prompts, turns = [random_tokens(150 + 10 * seed, seed) for seed in range(5)], []
        for _ in range(2):
            turns = [answer(engine, prompt, logprobs=0) for prompt in prompts]
            prompts = [prompt + turn.token_ids + [5, 6] for prompt, turn in zip(prompts, turns, strict=True)]
        return [(turn.cached_tokens, scored(turn)) for turn in turns]

    small = on_card(mode, variant, context=256, max_batch=1, kv_quant=kv_quant)
    roomy = on_card(mode, variant, context=256, cache_tokens=4096, kv_quant=kv_quant)
    turns = converse(small)
    assert turns == converse(roomy) and min(cached for cached, _ in turns) > 150
    assert small.status().restored_pages >= 10 and not roomy.status().spilled_pages
    assert bool(small.status().ram_states) == (variant == "qwen3_5")


@idle_modes
def test_without_ram_for_it_a_prefix_is_computed_again(on_card, mode):
    engine, prompts = (
        on_card(mode, context=256, cache_ram=0),
        [random_tokens(200, seed) for seed in (0, 1, 0)],
    )
    assert [answer(engine, prompt).cached_tokens for prompt in prompts] == [0, 0, 0]
    assert "KV cache" not in engine._loaded.plan.host_parts


@idle_modes
def test_full_ram_drops_the_oldest_prefix(on_card, mode):
    page_bytes = on_card(mode, context=256)._loaded.plan.dry_run.page_bytes
    engine = on_card(mode, context=256, cache_ram=f"{9 * page_bytes / 1024}k")
    for seed in range(4):
        answer(engine, random_tokens(240, seed))
    assert [answer(engine, random_tokens(240, seed)).cached_tokens for seed in (3, 2, 0)] == [239, 239, 0]


@idle_modes
@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
@pytest.mark.parametrize("reuse", [True, False])
def test_a_preempted_request_is_not_computed_again(on_card, tiny_pair, mode, variant, reuse):
    engine, prompts = (
        on_card(mode, variant, context=256, max_batch=4),
        [random_tokens(40, s) for s in range(4)],
    )
    steps = engines.watch_steps(engine)
    with paused(engine):
        generations = engine.stream_batch(prompts, max_tokens=150, reuse_prefix=reuse, **GREEDY)
    for prompt, generation in zip(prompts, generations, strict=True):
        tokens = finished(generation).token_ids
        engines.assert_follows(tiny_pair(variant)[1], prompt, tokens)
        assert generation.cached_tokens == 0
        if mode != "cuda":  # a card rounds by the batch's size
            assert tokens == answer(on_card(mode, variant), prompt, 150).token_ids
    assert engine.status().preemptions and engine.status().restored_pages
    assert sum(step.rows for step in steps) <= 4 * (40 + 149)


@idle_modes
def test_cancelling_a_swapped_out_request_frees_it(on_card, mode):
    engine = on_card(mode, "qwen3_5", context=256, max_batch=4)
    swapped = engines.scheduler_of(engine)._memory._swapped
    with paused(engine):
        generations = engine.stream_batch([random_tokens(40, s) for s in range(4)], max_tokens=200, **GREEDY)
        generations[0].notify(lambda: [each.cancel() for each in generations if swapped])
    assert {finished(each).finish_reason for each in generations} == {"cancelled"}
    assert engine._loaded.loop.call(lambda _: engines.scheduler_of(engine)._memory.held()) == (0, 0)


@live_modes
@pytest.mark.parametrize(
    ("variant", "kv_quant"), [("llama3", "q8"), ("mistral", "f16"), ("deepseek_v3", "f16")]
)
def test_a_context_larger_than_the_card_runs_on(on_card, mode, variant, kv_quant):
    small, whole = (on_card(mode, variant, kv_quant=kv_quant, **each) for each in (SMALL, {"context": 512}))
    engines.limit_chunks(whole, small._loaded.plan.chunk_tokens)
    for prompt in (random_tokens(440), random_tokens(100, 1), random_tokens(440) + random_tokens(30)):
        got, want = (answer(engine, prompt, 12, logprobs=0) for engine in (small, whole))
        assert (got.cached_tokens, scored(got)) == (want.cached_tokens, scored(want))
    assert got.cached_tokens == 440 and small.status().ram_pages >= 3


@live_modes
@pytest.mark.parametrize("draft", [None, "lookup"])
@pytest.mark.parametrize("pinned_pages", [0, 2])
def test_ram_for_a_long_context_is_taken_as_needed_and_may_be_unpinned(
    on_card, monkeypatch, mode, pinned_pages, draft
):
    monkeypatch.setattr(storage, "SEGMENT_BYTES", 1)
    settings = {"draft": draft, "tree_budget": draft and 3}
    whole = on_card(mode, context=512, **settings)
    allocations = drivers.limit_allocations(monkeypatch, mode, pinned_pages)
    small = on_card(mode, **SMALL, **settings)
    engines.limit_chunks(whole, small._loaded.plan.chunk_tokens)
    answer(small, random_tokens(20, 1), reuse_prefix=False)
    assert not allocations
    with pytest.warns(RuntimeWarning, match="pins no more RAM"):
        got, want = (answer(engine, random_tokens(490), 12, logprobs=0) for engine in (small, whole))
    assert scored(got) == scored(want) and len(allocations) == pinned_pages
    (in_ram,) = engines.scheduler_of(small)._memory.cache.pool._storage._readers
    assert small.status().ram_pages and not small._loaded.loop.call(lambda _: in_ram.in_use)


@pytest.mark.parametrize("mode", ["cpu-reference", CUDA, pytest.param("cuda-turing", marks=needs_gpu)])
@pytest.mark.parametrize(("kind", "budget"), [("dflash", 7), ("model", 3), ("model", None)])
def test_drafts_run_over_pages_in_ram(on_card, tiny_pair, mode, kind, budget):
    folder = tiny_pair("qwen3_5")[0]
    draft = dflash_for(tiny_pair, "qwen3_5")[0] if kind == "dflash" else folder
    settings = {"context": 512, "draft": draft, "tree_budget": budget}
    small, whole = (
        on_card(mode, "qwen3_5", cache_tokens=128, **settings),
        on_card(mode, "qwen3_5", **settings),
    )
    engines.limit_chunks(whole, small._loaded.plan.chunk_tokens)
    got, want = (answer(engine, random_tokens(375), 20) for engine in (small, whole))
    assert small.status().spilled_pages >= 2
    if budget:
        assert (got.token_ids, got.steps) == (want.token_ids, want.steps)
    else:
        engines.assert_follows(tiny_pair("qwen3_5")[1], random_tokens(375), got.token_ids)


@live_modes
@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_long_and_short_requests_take_turns_in_little_ram(on_card, tiny_pair, mode, variant):
    dry_run, choose = on_card(mode, variant, context=512)._loaded.plan.dry_run, random.Random(0)
    ram = f"{(8 * dry_run.page_bytes + 4 * dry_run.state_bytes) / 1024}k"
    tokens = 128 if dry_run.state_bytes else 320
    engine = on_card(mode, variant, context=512, cache_tokens=tokens, cache_ram=ram, max_batch=3)
    prompts = [
        random_tokens(440, choose.randrange(2))[: choose.choice([60, 126, 318, 380, 440])] for _ in range(9)
    ]
    for prompt, generation in zip(prompts, engine.stream_batch(prompts, max_tokens=8, **GREEDY), strict=True):
        engines.assert_follows(tiny_pair(variant)[1], prompt, finished(generation).token_ids)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache_tokens": 256}, "cache_tokens is 256; give at least 320"),
        ({"cache_ram": 0}, r"the rest of the context needs \d+ MiB of RAM; raise cache_ram"),
    ],
)
def test_an_overflow_that_cannot_work_is_refused(on_card, settings, message):
    with pytest.raises(sluice.InputError, match=message):
        on_card("cpu-reference", **SMALL | settings)


@idle_modes
@pytest.mark.parametrize("variant", ["mistral", "sliding", "qwen3_5"])
def test_a_prefix_is_saved_to_disk_from_ram_too(on_card, tiny_pair, tmp_path, monkeypatch, mode, variant):
    settings = {"context": 256, "max_batch": 1, "prompt_cache": tmp_path}
    first, second = (on_card(mode, variant, **settings) for _ in range(2))
    prompts, released, save = (
        [random_tokens(200, seed) for seed in range(5)],
        threading.Event(),
        DiskPrefixes.save,
    )
    monkeypatch.setattr(
        DiskPrefixes, "save", lambda *given, **named: released.wait() and save(*given, **named)
    )
    for prompt in prompts:
        answer(first, prompt)
    assert first.status().ram_pages
    released.set()
    engines.await_saved(first)
    again = answer(second, prompts[0])
    assert again.cached_tokens >= 192
    engines.assert_follows(tiny_pair(variant)[1], prompts[0], again.token_ids)


@live_modes
@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_a_context_larger_than_the_card_resumes_from_disk(on_card, tmp_path, mode, variant):
    small = SMALL | {"prompt_cache": tmp_path} | ({"cache_tokens": 128} if variant == "qwen3_5" else {})
    first, second = (on_card(mode, variant, **small) for _ in range(2))
    prompt = random_tokens(440)
    prompt += [*answer(first, prompt).token_ids, 5, 6]
    engines.await_saved(first)
    got, want = (answer(engine, prompt, logprobs=0) for engine in (second, first))
    assert got.cached_tokens >= 440 and second.status().ram_pages >= 2
    assert (got.cached_tokens, scored(got)) == (want.cached_tokens, scored(want))
