import random

import pytest
import torch

from sluice.cache.recurrent import RecurrentSequence, RecurrentSlots
from sluice.cache.storage import Ram, Storage
from sluice.kernels.step import PADDING


def new_slots(count, in_ram=0):
    ram = Ram(in_ram, lambda size: torch.empty(size, dtype=torch.uint8))
    return RecurrentSlots(Storage([torch.zeros(3, count, 2)], count, ram))


def advance(slots, sequence):
    assert slots.reserve(sequence)
    route = slots.route(sequence)
    slots.commit(sequence)
    return route


def test_a_sequence_starts_from_nothing_and_then_runs_in_place():
    slots, sequence = new_slots(2), RecurrentSequence()
    assert [advance(slots, sequence) for _ in range(3)] == [(PADDING, 0), (0, 0), (0, 0)]
    slots.release(sequence)
    assert slots.pool.used == 0


def test_a_snapshot_is_read_and_never_written():
    slots, sequence = new_slots(3), RecurrentSequence()
    advance(slots, sequence)
    snapshot = slots.snapshot(sequence)
    branch = slots.restore(snapshot)
    assert [advance(slots, each) for each in (sequence, branch, sequence)] == [(0, 1), (0, 2), (1, 1)]
    for holder in (sequence, branch, snapshot):
        slots.release(holder)
    assert slots.pool.used == 0


def test_without_a_free_slot_only_the_last_holder_goes_on():
    slots, sequence = new_slots(1), RecurrentSequence()
    advance(slots, sequence)
    snapshot = slots.snapshot(sequence)
    assert not slots.reserve(sequence) and sequence == RecurrentSequence(0, PADDING)
    slots.release(snapshot)
    assert advance(slots, sequence) == (0, 0)


def test_a_reservation_is_made_once_and_can_be_given_back():
    slots, sequence = new_slots(2), RecurrentSequence()
    assert slots.reserve(sequence) and slots.reserve(sequence) and slots.pool.used == 1
    slots.release(sequence)
    assert slots.pool.used == 0


def test_a_snapshot_makes_way_by_moving_to_ram():
    slots, sequence = new_slots(1, in_ram=2), RecurrentSequence()
    advance(slots, sequence)
    snapshot = slots.snapshot(sequence)
    assert advance(slots, sequence) == (0, 0) and slots.pool.place(snapshot) < 0
    assert slots.shortfall(slots.restore(snapshot)).hopeless


@pytest.mark.parametrize("in_ram", [0, 2, 6])
def test_random_transactions_keep_every_state(in_ram):
    """A state here counts up from a random start."""
    slots, choose = new_slots(3, in_ram), random.Random(0)
    (states,), sequences, snapshots = slots.pool._storage._tensors, {}, []
    for number in range(3000):
        action = choose.choice(["start", "step", "step", "step", "snapshot", "restore", "release", "release"])
        key = choose.choice(list(sequences)) if sequences else None
        if action == "start" and len(sequences) < 3:
            sequences[number] = RecurrentSequence(), None
        elif action == "step" and sequences and slots.reserve(sequences[key][0]):
            sequence, value = sequences[key]
            source, target = slots.route(sequence)
            assert target >= 0 and (
                source == PADDING if value is None else (states[:, source] == value).all()
            )
            states[:, target] = value = number * 100 if value is None else value + 1
            slots.commit(sequence)
            sequences[key] = sequence, value
        elif action == "snapshot" and sequences and sequences[key][1] is not None:
            snapshots.append((slots.snapshot(sequences[key][0]), sequences[key][1]))
        elif action == "restore" and snapshots and len(sequences) < 3:
            snapshot, value = choose.choice(snapshots)
            sequences[number] = slots.restore(snapshot), value
        elif action == "release" and sequences and choose.random() < 0.6:
            slots.release(sequences.pop(key)[0])
        elif action == "release" and snapshots:
            slots.release(snapshots.pop(choose.randrange(len(snapshots)))[0])
    for holder, _ in [*sequences.values(), *snapshots]:
        slots.release(holder)
    assert slots.pool.used == 0 and bool(slots.pool.restored) == bool(in_ram)
