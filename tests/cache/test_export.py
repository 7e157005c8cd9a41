"""A cached prefix moves from one engine to another, and a salt keeps prefixes apart."""

import pytest
import torch
from engines import (
    GREEDY,
    assert_follows,
    exported_prefix,
    finished,
    in_each_mode,
    random_tokens,
    scheduler_of,
)

from sluice.cache.keys import PrefixKey
from sluice.errors import InputError

PROMPT = random_tokens(330)
pytestmark = in_each_mode


def on_loop(engine, call):
    return engine._loaded.loop.call(lambda _: call(scheduler_of(engine)._memory))


@pytest.mark.parametrize("kv_quant", ["f16", "q8"])
@pytest.mark.parametrize("variant", ["llama3", "mistral", "sliding", "qwen3_5", "deepseek_v3"])
def test_another_engine_continues_from_an_exported_prefix(load, mode, variant, kv_quant):
    first, second = (load(mode, variant, kv_quant=kv_quant) for _ in range(2))
    longer = [*PROMPT, *finished(first.stream(PROMPT, max_tokens=5, **GREEDY)).token_ids, 7, 8]
    key = PrefixKey.of(longer)
    assert exported_prefix(second, key) is None
    exported = exported_prefix(first, key)
    assert exported.length >= len(PROMPT) and on_loop(second, lambda memory: memory.restore(key, exported))
    expected, found = (
        finished(each.stream(longer, max_tokens=12, logprobs=1, **GREEDY)) for each in (first, second)
    )
    assert found.cached_tokens == expected.cached_tokens == exported.length
    assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)


@pytest.mark.parametrize("kv_quant", ["f16", "q8"])
@pytest.mark.parametrize("variant", ["llama3", "sliding", "deepseek_v3"])
def test_an_export_holds_nothing_of_the_tokens_after_its_end(load, mode, variant, kv_quant):
    shared, exports = PROMPT[:100], []
    for seed in (1, 2):
        engine = load(mode, variant, kv_quant=kv_quant)
        finished(engine.stream(shared + random_tokens(20, seed), max_tokens=1))
        exported = exported_prefix(engine, PrefixKey.of(shared))
        assert exported.length == len(shared)
        exports.append(
            torch.cat([part.flatten() for table in exported.pages for page in table for part in page])
        )
    assert exports[0].any() and torch.equal(*exports)


def test_a_prefix_that_does_not_fit_is_not_restored(load, mode):
    first, second = load(mode), load(mode, context=128, cache_tokens=128, cache_ram=0)
    finished(first.stream(PROMPT, max_tokens=1))
    exported = exported_prefix(first, PrefixKey.of(PROMPT))
    assert not on_loop(second, lambda memory: memory.restore(PrefixKey.of(PROMPT), exported))


@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_only_requests_with_the_same_salt_share_a_prefix(load, tiny_pair, mode, variant):
    engine, cached = load(mode, variant, cache_tokens=4096), []
    for salt in ("mine", "yours", None, "mine"):
        answer = finished(engine.stream(PROMPT, max_tokens=3, cache_salt=salt, **GREEDY))
        assert_follows(tiny_pair(variant)[1], PROMPT, answer.token_ids)
        cached.append(answer.cached_tokens)
    assert cached == [0, 0, 0, len(PROMPT) - 1]
    with pytest.raises(InputError, match="cache_salt must be a string"):
        engine.stream(PROMPT, cache_salt=5)
