"""Skewed routers, against the hit rate that the engine's own cache then counts."""

from dataclasses import replace

import pytest
from engines import limit_chunks, random_tokens
from model_shapes import SHAPES
from random_model import write_model
from router_skew import row_gains
from squeezing import squeezed

from sluice.errors import InputError
from sluice.planner.estimate import TRAINED_SKEW, served_share


@pytest.mark.parametrize("skew", [0, TRAINED_SKEW])
def test_the_cache_gets_the_hit_rate_of_the_skew(tmp_path, skew):
    shape = SHAPES["qwen3.6-35b-a3b"]
    experts = replace(shape.experts, count=64, used=4, width=256, shared_width=256)
    delta = replace(shape.delta, key_heads=2, value_heads=2)
    sizes = {"layers": 4, "hidden": 256, "heads": 2, "kv_heads": 1, "vocabulary": 2048}
    shape = replace(shape, experts=experts, even_routing=True, delta=delta, **sizes)
    write_model(shape, tmp_path / "model.gguf", quant="Q4_0", skew=skew)
    with squeezed(tmp_path / "model.gguf", "cpu", ram=0.3, context=512) as engine:
        held = engine._loaded.plan.experts
        limit_chunks(engine, 1)
        engine.logits(random_tokens(64))
        before = engine.tiers().traffic
        engine.logits(random_tokens(200))
        choices = (engine.tiers().traffic - before).choices
    assert choices.ram / choices.total == pytest.approx(served_share(held.ram / held.total, skew), abs=0.06)


def test_a_skew_that_no_router_reaches_is_refused():
    with pytest.raises(InputError, match="8 in 32 experts has a skew of 1"):
        row_gains(32, 8, 1.4)
