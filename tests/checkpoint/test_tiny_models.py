"""The stand-in models must be sharp enough for a mistake to show in their logits."""

import copy

import pytest
import tiny_models
import torch


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_logits_are_spread_and_depend_on_positions_and_norms(tiny_pair, variant):
    model = tiny_pair(variant)[1]
    tokens = torch.randint(tiny_models.VOCABULARY, (1, 64), generator=torch.Generator().manual_seed(0))
    logits = model(tokens).logits[0]
    assert logits.std(-1).mean() > 2

    unrotated, unscaled = copy.deepcopy(model), copy.deepcopy(model)
    unrotated.model.rotary_emb.inv_freq.zero_()
    unscaled.model.layers[0].input_layernorm.weight.fill_(1)
    for broken in (unrotated, unscaled):
        difference = logits.log_softmax(-1) - broken(tokens).logits[0].log_softmax(-1)
        assert (logits.softmax(-1) * difference).sum(-1).mean() > 0.02
