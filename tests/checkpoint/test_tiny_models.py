"""The stand-in models must be sharp enough for a mistake to show in their logits."""

import copy

import pytest
import tiny_models
import tiny_routing
import torch


@pytest.mark.parametrize("variant", tiny_models.VARIANTS)
def test_logits_are_spread_and_depend_on_positions_and_norms(tiny_pair, variant):
    model = tiny_pair(variant)[1]
    tokens = torch.randint(tiny_models.VOCABULARY, (1, 64), generator=torch.Generator().manual_seed(0))
    logits = model(tokens).logits[0]
    assert logits.std(-1).mean() > 2

    unrotated, unscaled = copy.deepcopy(model), copy.deepcopy(model)
    unrotated.model.rotary_emb.register_forward_hook(lambda _, __, angles: (angles[0] * 0 + 1, angles[1] * 0))
    norm = unscaled.model.layers[0].input_layernorm.weight
    norm.fill_(norm.mean().round())
    for broken in (unrotated, unscaled):
        difference = logits.log_softmax(-1) - broken(tokens).logits[0].log_softmax(-1)
        assert (logits.softmax(-1) * difference).sum(-1).mean() > 0.01


@pytest.mark.parametrize("variant", tiny_models.WITH_EXPERTS)
def test_every_expert_is_used_and_no_choice_is_near_a_tie(tiny_pair, variant):
    model, normed = copy.deepcopy(tiny_pair(variant)[1]), {}
    for router, _ in tiny_routing.routers(model):
        router.register_forward_pre_hook(lambda router, inputs: normed.update({router: inputs[0].squeeze(0)}))
    model(torch.randperm(tiny_models.VOCABULARY, generator=torch.Generator().manual_seed(0))[None])
    assert len(normed) >= 2
    for router, _ in tiny_routing.routers(model):
        chosen, lead = tiny_routing.choose(router, model.config, normed[router])
        assert chosen.any(0).all()
        assert lead.min() > 0.9
