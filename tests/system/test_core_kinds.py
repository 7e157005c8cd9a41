"""Threads keep to their kind of core. One of this machine's processors stands for each kind."""

import os
import sys
from pathlib import Path

import pytest
import torch

from sluice import InputError
from sluice.system import core_kinds
from sluice.system.core_kinds import CoreKinds, place_threads

TOKENS = list(range(3, 83))


@pytest.fixture
def hybrid(monkeypatch):
    if sys.platform == "win32":
        from sluice.portability.windows_hardware import cpu_sets

        numbers = [each.id for each in cpu_sets()]
    else:
        numbers = sorted(os.sched_getaffinity(0))
    if len(numbers) < 2:
        pytest.skip("needs two processors")
    monkeypatch.setattr(core_kinds, "detect_core_kinds", lambda: CoreKinds(numbers[:1], numbers[1:2] * 3, 1))
    yield numbers[:2]
    monkeypatch.undo()
    place_threads()


def workers():
    tasks = Path("/proc/self/task").glob("*")
    return {int(task.name) for task in tasks if (task / "comm").read_text() == "sluice-cpu\n"}


@pytest.mark.parametrize("threads", [2, 5])
def test_placement_changes_no_logit(load, hybrid, monkeypatch, threads):
    placed = load("cpu", threads=threads).logits(TOKENS)
    monkeypatch.setenv(core_kinds.VARIABLE, " OFF ")
    assert torch.equal(placed, load("cpu", threads=threads).logits(TOKENS))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_fill_the_efficiency_cores_before_second_threads(load, hybrid):
    everywhere, earlier = os.sched_getaffinity(0), workers()
    engine = load("cpu", threads=5)
    engine.logits(TOKENS)
    while len(workers() - earlier) < 4:  # A worker names itself once it is placed.
        os.sched_yield()
    places = sorted(sorted(os.sched_getaffinity(task)) for task in workers() - earlier)
    assert places == [hybrid[:1], *[hybrid[1:]] * 3]
    assert os.sched_getaffinity(engine._loaded.loop._thread.native_id) == everywhere


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv(core_kinds.VARIABLE, "fast")
    with pytest.raises(InputError, match="SLUICE_CPU_HYBRID is 'fast'; set it to on or off"):
        place_threads()
