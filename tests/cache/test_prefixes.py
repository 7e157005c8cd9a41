import random

import pytest
import torch

from sluice.cache.groups import CacheGroups, SequenceState
from sluice.cache.keys import PrefixKey
from sluice.cache.kv import KvCache, KvSequence
from sluice.cache.prefixes import MAX_ENTRIES, PrefixIndex
from sluice.cache.storage import Storage
from sluice.kernels.step import PAGE_TOKENS


@pytest.fixture
def cache():
    return KvCache(Storage([torch.zeros(1, MAX_ENTRIES + 2, PAGE_TOKENS)], MAX_ENTRIES + 2))


@pytest.fixture
def index(cache):
    return PrefixIndex(CacheGroups(cache))


@pytest.fixture
def publish(cache, index):
    def publish(tokens, committed=None):
        sequence = KvSequence()
        assert cache.reserve(sequence, len(tokens))
        cache.commit(sequence, len(tokens[:committed]))
        index.publish(PrefixKey.of(tokens[: sequence.length]), SequenceState(sequence))
        cache.release(sequence)

    return publish


@pytest.fixture
def known(index):
    def known(tokens):
        found = index.longest(PrefixKey.of(tokens))
        return found[1] if found else 0

    return known


def test_the_longest_prefix_is_found(publish, known):
    assert known([1, 2]) == 0
    publish([1, 2, 3, 4])
    publish([1, 2, 9])
    assert [known(tokens) for tokens in ([], [5], [1, 2, 3], [1, 2, 9, 9], [1, 2, 3, 4, 5])] == [
        0,
        0,
        3,
        3,
        4,
    ]


def test_only_committed_tokens_are_published(cache, publish, known):
    publish([*range(200)], committed=70)
    publish([7], committed=0)
    assert (known(range(200)), known([7]), cache.pool.used) == (70, 0, 2)


def test_a_longer_conversation_replaces_its_earlier_turns(cache, publish):
    for length in (50, 100, 150):
        publish([*range(length)])
    assert cache.pool.used == 3


def test_eviction_trims_the_oldest_entry_from_its_end(cache, index, publish, known):
    old, new = [*range(150)], [*range(1, 11)]
    publish(old)
    publish(new)
    lengths = []
    for pages in (1, 5, 1):
        assert index.evict(pages)
        lengths.append((known(old), known(new), cache.pool.used))
    assert lengths == [(128, 10, 3), (0, 10, 1), (0, 0, 0)] and not index.evict(1)


def test_the_number_of_entries_is_bounded(cache, publish, known):
    for token in range(MAX_ENTRIES + 1):
        publish([token])
    assert (known([0]), known([1]), cache.pool.used) == (0, 1, MAX_ENTRIES)


@pytest.mark.parametrize("seed", range(20))
def test_keys_agree_as_far_as_their_tokens_and_salts_do(seed):
    rng = random.Random(seed)
    base = [(rng.randrange(50), None) for _ in range(300)]

    def variant():
        items = base[: rng.choice([0, 64, 128, 300, rng.randrange(300)])]
        for place in rng.sample(range(len(items)), min(len(items), rng.randrange(3))):
            items[place] = rng.choice([(50, None), (items[place][0], b"image"), (items[place][0], b"other")])
        return items, PrefixKey.of(
            [token for token, _ in items], {n: s for n, (_, s) in enumerate(items) if s}
        )

    for _ in range(30):
        (first, one), (second, other) = variant(), variant()
        same = [left == right for left, right in zip(first, second, strict=False)]
        expected = [*same, False].index(False)
        assert one.common_length(other) == other.common_length(one) == expected
        pages = expected // PAGE_TOKENS
        assert one.digests[:pages] == other.digests[:pages] and not set(one.digests[pages:]) & set(
            other.digests
        )
