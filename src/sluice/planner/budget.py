"""The budget of VRAM or RAM that the process may hold, and the error for a model that needs more."""

from dataclasses import dataclass

from sluice.errors import CapacityError
from sluice.system import available_ram, resident_ram
from sluice.util.rounding import ceil_div
from sluice.util.units import MIB

DRIFT_BYTES = 16 * MIB  # how much the process's own size may differ on the next run

# Caches would take all there is, so they leave other programs this much, or one part in HEADROOM_SHARE.
HEADROOM_BYTES = {"VRAM": 256 * MIB, "RAM": 1024 * MIB}
HEADROOM_SHARE = {"VRAM": 64, "RAM": 16}


class CrowdedError(CapacityError):
    """A model would run, but not beside the others that the process holds."""


@dataclass(frozen=True)
class Held:
    vram: int
    ram: int


@dataclass(frozen=True)
class Host:
    """The process's resident size, and all the RAM that it could have, in bytes."""

    resident: int
    capacity: int
    others: Held | None = None  # what other models hold, in a process that may hold several


def this_host() -> Host:
    resident = resident_ram()
    return Host(resident, resident + available_ram())


def mebibytes(size: int) -> int:
    return ceil_div(size, MIB)


def nonzero(parts: dict[str, int]) -> dict[str, int]:
    return {name: size for name, size in parts.items() if size}


@dataclass(frozen=True)
class Budget:
    memory: str  # VRAM or RAM
    capacity: int
    limit: int | None
    margin: int  # the bytes that caches leave of the total, as the process's own size is an estimate

    @property
    def total(self) -> int:
        return min(self.capacity, self.limit or self.capacity)

    def spare(self, needed: int) -> int:
        """Return the bytes that caches may take beyond the `needed` ones."""
        headroom = max(HEADROOM_BYTES[self.memory], self.capacity // HEADROOM_SHARE[self.memory])
        return max(0, min(self.total - self.margin, self.capacity - headroom) - needed)

    def check(self, model: str, needed: int, other_remedies: str) -> None:
        if needed <= self.total:
            return
        flag = f"--{self.memory.lower()}"
        if needed > self.capacity:
            shortage = f"only {self.capacity // MIB} MiB are free; close other programs"
            if self.memory == "VRAM" and self.limit is None:
                shortage += " or, if the card drives a display, claim its share with --vram"
        else:
            shortage = f"{flag} allows {self.total // MIB}; raise {flag} to {mebibytes(needed + DRIFT_BYTES)}"
        raise CapacityError(
            f"{model} needs {mebibytes(needed)} MiB of {self.memory}, but {shortage}{other_remedies}"
        )
