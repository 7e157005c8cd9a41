"""Opens the store that a plan calls for, and hands its weights to the model."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from sluice.engine.hardware import bandwidth
from sluice.engine.placement import Placement
from sluice.engine.settings import Settings
from sluice.layers.parameters import Stored

if TYPE_CHECKING:
    from sluice.kernels.store.host import HostStore


def move_cost(placement: Placement, settings: Settings) -> float:
    """See `HostStore`. A first measurement takes memory, so this comes before anything is allocated."""
    if settings.device == "cpu" or not placement.layout.caches:
        return 1.0
    return bandwidth.ram_bandwidth(settings.threads) / bandwidth.pcie_bandwidth()


def open_store(placement: Placement, on_load: Callable[[int], None], cost: float) -> "HostStore":
    from sluice.kernels.store.host import HostStore  # a card that holds every weight needs no CPU kernels

    return HostStore(placement.layout, on_load, cost)


def stored_weights(store: "HostStore", placement: Placement, settings: Settings) -> Stored:
    layout = placement.layout
    return Stored(
        dict(zip(placement.products, store.products, strict=True)),
        [store.experts(layer) for layer in range(len(layout.overflow.layers))],
        settings.prefetch and layout.caches_experts_in_ram,
    )
