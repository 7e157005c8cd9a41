"""The transactions of the paged KV cache. Each cell here holds the token that was written to it."""

import random

import pytest
import torch
from engines import on_each_device

from sluice.kernels.step import PAGE_TOKENS
from sluice.state.kv import KvCache, KvSequence


def new_cache(pages, device="cpu"):
    return KvCache(torch.full((2, pages, 2, 1, PAGE_TOKENS, 2), -1, dtype=torch.float16, device=device))


def write(cache, sequence, tokens):
    """Reserve and fill cells as a step does, and commit nothing."""
    if not cache.reserve(sequence, len(tokens)):
        return False
    for position, token in enumerate(tokens, sequence.length):
        cache.storage[:, sequence.pages[position // PAGE_TOKENS], :, :, position % PAGE_TOKENS] = token
    return True


def appended(cache, sequence, tokens):
    assert write(cache, sequence, tokens)
    cache.commit(sequence, len(tokens))
    return sequence


def read(cache, holder):
    cells = cache.storage[:, list(holder.pages)].permute(1, 4, 0, 2, 3, 5).flatten(2).flatten(0, 1)
    cells = cells[: holder.length]
    assert (cells == cells[:, :1]).all(), "layers, keys and values disagree"
    return cells[:, 0].int().tolist()


def test_a_reservation_that_fails_changes_nothing():
    cache = new_cache(3)
    sequence = appended(cache, KvSequence(), range(70))
    assert cache.shortfall(sequence, 123) == 1 and not cache.reserve(sequence, 123)
    assert (sequence.pages, sequence.length, cache.used_pages) == ([0, 1], 70, 2)
    assert cache.reserve(sequence, 122) and cache.reserve(sequence, 1)
    assert (sequence.length, cache.used_pages) == (70, 3)
    cache.release(sequence)
    assert cache.used_pages == 0


@on_each_device
@pytest.mark.parametrize("count", [0, 1, 3, 10])
def test_a_commit_keeps_only_the_accepted_cells(device, count):
    cache = new_cache(2, device)
    sequence = appended(cache, KvSequence(), range(62))
    write(cache, sequence, range(100, 110))
    cache.commit(sequence, count)
    assert read(cache, appended(cache, sequence, [7])) == [*range(62), *range(100, 100 + count), 7]


@on_each_device
@pytest.mark.parametrize("length", [0, 10, 64, 70, 100])
def test_a_restored_sequence_shares_whole_pages_and_copies_a_partial_one(device, length):
    cache = new_cache(4, device)
    original = appended(cache, KvSequence(), range(100))
    snapshot = cache.snapshot(original, 100)
    cache.release(original)
    branch = appended(cache, cache.restore(snapshot, length), [500, 501])
    assert cache.used_pages == 3
    assert (read(cache, snapshot), read(cache, branch)) == ([*range(100)], [*range(length), 500, 501])


def test_random_transactions_keep_every_holder_intact():
    cache, choose = new_cache(12), random.Random(0)
    sequences, snapshots, refusals = [], [], 0  # each with the tokens that it should hold
    for _ in range(400):
        action = choose.choice(
            ["start", "write", "write", "write", "snapshot", "restore", "release", "release"]
        )
        if action == "start":
            sequences.append((KvSequence(), []))
        elif action == "write" and sequences:
            sequence, tokens = choose.choice(sequences)
            span = choose.choices(range(2000), k=choose.randint(1, 90))
            count = choose.randint(0, len(span))
            if write(cache, sequence, span):
                cache.commit(sequence, count)
                tokens += span[:count]
            else:
                refusals += 1
        elif action == "snapshot" and sequences:
            sequence, tokens = choose.choice(sequences)
            length = choose.randint(0, len(tokens))
            snapshots.append((cache.snapshot(sequence, length), tokens[:length]))
        elif action == "restore" and snapshots:
            snapshot, tokens = choose.choice(snapshots)
            length = choose.randint(0, len(tokens))
            sequences.append((cache.restore(snapshot, length), tokens[:length]))
        elif action == "release" and (holders := choose.choice([sequences, snapshots])):
            cache.release(holders.pop(choose.randrange(len(holders)))[0])
        assert all(read(cache, holder) == tokens for holder, tokens in sequences + snapshots)
        assert cache.used_pages == len({page for holder, _ in sequences + snapshots for page in holder.pages})
    assert refusals
