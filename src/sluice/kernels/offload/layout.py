"""Divides the store's RAM and VRAM among the offloaded weights. It allocates nothing.

RAM goes to dense matrices first, since every token needs all of them, and the rest caches experts. The
store's VRAM holds two staging buffers, through which weights are streamed, and then a cache of experts.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from sluice.kernels.offload.usage import ByTier
from sluice.quant.weight import Weight
from sluice.util.rounding import ceil_div, round_up

SECTOR_BYTES = 4096  # must match csrc/disk/reader.h
PLACE_BYTES = 256  # this and the next two must match csrc/offload/host_queue.h
STAGING_BUFFERS = 2
MAX_LOAD_EXPERTS = 128

MAX_CHUNK_BYTES = 64 << 20
CHUNK_ROW_MULTIPLE = 32
MIN_SLOTS = 2  # the fewest slots in a ring or a RAM cache: one is read into while the other is used
RING_SLOTS = 8
RING_SHARE = 4  # the ring takes at most 1 / RING_SHARE of the RAM for dense matrices

Sizes = tuple[int, ...]  # the bytes of one expert's gate, up and down matrices


class Slots(NamedTuple):
    first: int
    size: int
    number: int

    @property
    def end(self) -> int:
        return self.first + self.size * self.number


@dataclass(frozen=True)
class WeightChunk:
    weight: Weight
    first_row: int
    rows: int

    @property
    def size(self) -> int:
        return self.rows * self.weight.row_bytes


@dataclass(frozen=True)
class Cache:
    """The expert cache of the layers whose experts have `sizes`. If `ram` has no slots, all are in RAM."""

    sizes: Sizes
    rooms: Sizes  # the bytes that each matrix has in a RAM slot
    experts: int
    ram: Slots
    vram: Slots
    load_experts: int  # the most experts that go to the GPU in one load

    @property
    def ram_offsets(self) -> list[int]:
        return [0, *accumulate(self.rooms)][:-1]

    @property
    def vram_offsets(self) -> list[int]:
        return [0, *accumulate(round_up(size, PLACE_BYTES) for size in self.sizes)][:-1]


@dataclass(frozen=True)
class OffloadLayout:
    """Where each offloaded weight lies. Offsets are bytes from the start of the store's RAM or VRAM."""

    overflow: "Overflow"
    chunk_offsets: list[int | None]  # None for a chunk that is read from disk at every step
    ring: Slots
    stack_offsets: list[list[int]]  # RAM offsets by layer and matrix; empty unless RAM has every expert
    caches: dict[Sizes, Cache]
    staging_buffers: Slots
    ram_bytes: int
    vram_bytes: int

    @property
    def dense(self) -> ByTier:
        chunks = zip(self.overflow.chunks, self.chunk_offsets, strict=True)
        held = sum(chunk.size for chunk, offset in chunks if offset is not None)
        return ByTier(0, held, sum(chunk.size for chunk in self.overflow.chunks) - held)

    @property
    def experts(self) -> ByTier:
        total = ByTier()
        for sizes, cache in self.caches.items():
            in_vram = cache.vram.number
            in_ram = min(cache.experts - in_vram, cache.ram.number or cache.experts)
            total += ByTier(
                *(sum(sizes) * count for count in (in_vram, in_ram, cache.experts - in_vram - in_ram))
            )
        return total

    @property
    def caches_experts_in_ram(self) -> bool:
        return bool(self.caches) and not self.stack_offsets

    @property
    def loaded_bytes(self) -> int:
        """The bytes of the weights that are read once and then stay in RAM."""
        return self.dense.ram + (self.experts.total if self.stack_offsets else 0)

    @property
    def reads_disk(self) -> bool:
        return self.caches_experts_in_ram or self.ring.number > 0


@dataclass(frozen=True)
class Overflow:
    """The offloaded weights. Each kind is listed in the order in which a step uses them."""

    matmuls: Sequence[Sequence[Weight]]
    layers: Sequence[Sequence[Weight]]  # each MoE layer's gate, up and down stacks
    used: int  # experts per token in each layer
    transfer_bytes: int  # the most bytes per read or copy, unless one expert or a few rows are larger

    @cached_property
    def chunks(self) -> list[WeightChunk]:
        size = min(self.transfer_bytes, MAX_CHUNK_BYTES)
        return [chunk for matmul in self.matmuls for weight in matmul for chunk in _cut(weight, size)]

    @property
    def staging_buffer_bytes(self) -> int:
        sizes = [_vram_slot(sizes) for sizes in self._kinds]
        layers = [
            size * min(MAX_LOAD_EXPERTS, ceil_div(self.layers[0][0].shape[0], STAGING_BUFFERS))
            for size in sizes
        ]
        wanted = min(self.transfer_bytes, max(layers, default=0))
        return round_up(max([wanted, *sizes, *(chunk.size for chunk in self.chunks)]), PLACE_BYTES)

    @property
    def least_ram(self) -> int:
        return self._least_dense + self._cache_bytes(MIN_SLOTS)

    def lay_out(self, ram_bytes: int, vram_bytes: int | None) -> OffloadLayout:
        """Lay the weights out within the given budgets.

        `ram_bytes` is at least `least_ram`. `vram_bytes` covers the staging buffers, or is None on the CPU.
        """
        # Slots for two tokens' experts keep the drive busy, which beats keeping a few more matrices in RAM.
        for_dense = max(self._least_dense, ram_bytes - self._cache_bytes(max(MIN_SLOTS, 2 * self.used)))
        chunk_offsets, ring = self._lay_out_chunks(for_dense)
        staging_buffers = Slots(0, 0 if vram_bytes is None else self.staging_buffer_bytes, STAGING_BUFFERS)
        ram_at, vram_at = ring.end + (self._ring_scratch if ring.number else 0), staging_buffers.end

        stack_offsets: list[list[int]] = []
        ram_slots = dict.fromkeys(self._kinds, 0)
        if ram_bytes - ram_at >= self._full_experts:
            for layer in self.layers:
                *offsets, ram_at = accumulate((_held(weight.nbytes) for weight in layer), initial=ram_at)
                stack_offsets.append(offsets)
        else:
            slot_bytes = {kind: sum(rooms) for kind, rooms in self._rooms.items()}
            ram_slots = self._share(ram_bytes - ram_at - sum(self._scratch.values()), slot_bytes, MIN_SLOTS)
        vram_slots = self._share(
            (vram_bytes or 0) - vram_at, {kind: _vram_slot(kind) for kind in self._kinds}, 0
        )

        caches = {}
        for sizes, experts in self._kinds.items():
            ram = Slots(ram_at, sum(self._rooms[sizes]), ram_slots[sizes])
            vram = Slots(vram_at, _vram_slot(sizes), vram_slots[sizes])
            # A whole load must fit in RAM at once, together with the previous load.
            load = min(
                MAX_LOAD_EXPERTS, staging_buffers.size // vram.size, ram.number // MIN_SLOTS or experts
            )
            caches[sizes] = Cache(sizes, self._rooms[sizes], experts, ram, vram, load)
            ram_at, vram_at = ram.end + (self._scratch[sizes] if ram.number else 0), vram.end
        return OffloadLayout(
            self, chunk_offsets, ring, stack_offsets, caches, staging_buffers, ram_at, vram_at
        )

    # Dense matrices

    @cached_property
    def _full_dense(self) -> int:
        return sum(_held(chunk.size) for chunk in self.chunks)

    @cached_property
    def _fixed_dense(self) -> int:
        """The bytes of weights that are computed at load time, and so cannot be reread at each step."""
        return sum(_held(chunk.size) for chunk in self.chunks if not chunk.weight.locate)

    @cached_property
    def _ring_slot(self) -> int:
        firsts = (chunk for chunk in self.chunks if chunk.weight.locate and chunk.first_row == 0)
        return max((_read_room(chunk.weight, chunk.rows) for chunk in firsts), default=SECTOR_BYTES)

    @cached_property
    def _ring_scratch(self) -> int:
        """Repacking takes one more slot."""
        return self._ring_slot * any(weight.packing for matmul in self.matmuls for weight in matmul)

    @property
    def _least_dense(self) -> int:
        return min(self._full_dense, self._fixed_dense + MIN_SLOTS * self._ring_slot + self._ring_scratch)

    def _lay_out_chunks(self, room: int) -> tuple[list[int | None], Slots]:
        """Spread the resident chunks among the streamed ones, so that the drive reads while they run."""
        spare, slots = room - self._fixed_dense, 0
        if room < self._full_dense:
            spare -= self._ring_scratch
            slots = max(MIN_SLOTS, min(RING_SLOTS, spare // RING_SHARE // self._ring_slot))
            spare -= slots * self._ring_slot
        offsets: list[int | None] = []
        at = seen = kept = 0
        for chunk in self.chunks:
            size = _held(chunk.size)
            if chunk.weight.locate:
                seen += size
                if (kept + size) * (self._full_dense - self._fixed_dense) > seen * spare:
                    offsets.append(None)
                    continue
                kept += size
            offsets.append(at)
            at += size
        return offsets, Slots(at, self._ring_slot, slots)

    # Experts

    @cached_property
    def _kinds(self) -> Counter[Sizes]:
        """The number of experts of each size."""
        kinds: Counter[Sizes] = Counter()
        for layer in self.layers:
            kinds[expert_sizes(layer)] += layer[0].shape[0]
        return kinds

    @cached_property
    def _rooms(self) -> dict[Sizes, Sizes]:
        rooms: dict[Sizes, Sizes] = {}
        for layer in self.layers:
            kind, own = expert_sizes(layer), tuple(_read_room(stack, stack.shape[1]) for stack in layer)
            rooms[kind] = tuple(map(max, own, rooms.get(kind, own)))
        return rooms

    @cached_property
    def _scratch(self) -> Counter[Sizes]:
        """Repacking, or parting the rows of gates and ups that alternate, takes one more slot."""
        kinds = {expert_sizes(layer) for layer in self.layers if any(map(_is_rearranged, layer))}
        return Counter({kind: sum(self._rooms[kind]) for kind in kinds})

    @cached_property
    def _full_experts(self) -> int:
        return sum(_held(weight.nbytes) for layer in self.layers for weight in layer)

    @property
    def _experts_are_readable(self) -> bool:
        return all(weight.locate for layer in self.layers for weight in layer)

    def _cache_bytes(self, slots: int) -> int:
        """Return the RAM for `slots` slots of each size, or for all experts if that is less or required."""
        if not self._experts_are_readable:
            return self._full_experts
        return min(self._full_experts, slots * sum(map(sum, self._rooms.values())) + self._scratch.total())

    def _share(self, room: int, slot_bytes: dict[Sizes, int], least: int) -> dict[Sizes, int]:
        """Return each size's slot count: `least`, plus the same share of each size's remaining experts."""
        spare = max(0, room - least * sum(slot_bytes.values()))
        wanted = {kind: max(0, experts - least) for kind, experts in self._kinds.items()}
        total = max(1, spare, sum(slot_bytes[kind] * count for kind, count in wanted.items()))
        return {kind: least + count * spare // total for kind, count in wanted.items()}


def expert_sizes(layer: Sequence[Weight]) -> Sizes:
    return tuple(weight.nbytes // weight.shape[0] for weight in layer)


def _cut(weight: Weight, size: int) -> Iterator[WeightChunk]:
    """Split a weight into chunks of about equal size, without separating paired rows."""
    multiple = math.lcm(CHUNK_ROW_MULTIPLE, (weight.locate and weight.locate(0).paired_rows) or 1)
    most_rows = max(1, size // (multiple * weight.row_bytes)) * multiple
    rows = round_up(ceil_div(weight.rows, ceil_div(weight.rows, most_rows)), multiple)
    for first_row in range(0, weight.rows, rows):
        yield WeightChunk(weight, first_row, min(rows, weight.rows - first_row))


def _held(size: int) -> int:
    return round_up(size, SECTOR_BYTES)


def _room(size: int) -> int:
    """Return the buffer size for a sector-aligned read of `size` bytes at any file offset."""
    return _held(size) + SECTOR_BYTES


def _read_room(weight: Weight, rows: int) -> int:
    """Return the size of a buffer that so many rows are read into, and that then holds their blocks."""
    tables = filter(None, packing.tables) if (packing := weight.packing) else ()
    return max(_room(rows * weight.row_bytes), sum(_room(table.most_bytes(rows)) for table in tables))


def _is_rearranged(stack: Weight) -> bool:
    return bool(stack.packing or (stack.locate and stack.locate(0).paired_rows))


def _vram_slot(sizes: Sizes) -> int:
    return sum(round_up(size, PLACE_BYTES) for size in sizes)
