"""An MTP head guesses within the first part of the vocabulary while the conversation stays there."""

import engines
import pytest
import torch
from backends import needs_gpu
from drafting import answer, speculator_of, watch_drafts, with_mtp
from engines import GREEDY

from sluice.speculate import chains

REDUCED = 256


@pytest.fixture
def headed(tiny_pair, monkeypatch):
    monkeypatch.setattr(chains, "MIN_VOCABULARY", REDUCED)
    folder = with_mtp(tiny_pair, "qwen3_5")[0]
    return lambda mode, **settings: engines.load(folder, mode, draft="mtp", tree_budget=1, **settings)


@pytest.mark.parametrize(
    ("mode", "quant"), [("cpu", None), ("cpu", "q8_0"), pytest.param("cuda", "q8_0", marks=needs_gpu)]
)
def test_its_logits_are_the_first_of_the_whole_vocabularys(headed, mode, quant):
    with headed(mode, quant=quant, context=128) as engine:
        seen, drafter = watch_drafts(engine), speculator_of(engine).runner.drafter
        assert drafter.vocabularies == (REDUCED,)
        found = []
        for drafter.vocabularies in ((REDUCED,), ()):
            seen.clear()
            answer(engine, [11, 12, 13], max_tokens=3, logit_bias={14: 100}, reuse_prefix=False, **GREEDY)
            found.append(seen[0][1:])
    (reduced, (tree,)), (whole, _) = found
    torch.testing.assert_close(reduced[0, :REDUCED], whole[0, :REDUCED], atol=0.05, rtol=0)
    assert tree[1, 0] == reduced[0, :REDUCED].argmax() and not torch.allclose(reduced[0], whole[0], atol=0.05)


def test_it_follows_the_conversation(headed):
    with headed("cpu") as engine:
        speculator, chosen = speculator_of(engine), []
        vocabulary = speculator.vocabulary
        speculator.vocabulary = lambda requests: chosen.append(vocabulary(requests)) or chosen[-1]
        for before, after, ends in ((11, 400, (REDUCED, 0)), (400, 11, (0, REDUCED))):
            chosen.clear()
            generation = answer(engine, [before] * 130, max_tokens=135, logit_bias={after: 100}, **GREEDY)
            assert generation.token_ids == [after] * 135 and (chosen[0], chosen[-1]) == ends
