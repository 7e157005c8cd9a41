"""Plans a model in a process that has held other models, or still holds them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sluice.planner.budget import CrowdedError, Held, Host
from sluice.planner.plan import HOST_GROWTH_BYTES, MemoryPlan
from sluice.system import available_ram, resident_ram


@dataclass(frozen=True)
class Neighbours:
    """The other models of a process. `evict` returns once one of them has been unloaded."""

    plans: Callable[[], Sequence[MemoryPlan]]
    evict: Callable[[], None]


@dataclass(frozen=True)
class Process:
    neighbours: Neighbours | None = None
    bare_ram: int = field(default_factory=lambda: resident_ram())  # its size before the first model

    def fit(self, plan: Callable[[Host], MemoryPlan], device: str, *, evict: bool = True) -> MemoryPlan:
        """Return the plan for this process, after evicting as many neighbours as it takes, if it may."""
        while True:
            try:
                return plan(self._host(device))
            except CrowdedError:
                if not evict:
                    raise
                assert self.neighbours
                self.neighbours.evict()

    def _host(self, device: str) -> Host:
        """A neighbour counts in full, although its cache takes RAM only as it fills.

        Every plan allows for the process to grow, so growth that has already happened must not count twice.
        """
        resident, others = resident_ram(), None
        if self.neighbours:
            plans = self.neighbours.plans()
            others = Held(sum(each.vram_bytes for each in plans), sum(each.ram_bytes for each in plans))
        expected = min(resident, self.bare_ram) + (others.ram if others else 0)
        return Host(max(expected, resident - HOST_GROWTH_BYTES[device]), resident + available_ram(), others)
