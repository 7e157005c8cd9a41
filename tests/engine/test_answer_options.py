"""Stop strings, log-probabilities and events."""

import threading
from dataclasses import replace

import pytest
import torch
from engines import GREEDY, assert_follows, finished, in_each_mode, on_each_device, random_tokens
from parity import alter_checkpoints, logits_of

import sluice
from sluice.events import Content, End, Logprob


@in_each_mode
def test_a_stop_string_ends_the_answer_at_its_token(load, mode):
    engine, prompt = load(mode), random_tokens(9)
    whole = finished(engine.stream(prompt, regex="the gate is open and the water runs", **GREEDY))
    cut = engine.stream(prompt, regex=whole.text, stop=["never", "en and t"], **GREEDY)
    assert ("".join(cut), cut.finish_reason, cut.stop_string) == ("the gate is op", "stop", "en and t")
    assert cut.token_ids == whole.token_ids[: len(cut.token_ids)]
    assert "en and t" not in engine.decode(cut.token_ids[:-1]) and "en and t" in engine.decode(cut.token_ids)
    assert engine.generate(prompt, regex=whole.text, stop="runs out") == whole.text


@on_each_device
@pytest.mark.parametrize("draft", [None, "self"])
def test_suppressed_tokens_are_never_sampled_unless_a_bias_asks(load, oracle, monkeypatch, device, draft):
    prompt = random_tokens(9)
    usual = finished(load(device).stream(prompt, max_tokens=8, **GREEDY)).token_ids
    alter_checkpoints(monkeypatch, lambda checkpoint: replace(checkpoint, suppressed_ids=frozenset(usual)))
    engine = load(device, draft=draft)
    other = finished(engine.stream(prompt, max_tokens=8, **GREEDY)).token_ids
    assert_follows(oracle, prompt, other, lambda _, scores: scores.index_fill(0, torch.tensor(usual), -99))
    lifted = engine.stream(prompt, max_tokens=1, logit_bias={usual[0]: 1}, **GREEDY)
    assert finished(lifted).token_ids == usual[:1]


@in_each_mode
def test_logprobs_are_the_models_own_whatever_the_sampler_does(load, oracle, mode):
    engine, prompts = load(mode), [random_tokens(5 + count) for count in range(11)]
    options = {"max_tokens": 6, "ignore_eos": True, "temperature": 3, "repetition_penalty": 2, "seed": 1}
    plain = engine.stream(random_tokens(3), **options | {"max_tokens": 50})
    answers = engine.stream_batch(prompts, logprobs=3, regex="[a-z]{99}", **options)
    for prompt, answer in zip(prompts, map(finished, answers), strict=True):
        rows = logits_of(oracle, prompt + answer.token_ids).log_softmax(-1)[len(prompt) - 1 : -1]
        assert [entry.token_id for entry in answer.logprobs] == answer.token_ids
        assert b"".join(entry.token for entry in answer.logprobs).decode() == answer.text
        for entry, row in zip(answer.logprobs, rows, strict=True):
            got = torch.tensor([each.logprob for each in (entry, *entry.top)])
            torch.testing.assert_close(
                got, row[[each.token_id for each in (entry, *entry.top)]], atol=0.06, rtol=0
            )
            torch.testing.assert_close(got[1:], row.topk(3).values, atol=0.06, rtol=0)
    assert finished(plain).logprobs == []


@in_each_mode
def test_polling_on_notice_gives_every_event_once(load, mode):
    answer = load(mode).stream(random_tokens(9), max_tokens=30, logprobs=0, **GREEDY)
    notices, events = threading.Semaphore(0), []
    answer.notify(notices.release)
    while not (events and isinstance(events[-1], End)):
        assert notices.acquire(timeout=60)
        events += answer.poll()
    assert (events[-1], answer.poll()) == (End("length", 30), [])
    assert "".join(event.text for event in events if isinstance(event, Content)) == answer.text
    assert [event for event in events if isinstance(event, Logprob)] == answer.logprobs
    assert answer.reply.content == answer.text


def test_status_shows_what_is_held_and_what_stopped_the_engine(tiny_model):
    with sluice.Engine(tiny_model("llama3"), device="cpu", context=256, cache_tokens="Auto") as engine:
        engine.generate(random_tokens(130), max_tokens=2, **GREEDY)
        status = engine.status()
        assert (status.total_pages, status.used_pages, status.held_pages, status.failure) == (16, 3, 0, None)
        engine._loaded.loop._runner.launch = None
        with pytest.raises(sluice.DeviceError):
            engine.generate("a")
        assert isinstance(engine.status().failure, sluice.DeviceError)
        assert engine.failure is engine.status().failure


def test_refusals(load):
    engine = load("cpu", context=64)
    with pytest.raises(sluice.ContextError):
        engine.stream(random_tokens(64))
    for options in ({"logprobs": 21}, {"stop": 3}, {"logit_bias": {"9" * 5000: 1}}, {"tools": []}):
        with pytest.raises(sluice.InputError, match=next(iter(options))):
            engine.stream("a", **options)
