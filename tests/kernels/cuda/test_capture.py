"""What other threads and the collector do while a graph is being captured must not invalidate it."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends import create, needs_gpu

from sluice.kernels.cuda.runtime.launch import Module

pytestmark = needs_gpu


def capture_during(backend, disturb, monkeypatch):
    flags, bind = backend.allocate_shared(3), backend._driver._bind

    def disturbed(*arguments, **keywords):
        launch = bind(*arguments, **keywords)
        return lambda: (disturb(), launch())

    monkeypatch.setattr(backend._driver, "_bind", disturbed)
    backend.record(lambda: backend.signal(flags))()
    backend.fence()()
    assert flags[0] == 1


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_cuda_pinned_memory_can_be_freed_during_a_capture(monkeypatch, on_another_thread):
    backend = create("cuda")
    held = [backend.allocate_pinned(1 << 20)]

    def free():
        if on_another_thread:
            (thread := threading.Thread(target=held.clear)).start()
            thread.join()
        held.clear()

    capture_during(backend, free, monkeypatch)
    for thread in threading.enumerate():
        if thread.name == "sluice-free":
            thread.join()
    assert not held and gc.isenabled()


def test_cuda_another_model_can_load_and_unload_during_a_capture(monkeypatch):
    backend, other, closing = create("cuda"), create("cuda"), []

    def load():
        other._driver.prepare([Module.of("handoff.cu", NOT_YET_LOADED=1)])
        other.start_libraries()
        torch.empty(300 << 20, dtype=torch.uint8, device="cuda")[:4096].copy_(
            other.allocate_shared(1 << 22)[:4096]
        )
        other.fence()()
        torch.cuda.empty_cache()  # A calibration pass does this itself.

    with ThreadPoolExecutor(1) as pool:

        def disturb():
            pool.submit(load).result()
            closing.append(pool.submit(other.close))

        capture_during(backend, disturb, monkeypatch)
        closing[0].result()
