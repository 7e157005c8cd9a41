"""The transactions of the paged KV cache. Each KV entry here holds the token that was written to it."""

import random

import backends
import pytest
import torch
from engines import on_each_device

from sluice.cache import storage
from sluice.cache.kv import KvCache, KvSequence
from sluice.cache.storage import Ram, Storage
from sluice.errors import CapacityError
from sluice.kernels.backend import Backend
from sluice.kernels.step import PAGE_TOKENS


def new_cache(pages, device="cpu", in_ram=0):
    """Return a cache with a draft's KV entries beside the model's."""
    tensors = [
        torch.full((layers, pages, PAGE_TOKENS), -1, dtype=torch.int16, device=device) for layers in (3, 1)
    ]
    allocate = backends.create("cuda" if device == "cuda" else "reference").allocate_pinned
    return KvCache(Storage(tensors, pages, Ram(in_ram, allocate)))


def write(cache, sequence, tokens):
    """Reserve and fill KV entries as a step does, and commit nothing."""
    if not cache.reserve(sequence, len(tokens)):
        return False
    table = torch.tensor(cache.page_table(sequence))
    in_ram = max(0, len(table) - cache.total_pages)
    assert (
        (table[:in_ram] < 0).all()
        and (table[in_ram:] >= 0).all()
        and in_ram <= sequence.length // PAGE_TOKENS
    )
    positions = torch.arange(len(tokens)) + sequence.length
    for tensor in cache.pool._storage._tensors:
        tensor[:, table[positions // PAGE_TOKENS], positions % PAGE_TOKENS] = torch.tensor(tokens).to(tensor)
    return True


def appended(cache, sequence, tokens):
    assert write(cache, sequence, tokens)
    cache.commit(sequence, len(tokens))
    return sequence


def read(cache, holder):
    kept = cache.pool._storage
    on_device = torch.cat(list(kept._tensors)).cpu().movedim(0, 1)
    in_ram = [torch.cat(parts, 1) for parts in reversed(kept._segments)]
    pages = torch.cat([on_device, *(segment.flip(0) for segment in in_ram)])
    kv_entries = pages[cache.pool.places(holder.pages)].movedim(1, 2).flatten(0, 1)[: holder.length]
    assert (kv_entries == kv_entries[:, :1]).all(), "layers disagree"
    return kv_entries[:, 0].tolist()


def test_a_reservation_that_fails_changes_nothing():
    cache = new_cache(3)
    sequence = appended(cache, KvSequence(), range(70))
    assert cache.shortfall(sequence, 123) == (1, False) and not cache.reserve(sequence, 123)
    assert (sequence.pages, sequence.length, cache.pool.used) == ([0, 1], 70, 2)
    assert cache.reserve(sequence, 122) and cache.reserve(sequence, 1)
    assert (sequence.length, cache.pool.used) == (70, 3)
    cache.release(sequence)
    assert cache.pool.used == 0


@on_each_device
@pytest.mark.parametrize("count", [0, 1, 3, 10])
def test_a_commit_keeps_only_the_accepted_entries(device, count):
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
    assert cache.pool.used == 3
    assert (read(cache, snapshot), read(cache, branch)) == ([*range(100)], [*range(length), 500, 501])


def test_idle_pages_move_to_ram_last_first_and_come_back():
    cache = new_cache(3, in_ram=4)
    first = appended(cache, KvSequence(), range(150))
    snapshot = cache.snapshot(first, 150)
    assert cache.shortfall(KvSequence(), 1).hopeless
    cache.release(first)
    second = appended(cache, KvSequence(), range(1000, 1100))
    assert [place < 0 for place in cache.pool.places(snapshot.pages)] == [False, True, True]
    cache.release(second)
    assert read(cache, appended(cache, cache.restore(snapshot, 140), [7])) == [*range(140), 7]
    assert (cache.pool.spilled, cache.pool.restored, cache.pool.in_ram) == (2, 2, 1)


def test_ram_is_pinned_ahead_only_for_what_may_soon_move(monkeypatch):
    monkeypatch.setattr(storage, "SEGMENT_BYTES", 1)
    cache, sequence, pinned = new_cache(8, in_ram=20), KvSequence(), []
    for _ in range(2):
        snapshot = cache.snapshot(appended(cache, sequence, range(3 * PAGE_TOKENS)), sequence.length)
        cache.release(sequence)
        pinned.append(len(list(iter(cache.pool.pin_ahead, False))))
        sequence = cache.restore(snapshot, snapshot.length)
    assert pinned == [0, 4]


def test_ram_that_cannot_be_pinned_is_used_with_a_warning(monkeypatch):
    def refuse(self, size):
        raise CapacityError("no more")

    monkeypatch.setattr(Backend, "allocate_pinned", refuse)
    cache = new_cache(2, in_ram=3)
    sequence = appended(cache, KvSequence(), range(128))
    with pytest.warns(RuntimeWarning, match="pins no more RAM"):
        assert read(cache, appended(cache, sequence, [7])) == [*range(128), 7]


def test_a_sequence_outgrows_the_device_until_ram_is_full_too():
    cache, sequence = new_cache(3, in_ram=5), KvSequence()
    while write(cache, sequence, range(sequence.length, sequence.length + 32)):
        cache.commit(sequence, 32)
    assert read(cache, sequence) == [*range(7 * PAGE_TOKENS)] and cache.pool.restored == 0


@on_each_device
@pytest.mark.parametrize(("pages", "in_ram"), [(12, 0), (8, 2), (4, 12), (3, 40)])
def test_random_transactions_keep_every_holder_intact(monkeypatch, device, pages, in_ram):
    monkeypatch.setattr(storage, "SEGMENT_BYTES", 3 * 4 * PAGE_TOKENS * 2)  # three pages
    monkeypatch.setattr(storage, "BOUNCE_BYTES", 2 * PAGE_TOKENS * 2)  # two layers
    cache, choose = new_cache(pages, device, in_ram), random.Random(0)
    sequences, snapshots, refusals = [], [], 0  # each with the tokens that it should hold
    for _ in range(1000):
        action = choose.choice(
            ["start", "write", "write", "write", "snapshot", "restore", "release", "release"]
        )
        if action == "start" and len(sequences) < 2:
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
        elif action == "restore" and snapshots and len(sequences) < 3:
            snapshot, tokens = choose.choice(snapshots)
            length = choose.randint(0, len(tokens))
            sequences.append((cache.restore(snapshot, length), tokens[:length]))
        elif action == "release" and (holders := choose.choice([sequences, snapshots])):
            cache.release(holders.pop(choose.randrange(len(holders)))[0])
        assert all(read(cache, holder) == tokens for holder, tokens in sequences + snapshots)
        assert cache.pool.used == len({page for holder, _ in sequences + snapshots for page in holder.pages})
    assert refusals and bool(cache.pool.restored) == bool(in_ram)
