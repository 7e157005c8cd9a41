"""Cancelling a prompt that is read from disk stops the reading within a layer, and harms nothing else."""

from contextlib import contextmanager

import pytest
from backends import needs_gpu
from engines import GREEDY, finished, limit_chunks, paused, random_tokens
from squeezing import squeezed

import sluice
from sluice.layers.moe import MoeBlock
from sluice.runtime.handoff import Task

MODES = ["cpu", "cpu-overlapped", pytest.param("cuda", marks=needs_gpu)]
LONG, SHORT = random_tokens(400), random_tokens(9)


def scores(stream):
    return [(one.token_id, one.logprob) for one in finished(stream).logprobs]


def start(engine, prompt, tokens=3, **options):
    return engine.stream(prompt, max_tokens=tokens, logprobs=0, **GREEDY, **options)


def assert_same(engine, found, expected):
    """A card rounds differently from one batch to the next."""
    if engine.device == "cpu" and type(engine._loaded.backend).__name__ == "CpuBackend":
        assert found == expected
    else:
        assert found[0][0] == expected[0][0] and found[0][1] == pytest.approx(expected[0][1], abs=0.1)


@contextmanager
def in_step(engine, position, act):
    """Call `act` just as the step that has this position of a long span is launched."""
    runner = engine._loaded.loop._runner
    launch = runner.launch

    def watched(step, *arguments, **keywords):
        if any(each.past <= position < each.past + len(each.tokens) > each.past + 64 for each in step.spans):
            act()
        return launch(step, *arguments, **keywords)

    runner.launch = watched
    yield
    del runner.launch


def cancelled_at(engine, position, prompt, *others):
    """Run the prompts together, and cancel the first one. Return the streams and the traffic."""
    streams, before = [], engine.tiers().traffic
    with in_step(engine, position, lambda: streams[0].cancel()):
        with paused(engine):
            streams += [start(engine, each) for each in (prompt, *others)]
        for stream in streams:
            stream.wait()
    engine._loaded.loop.call(lambda _: engine._loaded.loop._settle())
    assert (streams[0].finish_reason, streams[0].token_ids) == ("cancelled", [])
    return streams, engine.tiers().traffic - before


def test_a_step_stops_at_the_layer_after_the_cancellation(tiny_model, monkeypatch):
    """The first MoE block hands over to the host, which cancels while the recording waits for it."""
    add_experts, streams = MoeBlock.__call__, []

    def add_and_wait(block, batch):
        add_experts(block, batch)
        if block.routed.layer == 0 and len(batch.hidden) > 64:
            handoff.signal()
            handoff.wait()

    with squeezed(tiny_model("qwen3_5_moe"), "cpu") as engine:
        handoff, used = engine._loaded.loop._runner.handoff, engine._loaded.plan.limits.experts.used
        monkeypatch.setattr(MoeBlock, "__call__", add_and_wait)
        monkeypatch.setattr("sluice.runtime.handoff.TIMEOUT_SECONDS", 30)
        limit_chunks(engine, 102)
        with in_step(engine, 0, lambda: handoff.expect(lambda _: Task(lambda: None, streams[0].cancel))):
            with paused(engine):
                streams.append(start(engine, LONG))
            streams[0].wait()
        assert streams[0].finish_reason == "cancelled"
        assert engine.tiers().traffic.choices.total == 102 * used


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("variant", ["deepseek_v3", "qwen3_5_moe", "gpt_oss", "llama3"])
def test_nothing_of_a_dropped_span_is_used_again(tiny_model, variant, mode):
    vram = 0 if variant == "gpt_oss" else (0.5, 0.2)  # Its experts are rearranged, and so stay in RAM.
    with squeezed(tiny_model(variant), mode, vram=vram, ram=0.1) as engine:
        assert engine._loaded.plan.reads_disk
        limit_chunks(engine, 132)
        expected = scores(start(engine, LONG, cache_salt="apart"))
        cancelled_at(engine, 280, LONG)
        again = start(engine, LONG)
        assert_same(engine, scores(again), expected)
    sound = 264 if mode == "cpu" else 132  # With two steps in flight, both are dropped.
    assert again.cached_tokens == (0 if variant == "qwen3_5_moe" else sound)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("variant", ["deepseek_v3", "qwen3_5_moe"])
def test_the_others_in_the_step_are_unharmed_and_not_computed_again(tiny_model, variant, mode):
    others = [SHORT, random_tokens(80)]
    with squeezed(tiny_model(variant), mode, vram=(0.5, 0.2), ram=0.1) as engine:
        before = engine.tiers().traffic
        expected = [scores(start(engine, prompt, cache_salt="apart")) for prompt in others]
        alone = engine.tiers().traffic - before
        streams, traffic = cancelled_at(engine, 0, LONG, *others)
        for stream, wanted in zip(streams[1:], expected, strict=True):
            assert_same(engine, scores(stream), wanted)
        assert traffic.choices.total == alone.choices.total


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("shared", [70, 200])
def test_no_request_resumes_from_a_span_that_is_then_dropped(tiny_model, mode, shared):
    """The follower is admitted while the leader's step is in flight, and before the loop sees it dropped."""
    prompt = LONG[:shared] + SHORT
    with squeezed(tiny_model("deepseek_v3"), mode, vram=(0.5, 0.2), ram=0.1) as engine:
        expected, streams = scores(start(engine, prompt, reuse_prefix=False)), []
        limit_chunks(engine, 264)

        def follow():
            streams[0]._request.drop_long_spans()
            streams.append(start(engine, prompt))

        with in_step(engine, 0, lambda: len(streams) > 1 or follow()):
            with paused(engine):
                streams.append(start(engine, LONG))
            streams[0].wait()
            assert_same(engine, scores(streams[1]), expected)
        assert streams[1].cached_tokens == 0


def test_the_emulated_card_moves_nothing_for_a_dropped_span(tiny_model):
    with squeezed(tiny_model("deepseek_v3"), "cpu-emulated", context=256) as engine:
        expected = scores(start(engine, SHORT, reuse_prefix=False))
        _, traffic = cancelled_at(engine, 0, LONG[:130])
        assert traffic.moved_bytes == traffic.needed_bytes == 0
        (_, other), _ = cancelled_at(engine, 0, LONG[:66], SHORT)
        assert_same(engine, scores(other), expected)


@pytest.mark.parametrize("mode", MODES)
def test_closing_drops_the_step_and_saves_nothing_of_it(tiny_model, tmp_path, mode):
    model, settings = tiny_model("deepseek_v3"), {"prompt_cache": tmp_path, "audit": False}
    with squeezed(model, mode, **settings) as engine:
        store, loop = engine._loaded.backend.store, engine._loaded.loop
        with in_step(engine, 0, loop.close), pytest.raises(sluice.InputError, match="closed"):
            start(engine, LONG).wait()
        assert store.traffic().needed_bytes == 0
    with squeezed(model, mode, **settings) as engine:
        assert finished(start(engine, LONG)).cached_tokens == 0
