"""Sliding layers reuse the pages that their windows have passed, and no answer changes."""

import math
from dataclasses import replace

import engines
import pytest
import tiny_models
import torch
from engines import GREEDY, assert_follows, finished, paused, random_tokens, scheduler_of
from parity import agrees, alter_checkpoints, logits_of
from plans import plan_model

from sluice.kernels.backend import Backend
from sluice.kernels.step import PAGE_TOKENS
from sluice.planner import cache_plan, plan
from sluice.quant import views

LONG = random_tokens(900)


@pytest.fixture(params=["mistral", "sliding", "gemma4"])
def pair(request, tiny_pair):
    """All of the first model's layers slide, and some of the others'. The last one's layers share KV."""
    return tiny_pair(request.param)


@pytest.fixture
def tight(pair, monkeypatch):
    """Loads the model with room for `windows` windows and short steps. Its pages start out as NaN."""
    loaded = []

    def tight(mode, windows=1, model=pair[0], **settings):
        sized = cache_plan.CachePlanner.sized
        monkeypatch.setattr(
            cache_plan.CachePlanner,
            "sized",
            lambda self, tokens, slots, _, rows: sized(self, tokens, slots, windows, rows),
        )
        monkeypatch.setattr(plan._Planner, "_with_longest_chunk", lambda self, sizes, *_: sizes)
        loaded.append(engine := engines.load(model, mode, **settings))
        for cache in engine._loaded.loop._runner._space.caches.values():
            cache.data.fill_(0xFF)
        return engine

    yield tight
    for engine in loaded:
        with engine:
            engines.assert_nothing_leaked(engine)


def ask(engine, model, prompt, tokens=6, **options):
    answer = finished(engine.stream(prompt, max_tokens=tokens, **GREEDY, **options))
    assert_follows(model, prompt, answer.token_ids)
    return answer


@pytest.mark.parametrize("mode", [*engines.DEVICES, "cpu-reference"])
def test_a_sequence_runs_in_far_fewer_pages_than_it_has_tokens(tight, pair, mode):
    engine = tight(mode)
    (pages,) = engine._loaded.plan.cache.window_pages
    assert pages * PAGE_TOKENS < 0.75 * len(LONG)
    assert agrees(engine.logits(LONG), logits_of(pair[1], LONG))
    ask(engine, pair[1], LONG[:500], tokens=200)


@pytest.mark.parametrize("pair", ["sliding"], indirect=True)
def test_the_cuda_kernels_do_so_without_a_card(tight, pair):
    engine = tight("cpu-emulated", max_batch=1)
    assert agrees(engine.logits(LONG[:700]), logits_of(pair[1], LONG[:700]))
    ask(engine, pair[1], LONG[:40], tokens=3)


@engines.in_each_mode
@pytest.mark.parametrize("draft", [None, "lookup", "self", "model"])
def test_requests_share_a_pool_that_is_too_small_for_all(tight, pair, mode, draft):
    drafting = {"draft": pair[0] if draft == "model" else draft, "tree_budget": 7} if draft else {}
    engine = tight(mode, windows=2, cache_tokens=4096, context=1024, **drafting)
    prompts = [random_tokens(length, seed) for seed, length in enumerate((700, 30, 300, 520, 130, 64))]
    with paused(engine):
        answers = engine.stream_batch(prompts, max_tokens=150, **GREEDY)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_follows(pair[1], prompt, finished(answer).token_ids)
    assert engine._loaded.loop.call(lambda _: scheduler_of(engine)._memory.held()) == (0, 0)


@engines.in_each_mode
def test_a_prefix_resumes_only_where_its_window_is_still_there(tight, pair, mode):
    engine, model = tight(mode, cache_ram=0), pair[1]
    first = ask(engine, model, LONG)
    assert ask(engine, model, [*LONG, *first.token_ids, 5, 6]).cached_tokens >= len(LONG)
    assert ask(engine, model, [*LONG[:300], 7, 8]).cached_tokens < PAGE_TOKENS


@engines.in_each_mode
def test_with_room_to_spare_any_prefix_resumes(tight, pair, mode):
    engine = tight(mode, windows=8, cache_tokens=4096, context=1024)
    ask(engine, pair[1], LONG)
    assert ask(engine, pair[1], [*LONG[:300], 7, 8]).cached_tokens == 300


@engines.in_each_mode
def test_a_prompt_resumes_after_an_answer_that_is_longer_than_the_window(tight, pair, mode):
    """This is the next turn of a template that drops the reasoning."""
    engine = tight(mode, windows=2, cache_ram=0, cache_tokens=2048, context=1024)
    ask(engine, pair[1], LONG[:400], tokens=600)
    assert ask(engine, pair[1], [*LONG[:400], 7, 8]).cached_tokens >= 384


@engines.on_each_device
@pytest.mark.parametrize("pair", ["sliding"], indirect=True)
def test_layers_may_differ_in_their_heads_and_their_windows(tight, tmp_path, monkeypatch, device):
    """Layer 1 has one KV head in place of two equal ones, which transformers cannot state."""
    model = tiny_models.build("sliding", tmp_path, num_attention_heads=4, num_key_value_heads=2)
    attention = model.model.layers[1].self_attn
    for matrix in (
        attention.k_proj.weight,
        attention.v_proj.weight,
        attention.k_proj.bias,
        attention.v_proj.bias,
    ):
        matrix[32:] = matrix[:32]
    model.save_pretrained(tmp_path)

    def uneven(checkpoint):
        config, weights = checkpoint.config, dict(checkpoint.weights)
        for name in ("blk.1.attn_k.weight", "blk.1.attn_v.weight"):
            weights[name] = replace(weights[name], shape=(32, config.hidden_size))
            bias = name.replace("weight", "bias")
            weights[bias] = views.split(weights[bias], [32, 32])[0]
        changes = ({}, {"kv_heads": 1}, {"window": 200})
        layers = tuple(
            (replace(first, **change), second)
            for (first, second), change in zip(config.layers, changes, strict=True)
        )
        return replace(checkpoint, config=replace(config, layers=layers), weights=weights)

    def wider_window(_, arguments, keywords):
        seen = torch.ones(len(LONG), len(LONG), dtype=torch.bool).tril().triu(1 - 200)
        return arguments, keywords | {"attention_mask": torch.where(seen, 0, -math.inf)[None, None]}

    model.model.layers[2].self_attn.register_forward_pre_hook(wider_window, with_kwargs=True)
    alter_checkpoints(monkeypatch, uneven)
    engine = tight(device, model=tmp_path)
    assert len(engine._loaded.loop._runner._space.caches) == 3
    assert agrees(engine.logits(LONG), logits_of(model, LONG))


@pytest.mark.parametrize("device", engines.DEVICES)
@pytest.mark.parametrize("pair", ["gemma4"], indirect=True)
def test_most_of_a_prompt_skips_the_layers_that_share_kv(pair, device, monkeypatch):
    with engines.load(pair[0], device) as engine:
        runner, depths, prompt = engine._loaded.loop._runner, [], LONG[:280]
        recording = runner.recording
        monkeypatch.setattr(runner, "recording", lambda work: (depths.append(work.key), recording(work))[1])
        ask(engine, pair[1], prompt, tokens=2)
        (skipping, *_, layers, _), (last, *_, all_layers, _) = depths[:2]
        assert skipping >= 276 and last <= 4 and (layers, all_layers) == (3, 5)
        assert agrees(engine.logits(prompt), logits_of(pair[1], prompt))


def test_the_plan_holds_a_window_and_not_the_context(tmp_path):
    tiny_models.build("sliding", tmp_path, max_position_embeddings=1 << 17)
    planned = plan_model(tmp_path, device="cpu", context=1 << 17, max_batch=1)
    layer_bytes = (1 << 17) * 2 * 32 * 2
    assert layer_bytes < planned.parts["KV cache"] < 1.05 * layer_bytes


@pytest.mark.parametrize("pair", ["mistral"], indirect=True)
def test_cache_tokens_do_not_bound_a_sequence_whose_layers_all_slide(tight, pair, monkeypatch):
    monkeypatch.setattr(Backend, "device_capacity", lambda self: 1 << 30)
    ask(tight("cpu", context=1024, cache_tokens=320, cache_ram=0), pair[1], LONG)


def test_a_window_that_the_context_cannot_fill_is_planned_as_full_attention(tmp_path, monkeypatch):
    """Its KV can then overflow to RAM, which a window's own pages cannot."""
    monkeypatch.setattr(Backend, "device_capacity", lambda self: 1 << 30)
    tiny_models.build("mistral", tmp_path, sliding_window=1024)
    sizes = plan_model(tmp_path, device="cpu", context=1024, cache_tokens=320).cache
    assert (sizes.pages, sizes.staged, sizes.window_pages) == (5, 11, ())
