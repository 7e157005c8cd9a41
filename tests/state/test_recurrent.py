from sluice.kernels.step import PADDING
from sluice.state.recurrent import RecurrentSequence, RecurrentSlots


def advance(slots, sequence):
    assert slots.reserve(sequence)
    route = sequence.source, sequence.target
    slots.commit(sequence)
    return route


def test_a_sequence_starts_from_nothing_and_then_runs_in_place():
    slots, sequence = RecurrentSlots(2), RecurrentSequence()
    assert [advance(slots, sequence) for _ in range(3)] == [(PADDING, 0), (0, 0), (0, 0)]
    slots.release(sequence)
    assert slots.used_slots == 0


def test_a_snapshot_is_read_and_never_written():
    slots, sequence = RecurrentSlots(3), RecurrentSequence()
    advance(slots, sequence)
    snapshot = slots.snapshot(sequence)
    branch = slots.restore(snapshot)
    assert [advance(slots, each) for each in (sequence, branch, sequence)] == [(0, 1), (0, 2), (1, 1)]
    for holder in (sequence, branch, snapshot):
        slots.release(holder)
    assert slots.used_slots == 0


def test_without_a_free_slot_only_the_last_holder_goes_on():
    slots, sequence = RecurrentSlots(1), RecurrentSequence()
    advance(slots, sequence)
    snapshot = slots.snapshot(sequence)
    assert not slots.reserve(sequence) and sequence == RecurrentSequence(0, PADDING)
    slots.release(snapshot)
    assert advance(slots, sequence) == (0, 0)


def test_a_reservation_is_made_once_and_can_be_given_back():
    slots, sequence = RecurrentSlots(2), RecurrentSequence()
    assert slots.reserve(sequence) and slots.reserve(sequence) and slots.used_slots == 1
    slots.release(sequence)
    assert slots.used_slots == 0
