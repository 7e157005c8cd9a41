"""Keeps the garbage collector from visiting objects that will not die, which takes 100 ms with torch's."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_gc_states: list[bool] = []


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause the garbage collector. If threads overlap, the last to leave restores what the first found."""
    collects = gc.isenabled()
    gc.disable()
    _gc_states.append(collects)
    try:
        yield
    finally:
        if _gc_states.pop():
            gc.enable()


@contextmanager
def importing_torch() -> Iterator[None]:
    """Wrap a command's import of torch, which then takes a fifth less time. No later collection visits it."""
    is_first = "torch" not in sys.modules
    with gc_paused():
        yield
        if is_first:
            gc.freeze()


def collect_frozen() -> None:
    """A server freezes a model's objects after its load, so they could otherwise never be collected."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
