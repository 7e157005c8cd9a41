"""Chooses which weights to offload from a device that is too small: the embedding, experts, then matmuls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from sluice.kernels.backend import Backend
from sluice.kernels.offload.layout import STAGING_BUFFERS, OffloadLayout, Overflow
from sluice.layers.parameters import Requirements
from sluice.quant.weight import Weight
from sluice.util.units import MIB

# The size of a staging buffer or weight chunk: at most 1 / TRANSFER_SHARE of the budget, within these bounds.
# Larger ones gain nothing.
MIN_TRANSFER_BYTES, MAX_TRANSFER_BYTES = 4 * MIB, 128 * MIB
TRANSFER_SHARE = 32

SPARE_PINNED_BYTES = 256 * MIB  # So much must stay pinnable, for the buffers that cannot do without.

GOLDEN_RATIO = 0.618034  # the fractional parts of its multiples spread evenly, however many are taken


@dataclass(frozen=True)
class Placement:
    matmuls: tuple[int, ...]  # indices of the offloaded `Requirements.matmuls`; routed experts always are
    layout: OffloadLayout
    embedding: Weight | None = None  # It is set if the embedding lies in pinned RAM and not on the card.


class Placer:
    """Places weights within byte budgets for the movable weights and the store. `vram` is None on the CPU."""

    def __init__(self, requirements: Requirements, backend: Backend, used: int) -> None:
        self._requirements, self._backend, self._used = requirements, backend, used
        self._sizes = [sum(map(backend.matrix_bytes, matmul)) for matmul in requirements.matmuls]
        self.routed_bytes = sum(
            backend.stack_bytes(stack) for layer in requirements.routed for stack in layer
        )
        self.movable_bytes = sum(self._sizes) + self.routed_bytes
        self._everything = self._overflow(range(len(self._sizes)), MIN_TRANSFER_BYTES)

    def matmul_bytes(self, matmuls: Iterable[int]) -> int:
        """Return the bytes that these matmuls' weights would take on the device."""
        return sum(self._sizes[number] for number in matmuls)

    @property
    def least_vram(self) -> int:
        return STAGING_BUFFERS * self._everything.staging_buffer_bytes

    def least_ram(self, vram: int | None) -> int:
        if vram is None:
            return self._everything.least_ram
        return self._overflow(self._evicted(vram - self.least_vram), MIN_TRANSFER_BYTES).least_ram

    def place(self, vram: int | None, ram: int) -> Placement:
        """Choose a placement. The budgets must be at least `least_vram` and `least_ram`.

        A step reads only a few rows of the embedding, so that leaves a card first, if RAM has room to spare.
        """
        if vram is not None and (table := self._requirements.embedding):
            more_vram, less_ram = vram + self._backend.matrix_bytes(table), ram - table.nbytes
            if less_ram >= self.least_ram(more_vram):
                placement = self._divide(more_vram, less_ram)
                if not placement.layout.reads_disk and self._can_pin_embedding:
                    return replace(placement, embedding=table)
        return self._divide(vram, ram)

    @cached_property
    def _can_pin_embedding(self) -> bool:
        table = self._requirements.embedding
        return table is not None and self._backend.can_pin(table.nbytes + SPARE_PINNED_BYTES)

    def _divide(self, vram: int | None, ram: int) -> Placement:
        transfer = min(MAX_TRANSFER_BYTES, (ram if vram is None else vram) // TRANSFER_SHARE)
        while transfer > MIN_TRANSFER_BYTES:
            if placement := self._attempt(vram, ram, transfer):
                return placement
            transfer //= 2
        placement = self._attempt(vram, ram, MIN_TRANSFER_BYTES)
        assert placement is not None
        return placement

    def _attempt(self, vram: int | None, ram: int, transfer: int) -> Placement | None:
        dense, every_matmul = sum(self._sizes), range(len(self._sizes))
        matmuls: Sequence[int]
        if vram is None:
            # The store decides which chunks stay in RAM, so it gets either all the matmuls or none.
            matmuls = () if dense + self._overflow((), transfer).least_ram <= ram else every_matmul
            ram -= dense - self.matmul_bytes(matmuls)
        else:
            staging_buffers = STAGING_BUFFERS * self._overflow(every_matmul, transfer).staging_buffer_bytes
            if staging_buffers > vram:
                return None
            matmuls = self._evicted(vram - staging_buffers)
            vram -= dense - self.matmul_bytes(matmuls)
        overflow = self._overflow(matmuls, transfer)
        return Placement(tuple(matmuls), overflow.lay_out(ram, vram)) if overflow.least_ram <= ram else None

    def _evicted(self, vram: int) -> list[int]:
        """Pick matmuls to offload: largest first, as each costs a hand-off, and spread over the layers."""
        excess, evicted = sum(self._sizes) - vram, []
        for number in sorted(
            range(len(self._sizes)), key=lambda at: (-self._sizes[at], at * GOLDEN_RATIO % 1)
        ):
            if excess > 0:
                evicted.append(number)
                excess -= self._sizes[number]
        return sorted(evicted)

    def _overflow(self, matmuls: Iterable[int], transfer: int) -> Overflow:
        weights = [self._requirements.matmuls[number] for number in matmuls]
        return Overflow(weights, self._requirements.routed, self._used, transfer)
