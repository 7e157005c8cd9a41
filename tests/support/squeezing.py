"""Offloads the weights of tiny models, which are so much smaller than the process that no budget could."""

from contextlib import contextmanager

import engines
import pytest

from sluice.engine import loaded
from sluice.offload import placement
from sluice.offload.hot_experts import HotExperts
from sluice.planner import plan

TRANSFER_BYTES = 96 << 10  # A tiny matrix then has several weight chunks.


class Forgetful(HotExperts):
    def save(self):
        pass

    def _read(self):
        return None


@contextmanager
def squeezing(vram=0.0, ram=0.0, remember=False):
    """Give each memory the least room that is accepted, and then its share of the movable weights.

    Without a card, `vram` is ignored. As a pair, it is the shares of the dense matmuls and of the experts.
    Hot experts outlast the engine only with `remember`, so that no test depends on an earlier one.
    """
    place = placement.Placer.place

    def place_in_less(placer, vram_room, ram_room):
        dense, experts = vram if isinstance(vram, tuple) else (vram, vram)
        if vram_room is not None:
            vram_room = placer.least_vram + int(dense * (placer.movable_bytes - placer.routed_bytes))
            vram_room += int(experts * placer.routed_bytes)
        return place(placer, vram_room, placer.least_ram(vram_room) + int(ram * placer.movable_bytes))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan._Planner, "resident", lambda planner: None)
        patch.setattr(placement.Placer, "place", place_in_less)
        patch.setattr(placement, "MIN_TRANSFER_BYTES", TRANSFER_BYTES)
        if not remember:
            patch.setattr(loaded, "HotExperts", Forgetful)
        yield


@contextmanager
def squeezed(model, mode, *, vram=0.0, ram=0.0, audit=True, remember=False, **settings):
    with squeezing(vram, ram, remember):
        engine = engines.load(model, mode, **settings)
    with engine:
        yield engine
        if audit:
            engines.assert_nothing_leaked(engine)
