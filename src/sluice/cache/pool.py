"""A pool of numbered items, which are KV pages or recurrent states, shared by reference counts.

A running sequence *uses* an item, which must then be on the device for its steps. A snapshot only *holds* it.
Items that nothing uses stay on the device until their places are needed, and then move to RAM, the least
recently used first. An item keeps its number wherever it is.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from sluice.cache.storage import Storage

SPARE_RAM_PLACES = 1  # Two items swap through this place.


class Shortfall(NamedTuple):
    """The reason why a reservation fails."""

    items: int  # the number of items that must be freed
    hopeless: bool  # whether running sequences use those items, so that dropping snapshots cannot help


class Pool:
    def __init__(self, storage: Storage) -> None:
        self._storage, self.size, self.spills = storage, storage.places, storage.ram_places > SPARE_RAM_PLACES
        numbers = storage.places + storage.ram_places
        self._references, self._users, self._places = [0] * numbers, [0] * numbers, [0] * numbers
        # The free lists are heaps, as taking the lowest first keeps the rest of the memory untouched.
        self._free_numbers = list(range(numbers))
        self._free, self._free_ram = list(range(storage.places)), list(range(storage.ram_places))
        self._idle: OrderedDict[int, None] = OrderedDict()  # unused items on the device, in eviction order
        self._used_in_ram: set[int] = set()
        self.item_bytes = storage.place_bytes
        self.spilled = self.restored = 0
        storage.set_ram_in_use(False)

    @property
    def on_device(self) -> int:
        return self.size - len(self._free)

    @property
    def in_ram(self) -> int:
        return self._storage.ram_places - len(self._free_ram)

    @property
    def used(self) -> int:
        """The number of items, on the device and in RAM."""
        return self.on_device + self.in_ram

    def references(self, item: int) -> int:
        return self._references[item]

    def place(self, item: int) -> int:
        return self._places[item]

    def places(self, items: Iterable[int]) -> list[int]:
        return list(map(self._places.__getitem__, items))

    def pin_ahead(self) -> bool:
        """Pin more RAM, towards enough for every idle item to move there. Return False once there is."""
        return self._storage.pin_towards(self.in_ram + len(self._idle) - len(self._free))

    def read(self, item: int, out: Tensor) -> list[Tensor]:
        """Copy an item's bytes to the host, and return their views as the item's part of each tensor."""
        self._storage.read(self._places[item], out)
        return self._storage.parts(out) if self.item_bytes else []

    def write(self, item: int, flat: Tensor) -> None:
        self._storage.write(self._places[item], flat)

    # References

    def hold(self, item: int) -> None:
        self._references[item] += 1

    def drop(self, item: int) -> None:
        self._references[item] -= 1
        if self._references[item] == 0:
            self._idle.pop(item, None)
            self._vacate(self._places[item])
            heapq.heappush(self._free_numbers, item)

    def use(self, item: int) -> None:
        """Turn a hold into a use."""
        self._users[item] += 1
        self._idle.pop(item, None)
        if self._places[item] < 0:
            self._track(item)

    def leave(self, item: int) -> None:
        """Turn a use into a hold."""
        self._users[item] -= 1
        if self._places[item] < 0:
            self._track(item)
        elif self._users[item] == 0:
            self._idle[item] = None

    # Allocation. A `shortfall` of no items must cover each change, and changes come in this order.

    def shortfall(
        self, *, leaving: int = 0, returning: int = 0, copied: int | None = None, new: int = 0
    ) -> Shortfall:
        """Count what is missing for an `exchange`, then `make_own` of `copied`, then `take` of `new`."""
        idle = len(self._idle) + leaving
        if copied is not None:
            new, idle = new + 1, idle + (self._users[copied] == 1 and self._places[copied] >= 0)
        moving = max(leaving, returning + new - len(self._free))
        room = max(0, len(self._free_ram) - SPARE_RAM_PLACES) + returning
        return Shortfall(max(0, moving - min(idle, room)), moving > idle)

    def exchange(self, leaving: Sequence[int], returning: Sequence[int]) -> None:
        """Move the used items of `leaving` to RAM, and those of `returning` back to the device."""
        for item, other in zip(leaving, returning, strict=False):
            self._spill(item)
            self._restore(other)
        for item in returning[len(leaving) :]:
            self._restore(item)
        for item in leaving[len(returning) :]:
            self._spill(item)

    def make_own(self, item: int) -> int:
        """Trade the use of a shared item for that of a copy on the device."""
        self.leave(item)
        copy = self.take()
        self.restored += self._places[item] < 0
        self._storage.copy(self._places[item], self._places[copy])
        self.drop(item)
        return copy

    def take(self) -> int:
        """Allocate a new item on the device, and use it."""
        place, item = self._free_place(), heapq.heappop(self._free_numbers)
        self._references[item], self._users[item], self._places[item] = 1, 1, place
        return item

    def _free_place(self) -> int:
        if not self._free:
            self._spill(self._idle.popitem(last=False)[0])
        return heapq.heappop(self._free)

    def _spill(self, item: int) -> None:
        self._move(item, -1 - heapq.heappop(self._free_ram))
        self.spilled += 1

    def _restore(self, item: int) -> None:
        self._move(item, self._free_place())
        self.restored += 1

    def _move(self, item: int, place: int) -> None:
        self._storage.copy(self._places[item], place)
        self._vacate(self._places[item])
        self._places[item] = place
        self._track(item)

    def _track(self, item: int) -> None:
        """Tell the storage whether steps have anything to read in RAM."""
        if self._users[item] and self._places[item] < 0:
            self._used_in_ram.add(item)
        else:
            self._used_in_ram.discard(item)
        self._storage.set_ram_in_use(bool(self._used_in_ram))

    def _vacate(self, place: int) -> None:
        heapq.heappush(*((self._free, place) if place >= 0 else (self._free_ram, -1 - place)))
