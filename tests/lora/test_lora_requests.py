"""Requests for several adapters and for the base, on one engine."""

import shutil
from collections import Counter

import engines
import pytest
import tiny_adapters
import tiny_vision
from engines import (
    GREEDY,
    assert_follows,
    await_saved,
    finished,
    in_each_mode,
    paused,
    random_tokens,
    watch_steps,
)
from image_chats import SCORED, WIDE, asking, assert_scored_alike

from sluice.errors import InputError
from sluice.planner.forecast import forecast

NAMES = (None, "one", "two")
LONG = random_tokens(300)


@pytest.fixture
def offered(tiny_pair, adapter):
    """From a variant to the `lora` setting with two adapters, and the oracle of each name."""

    def offered(variant="llama3"):
        (one, first), (two, second) = adapter(variant), adapter(variant, 1)
        return {"one": one, "two": two}, dict(zip(NAMES, (tiny_pair(variant)[1], first, second), strict=True))

    return offered


def answer(engine, name, prompt=LONG, **options):
    return finished(engine.stream(prompt, lora=name, max_tokens=6, **GREEDY, **options))


@in_each_mode
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama3", {}),
        ("llama3", {"context": 256, "cache_tokens": 320}),
        ("llama3", {"draft": ["self", "lookup"], "tree_budget": 5}),
        ("qwen3_5", {"draft": "self", "tree_budget": 3}),
    ],
)
def test_requests_that_come_at_once_each_get_their_own_adapter(load, offered, mode, variant, settings):
    lora, oracles = offered(variant)
    engine = load(mode, variant, lora=lora, **settings)
    engines.limit_chunks(engine, 70)
    asked = [(name, LONG[:length]) for length in (160, 9) for name in NAMES]
    with paused(engine):
        answers = [engine.stream(prompt, lora=name, max_tokens=40, **GREEDY) for name, prompt in asked]
    for (name, prompt), each in zip(asked, answers, strict=True):
        assert_follows(oracles[name], prompt, finished(each).token_ids)
    assert len({tuple(each.token_ids) for each in answers}) == len(answers)


@in_each_mode
def test_adapters_take_turns_and_each_batches_its_requests(load, offered, mode):
    engine = load(mode, lora=offered()[0])
    steps = watch_steps(engine)
    with paused(engine):
        answers = [engine.stream(LONG[:5], lora=name, max_tokens=10, **GREEDY) for name in NAMES * 2]
    list(map(finished, answers))
    turns = [(step.adapter, len(step.spans)) for step in steps]
    assert turns == turns[:3] * 10 and sorted(turns[:3]) == [(0, 2), (1, 2), (2, 2)]


def test_a_long_prompt_is_read_in_small_chunks_while_another_adapter_decodes(load, offered):
    engine = load("cpu", lora=offered()[0])
    steps = watch_steps(engine)
    with paused(engine):
        asked = (("one", LONG[:2], 30), ("two", LONG, 1))
        answers = [engine.stream(prompt, lora=name, max_tokens=n, **GREEDY) for name, prompt, n in asked]
    list(map(finished, answers))
    assert Counter(step.adapter for step in steps)[2] >= 4


@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_cached_prefixes_belong_to_one_adapter(load, offered, variant):
    lora, oracles = offered(variant)
    engine = load("cpu", variant, lora=lora, cache_tokens=4096)
    firsts = [answer(engine, name) for name in NAMES]
    salted = [answer(engine, name, cache_salt="mine") for name in NAMES]
    assert not any(each.cached_tokens for each in firsts + salted)
    for name, first in zip(NAMES, firsts, strict=True):
        again = answer(engine, name, longer := LONG + first.token_ids + LONG[:3])
        assert again.cached_tokens >= len(LONG)
        assert_follows(oracles[name], longer, again.token_ids)


def test_the_cache_on_disk_goes_by_an_adapters_weights_and_scale(tiny_model, adapter, tmp_path):
    folder = shutil.copytree(adapter()[0], tmp_path / "tuned")

    def cached_tokens(lora):
        with engines.load(tiny_model("llama3"), "cpu", lora=lora, prompt_cache=tmp_path / "cache") as engine:
            count = answer(engine, None).cached_tokens
            await_saved(engine)
        return count

    assert [cached_tokens(lora) for lora in (None, folder, f"{folder}:0.5")] == [0, 0, 0]
    assert min(map(cached_tokens, (None, folder))) >= 256
    tiny_adapters.edit(folder, lambda tensors: {name: each * 1.01 for name, each in tensors.items()})
    assert cached_tokens(folder) == 0


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_an_adapter_acts_on_an_images_rows(monkeypatch, tmp_path, kind):
    parts, plain = ("Here is one", WIDE, "What is it?"), tiny_vision.reference_model(kind)
    targets = r".*language_model.*\.(q|v|o|up|down|out)_proj"
    tuned = tiny_adapters.build(plain, tmp_path, target_modules=targets)
    with engines.load(tiny_vision.tiny_vlm(kind), "cpu", context=448, lora={"one": tmp_path}) as engine:
        for name, model in ((None, plain), ("one", tuned)):
            monkeypatch.setattr(tiny_vision, "reference_model", lambda kind, model=model: model)
            assert_scored_alike(
                kind, parts, engine.stream_chat(asking(*parts), lora=name, max_tokens=4, **SCORED)
            )


def test_an_unknown_name_is_refused(load, offered):
    with pytest.raises(InputError, match="no adapter is called 'three'; name one of one, two"):
        load("cpu", lora=offered()[0]).generate("a", lora="three")
    with pytest.raises(InputError, match="load the model with lora="):
        load("cpu").logits([1], lora="one")


def test_the_plan_counts_the_adapters(load, tiny_model, offered):
    lora = offered()[0]
    plain, one, both = (load("cpu", lora=each)._loaded.plan for each in (None, lora["one"], lora))
    assert "adapters" not in plain.parts and plain.parts["weights"] == both.parts["weights"]
    stored = (lora["one"] / "adapter_model.safetensors").stat().st_size
    assert stored // 2 < one.parts["adapters"] < both.parts["adapters"] // 2
    assert both.limits.weight_bytes == plain.limits.weight_bytes + both.parts["adapters"]
    planned = forecast(tiny_model("llama3"), gpu="none", bandwidths={"ram": 10}, lora=lora).plan
    assert planned.parts["adapters"] == both.parts["adapters"]
