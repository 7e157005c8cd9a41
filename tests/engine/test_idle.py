"""What the loop does between requests."""

import threading

from engines import paused, scheduler_of


def test_idle_work_waits_until_requests_have_stopped_coming(load, monkeypatch):
    engine, worked = load("cpu"), threading.Event()
    monkeypatch.setattr("sluice.engine.loop.QUIET_SECONDS", 3600)
    with paused(engine):
        scheduler_of(engine).use_idle_moment = worked.set
    for _ in range(2):
        engine.generate([5, 6, 7], max_tokens=1)
    assert not worked.is_set()
    monkeypatch.setattr("sluice.engine.loop.QUIET_SECONDS", 0.001)
    engine.generate([5, 6, 7], max_tokens=1)
    assert worked.wait(60)
