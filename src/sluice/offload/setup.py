"""Opens the store that a plan calls for, and hands its weights to the model."""

from collections.abc import Callable

from sluice.kernels.backend import Backend
from sluice.kernels.operands import Limits
from sluice.layers.parameters import Offloaded
from sluice.offload.placement import Placement
from sluice.settings import Settings
from sluice.system import bandwidth

# Predicting takes the card a little time at each layer. Prefetching into the CPU's caches repays that if more
# than this share of the experts is only in RAM.
WARMED_SHARE = 1 / 3


def move_cost(placement: Placement, settings: Settings) -> float:
    """Return `OffloadStore`'s `move_cost`. Call this before allocating, since measuring takes memory."""
    if settings.device == "cpu" or not placement.layout.caches:
        return 1.0
    return bandwidth.ram_bandwidth(settings.threads) / bandwidth.pcie_bandwidth()


def load_offloaded(
    placement: Placement,
    backend: Backend,
    limits: Limits,
    settings: Settings,
    cost: float,
    on_load: Callable[[int], None],
) -> Offloaded:
    """Open the store and attach it to the back end. `cost` comes from `move_cost`."""
    # This is imported late, since a card that holds every weight needs no CPU kernels.
    from sluice.kernels.offload.store import OffloadStore

    # The table comes first, because the store pins all the RAM that the driver allows.
    table = backend.load_table(placement.embedding) if placement.embedding else None
    layout = placement.layout
    store = OffloadStore(layout, on_load, cost)
    backend.attach(store, limits)
    misses_often = layout.vram_bytes > 0 and layout.experts.ram > layout.experts.total * WARMED_SHARE
    return Offloaded(
        dict(zip(placement.matmuls, store.matmuls, strict=True)),
        [store.experts(layer) for layer in range(len(layout.overflow.layers))],
        settings.prefetch and (layout.caches_experts_in_ram or misses_often),
        table,
    )
