"""Batching, prefix reuse, preemption and cancelling change when tokens are computed, never which."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from engines import (
    GREEDY,
    assert_follows,
    finished,
    in_each_mode,
    limit_chunks,
    paused,
    random_tokens,
    scheduler_of,
    watch_steps,
)
from tiny_models import CONTEXT, EOS_ID

pytestmark = in_each_mode
# Where a hybrid resumes is the subject of test_snapshots.py.
attention_only = pytest.mark.parametrize("variant", ["llama3"])


@pytest.fixture(params=["llama3", "qwen3_5_moe"])
def variant(request):
    return request.param


@pytest.fixture
def load(load, variant):
    return partial(load, variant=variant)


@pytest.fixture
def oracle(tiny_pair, variant):
    return tiny_pair(variant)[1]


def computed_tokens(steps):
    return sum(step.rows for step in steps)


def test_a_batch_gives_what_each_prompt_gives_alone(load, oracle, mode):
    engine = load(mode)
    prompts = [random_tokens(count) for count in (1, 5, 63, 64, 65, 130, 200)]
    steps = watch_steps(engine)
    batch = engine.stream_batch(prompts, max_tokens=20, reuse_prefix=False, **GREEDY)
    for prompt, answer in zip(prompts, batch, strict=True):
        assert_follows(oracle, prompt, finished(answer).token_ids)
        assert (len(answer.token_ids), answer.finish_reason) == (20, "length")
    assert max(len(step.spans) for step in steps) == len(prompts)
    assert computed_tokens(steps) == sum(len(prompt) + 19 for prompt in prompts)

    # Sums depend on the batch's shape, so a near tie may fall the other way.
    alone = [finished(engine.stream(prompt, max_tokens=20, **GREEDY)) for prompt in prompts]
    for prompt, answer in zip(prompts, alone, strict=True):
        assert_follows(oracle, prompt, answer.token_ids)
    assert sum(one.token_ids == other.token_ids for one, other in zip(alone, batch, strict=True)) >= 4


def test_requests_join_and_leave_a_running_batch(load, oracle, mode):
    engine = load(mode, max_batch=3)
    limit_chunks(engine, 16)
    steps = watch_steps(engine)
    prompts = [random_tokens(30 + 9 * index) for index in range(7)]
    with paused(engine):
        answers = [engine.stream(p, max_tokens=10 + i if i else 120, **GREEDY) for i, p in enumerate(prompts)]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_follows(oracle, prompt, finished(answer).token_ids)
    assert max(len(step.spans) for step in steps) == 3 and max(step.rows for step in steps) == 16
    assert any(step.outputs == 2 and step.rows == 16 for step in steps), "no prompt ran beside two decoders"
    assert answers[-1].token_times[-1] < answers[0].token_times[-1]


@attention_only
def test_only_an_asynchronous_back_end_launches_before_it_reads(load, mode):
    engine = load(mode)
    steps = watch_steps(engine)
    finished(engine.stream(random_tokens(9), max_tokens=6, **GREEDY))
    assert [step.spans[0].tokens[0] < 0 for step in steps[1:]] == [mode != "cpu"] * 5


def test_a_stop_token_ends_the_answer_and_frees_its_slot_cleanly(load, oracle, mode):
    engine = load(mode, max_batch=1)
    prompts = [random_tokens(20, seed) for seed in range(2)]
    # Each token of the pair is chosen once, the second only when the first is penalized.
    options = {"temperature": 0, "logit_bias": {7: 300, EOS_ID: 200}, "presence_penalty": 200}
    with paused(engine):
        stopped = engine.stream(prompts[0], **options)
        following = engine.stream(prompts[1], max_tokens=10, **GREEDY)
    assert (finished(stopped).token_ids, stopped.finish_reason) == ([7], "stop")
    assert_follows(oracle, prompts[1], finished(following).token_ids)
    ignored = finished(engine.stream(prompts[0], max_tokens=3, ignore_eos=True, **options))
    assert (ignored.token_ids[:2], ignored.finish_reason) == ([7, EOS_ID], "length")


@pytest.mark.parametrize("context", [64, 100])
def test_an_answer_ends_where_the_context_does(load, oracle, mode, context):
    engine = load(mode, context=context)
    for length in (context - 20, context - 1):
        answer = finished(engine.stream(random_tokens(length), **GREEDY))
        assert (len(answer.token_ids), answer.finish_reason) == (context - length, "length")
        assert_follows(oracle, random_tokens(length), answer.token_ids)


def test_earlier_turns_of_a_chat_are_not_recomputed(load, mode):
    engine = load(mode)
    options = {"max_tokens": 12, "logit_bias": {engine.encode("z")[0]: 100}}
    messages, known = [("system", "The river runs through the gate. " * 12)], 0
    steps = watch_steps(engine)
    for turn in range(3):
        messages.append(("user", f"Question {turn}"))
        steps.clear()
        answer = finished(engine.stream_chat(messages, **options))
        assert answer.cached_tokens == known
        assert computed_tokens(steps) == answer.prompt_tokens - known + 11
        messages.append(("assistant", answer.text))
        known = answer.prompt_tokens + 11


@pytest.mark.parametrize("shared", [1, 63, 64, 100, 150])
@attention_only
def test_branches_of_one_prefix_do_not_disturb_it_or_each_other(load, oracle, mode, shared):
    engine = load(mode)
    trunk = random_tokens(150)
    first = finished(engine.stream(trunk, max_tokens=10, **GREEDY))
    prompts = [[*trunk[:shared], 503 + index, *random_tokens(30, index)] for index in range(3)]
    for prompt, answer in zip(prompts, engine.stream_batch(prompts, max_tokens=10, **GREEDY), strict=True):
        assert_follows(oracle, prompt, finished(answer).token_ids)
        assert answer.cached_tokens == shared
    longer = trunk + first.token_ids
    again = finished(engine.stream(longer, max_tokens=10, **GREEDY))
    assert again.cached_tokens == len(longer) - 1
    assert_follows(oracle, longer, again.token_ids)


def test_a_request_can_stay_out_of_the_prefix_cache(load, mode):
    engine, prompt = load(mode), random_tokens(80)
    reuses = [False, True, False, True]
    answers = [finished(engine.stream(prompt, max_tokens=1, reuse_prefix=reuse)) for reuse in reuses]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 0, 79]


def test_a_request_can_read_the_prefix_cache_and_add_nothing(load, mode):
    engine, prompt = load(mode), random_tokens(80)
    finished(engine.stream(prompt[:40], max_tokens=1))
    answers = [finished(engine.stream(prompt, max_tokens=1, keep_prefix=False)) for _ in range(2)]
    assert [answer.cached_tokens for answer in answers] == [40, 40]


@attention_only
def test_a_prefix_loses_only_the_pages_that_others_need(load, oracle, mode):
    engine, prompt = load(mode, context=256, cache_ram=0), random_tokens(250)
    finished(engine.stream(prompt, max_tokens=1))
    finished(engine.stream([503, *random_tokens(50)], max_tokens=1))
    answer = finished(engine.stream(prompt, max_tokens=5, **GREEDY))
    assert answer.cached_tokens == 192
    assert_follows(oracle, prompt, answer.token_ids)


def test_a_request_that_must_wait_keeps_its_cached_prefix(load, mode):
    engine, prompt = load(mode, context=256), random_tokens(200)
    finished(engine.stream(prompt[:128], max_tokens=1))
    _, waiting = engine.stream_batch([[503, *random_tokens(70)], prompt], max_tokens=20, **GREEDY)
    assert finished(waiting).cached_tokens == 128


@pytest.mark.parametrize("reuse_prefix", [True, False])
def test_requests_that_outgrow_the_cache_take_turns(load, oracle, mode, reuse_prefix):
    engine = load(mode, context=256)
    scheduler, preempted = scheduler_of(engine), []
    preempt = scheduler._preempt
    scheduler._preempt = lambda request: (preempted.append(request), preempt(request))
    prompts = [random_tokens(40, seed) for seed in range(7)]
    answers = engine.stream_batch(prompts, max_tokens=110, reuse_prefix=reuse_prefix, **GREEDY)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(finished(answer).token_ids) == 110
        assert_follows(oracle, prompt, answer.token_ids)
    assert len(preempted) >= 3


def test_cancelling_a_running_and_a_waiting_request_spares_the_others(load, oracle, mode):
    engine = load(mode, max_batch=2)
    prompts = [random_tokens(20, seed) for seed in range(4)]

    def cancel_two(generated):
        if len(generated) == 5:
            answers[0].cancel()
            answers[2].cancel()

    with paused(engine):
        answers = [engine.stream(prompts[0], token_filter=cancel_two, **GREEDY)]
        answers += engine.stream_batch(prompts[1:], max_tokens=30, **GREEDY)
    reasons = [finished(answer).finish_reason for answer in answers]
    assert reasons == ["cancelled", "length", "cancelled", "length"]
    assert 4 <= len(answers[0].token_ids) <= 7 and answers[2].token_ids == []
    assert answers[0].text == "".join(answers[0])
    for index in (0, 1, 3):
        assert_follows(oracle, prompts[index], answers[index].token_ids)

    resumed = [*prompts[0], *answers[0].token_ids, 7]
    answer = finished(engine.stream(resumed, max_tokens=10, **GREEDY))
    assert answer.cached_tokens == len(resumed) - 1 - (mode == "cpu")
    assert_follows(oracle, resumed, answer.token_ids)


@attention_only
def test_a_dropped_generation_is_cancelled(load, mode):
    engine = load(mode, max_batch=1)
    steps = watch_steps(engine)
    with paused(engine):
        engine.stream(random_tokens(5), max_tokens=CONTEXT, **GREEDY)
    engine.generate(random_tokens(3), max_tokens=1)
    assert computed_tokens(steps) == 3


def test_threads_share_an_engine(load, oracle, mode):
    engine = load(mode, context=256, max_batch=4)
    common = random_tokens(70)

    def work(seed):
        prompt = common[: 5 * seed] + random_tokens(10, seed)
        if seed % 4 == 0:
            return prompt, [int(engine.logits(prompt)[-1].argmax())]
        answer = engine.stream(prompt, max_tokens=10 + 3 * seed, **GREEDY)
        assert "".join(answer) == answer.text
        return prompt, answer.token_ids

    with ThreadPoolExecutor(8) as pool:
        for prompt, generated in pool.map(work, range(20)):
            assert_follows(oracle, prompt, generated)


def test_requests_that_arrive_together_compute_a_shared_prompt_once(load, oracle, mode):
    engine, prompt = load(mode, cache_tokens=4096), random_tokens(700)
    limit_chunks(engine, 200)
    steps = watch_steps(engine)
    answers = engine.stream_batch([prompt, random_tokens(150), prompt, prompt], max_tokens=5, **GREEDY)
    for answer in (answers[0], *answers[2:]):
        assert_follows(oracle, prompt, finished(answer).token_ids)
    assert [answer.cached_tokens >= 640 for answer in answers] == [False, False, True, True]
    assert sum(step.rows for step in steps) < 700 + 150 + 2 * 64 + 4 * 5


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt(load, mode):
    engine = load(mode, cache_tokens=4096)
    limit_chunks(engine, 256)
    running = engine.stream(
        random_tokens(3), max_tokens=1000, regex="a+b", logit_bias={engine.encode("b")[0]: -99}
    )
    next(running)
    with paused(engine):
        steps = watch_steps(engine)
        long, short = (engine.stream(random_tokens(count), max_tokens=1, **GREEDY) for count in (900, 20))
    assert finished(short).token_times < finished(long).token_times
    running.cancel()
    reading = [step for step in steps if step.rows > 1]
    assert len(reading) > 10 and all(step.rows <= 65 and len(step.spans[0].tokens) == 1 for step in reading)


def test_a_stream_of_short_prompts_does_not_starve_a_long_one(load, mode):
    engine = load(mode, cache_tokens=8192)
    limit_chunks(engine, 128)
    scheduler_of(engine)._cut_multiple = 16  # With this, some steps are full to the last row.
    with paused(engine):
        long = engine.stream(random_tokens(600), max_tokens=1, **GREEDY)
        short = engine.stream_batch([random_tokens(30, seed) for seed in range(150)], max_tokens=2, **GREEDY)
    served_before = sum(finished(each).token_times[0] < finished(long).token_times[0] for each in short)
    assert 0 < served_before < 75


def test_progress_and_totals_advance_as_steps_end(load, mode):
    engine, prompt, read = load(mode), random_tokens(200), []
    limit_chunks(engine, 64)
    runner = engine._loaded.loop._runner
    launch = runner.launch
    with paused(engine):
        first = engine.stream(prompt, max_tokens=5, **GREEDY)
        runner.launch = lambda *given, **named: (read.append(first.read_tokens), launch(*given, **named))[1]
    first.wait()
    assert read == sorted(read) and len(set(read)) >= 5 and (read[0], read[-1]) == (0, 200)
    again = finished(engine.stream([*prompt[:-1], 1, 2, 3], max_tokens=4, **GREEDY))
    assert again.cached_tokens and again.read_tokens == 202
    status = engine.status()
    assert (status.prefill_tokens, status.decode_tokens) == (200 + 202 - again.cached_tokens, 9)
