"""Seeds, penalties and defaults over whole answers. tests/sampling checks single draws."""

import json
import math
import shutil
from collections import Counter

import engines
import pytest
import torch
import transformers
from engines import GREEDY, assert_follows, finished, in_each_mode, on_each_device, paused, random_tokens
from tiny_models import VOCABULARY

import sluice
from sluice.kernels.reference.sampling import gumbel_noise

PROMPT = random_tokens(40)
UNTRUNCATED = {"top_k": 0, "top_p": 1, "ignore_eos": True}


@in_each_mode
def test_a_seed_repeats_an_answer_and_no_seed_does_not(load, mode):
    engine = load(mode)

    def answer(seed):
        options = {"max_tokens": 24, "temperature": 2, "reuse_prefix": False, **UNTRUNCATED}
        return tuple(finished(engine.stream(PROMPT, seed=seed, **options)).token_ids)

    assert answer(0) == answer(0) and answer(-1) == answer(2**64 - 1)
    assert len({answer(seed) for seed in (0, 1, 2**32, None, None)}) == 5


@in_each_mode
def test_a_seeded_answer_is_untouched_by_neighbours_and_preemption(load, oracle, mode):
    engine = load(mode, context=192)
    with paused(engine):
        answers = [
            engine.stream(PROMPT, seed=s, temperature=1.5, max_tokens=100, **UNTRUNCATED) for s in range(3)
        ]
    for seed, answer in enumerate(answers):

        def rescore(tokens, logits, seed=seed):
            return logits / 1.5 + gumbel_noise(seed, len(tokens) - 1, VOCABULARY)

        assert_follows(oracle, PROMPT, finished(answer).token_ids, rescore)


@in_each_mode
def test_penalties_count_each_token_once_even_across_preemption(load, oracle, mode):
    engine = load(mode, context=192)
    bias = {token: 9.0 for token in (*PROMPT[:3], 11, 12)} | {13: -math.inf}
    options = {
        "repetition_penalty": 1.3,
        "presence_penalty": 0.7,
        "frequency_penalty": 0.4,
        "logit_bias": bias,
    }
    repetition = transformers.RepetitionPenaltyLogitsProcessor(1.3)

    def rescore(tokens, logits):
        logits[list(bias)] += torch.tensor(list(bias.values()))
        logits = repetition(torch.tensor([tokens]), logits[None])[0]
        for token, count in Counter(tokens[len(PROMPT) :]).items():
            logits[token] -= 0.7 + 0.4 * count
        return logits

    for answer in engine.stream_batch([PROMPT] * 3, max_tokens=100, **options, **GREEDY):
        assert_follows(oracle, PROMPT, finished(answer).token_ids, rescore)
        assert max(Counter(answer.token_ids).values()) > 2
    plain = finished(engine.stream(PROMPT, max_tokens=30, **GREEDY))  # in a slot that had penalties
    assert_follows(oracle, PROMPT, plain.token_ids)


@on_each_device
def test_defaults_yield_to_the_model_and_the_model_to_the_caller(load, tiny_model, tmp_path, device):
    def answer(engine, **options):
        return engine.generate(PROMPT, seed=3, max_tokens=40, reuse_prefix=False, ignore_eos=True, **options)

    folder = shutil.copytree(tiny_model("llama3"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 3.0}))
    plain = load(device)
    with engines.load(folder, device) as stating:
        assert answer(plain) == answer(plain, temperature=0.7, top_p=0.9, top_k=40)
        assert answer(stating) == answer(plain, temperature=3) != answer(plain)
        assert answer(stating, temperature=0.7, top_k=None) == answer(plain)


@in_each_mode
def test_banning_every_token_fails_only_that_request(load, oracle, mode):
    engine = load(mode)
    with pytest.raises(sluice.ModelError, match="every token is banned"):
        engine.generate(PROMPT, logit_bias=dict.fromkeys(range(VOCABULARY), -math.inf))
    assert_follows(oracle, PROMPT, finished(engine.stream(PROMPT, max_tokens=5, **GREEDY)).token_ids)
