"""Launch shapes of `attention_prefill.cu`, which computes a prompt's attention with float16 sums."""

from dataclasses import dataclass

from sluice.kernels.backend import WIDE_HEAD_SIZE
from sluice.kernels.cache import CacheShape
from sluice.kernels.cuda.attention.shapes import CHUNK, LARGE_HEAD, MMA_SIZE, copies_ahead
from sluice.kernels.cuda.runtime.driver import Card
from sluice.kernels.cuda.runtime.launch import Module
from sluice.kernels.cuda.runtime.scratch import HALF_BYTES
from sluice.kernels.cuda.table import HALF, prefill_setting
from sluice.kernels.cuda.weights.strips import WARP

MOST_HELD_COLUMNS = 144  # columns of each query that stay in registers
PIECE_BYTES = 80  # size of the kernel's current work item and its queue
FULL_RATE_CAPABILITIES = (80, 90, 100, 103)  # these cards are no faster with float16 sums


@dataclass(frozen=True)
class PrefillShape:
    """A launch shape. Its fields are the macros that the header of `attention_prefill.cu` describes."""

    kv_entries: CacheShape
    value_size: int
    warps: int
    key_tile: int
    held_columns: int
    async_copies: bool
    stages: int = 1
    resident: int = 1
    pacing: int = 48
    chains: int = 2
    skew: bool = True
    value_warps: int = 1

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def shared_bytes(self) -> int:
        tiles = self.stages * self.key_tile * (self.kv_entries.size + self.value_size + 2 * CHUNK)
        queries = self.warps * MMA_SIZE * (self.kv_entries.size // self.value_warps - self.held_columns)
        score_parts = self.warps * MMA_SIZE * self.key_tile * 4 if self.value_warps > 1 else 0
        return (tiles + queries) * HALF_BYTES + score_parts + PIECE_BYTES

    def module(self, **macros: int) -> Module:
        """Return the module for this shape. `macros` are those that it shares with `attention.cu`."""
        return Module.of(
            "attention_prefill.cu",
            ROW_WARPS=self.warps // self.value_warps,
            KEY_WARPS=1,
            VALUE_WARPS=self.value_warps,
            WARP_TILES=1,
            FUSED=False,
            MLA=False,
            HELD_COLUMNS=self.held_columns,
            ASYNC_COPIES=self.async_copies,
            CHAINS=self.chains,
            SKEW=self.skew and self.stages == 2,
            PACING=self.pacing,
            RESIDENT=self.resident,
            **macros,
        )


def uses_half_sums(card: Card) -> bool:
    return card.capability not in FULL_RATE_CAPABILITIES and prefill_setting() != HALF


def choose_prefill_shape(card: Card, kv_entries: CacheShape, value_size: int) -> PrefillShape:
    """Return the fastest shape that fits shared memory and spills no registers."""
    async_copies = copies_ahead(card) and not kv_entries.format.quantized
    if kv_entries.size == WIDE_HEAD_SIZE:
        return _wide_shape(card, kv_entries, async_copies)
    # With large values, the scores of 64 keys fit in the remaining registers only on some cards.
    long_tiles = value_size <= LARGE_HEAD or (async_copies and card.capability in (86, 89))
    # A large head's queries stay in shared memory as far as there is room.
    least_held = kv_entries.size if kv_entries.size <= LARGE_HEAD else LARGE_HEAD // 2
    most_held = min(kv_entries.size, MOST_HELD_COLUMNS)
    shapes = (
        PrefillShape(kv_entries, value_size, 8, key_tile, held, async_copies, stages)
        for key_tile in ((64, 32) if long_tiles else (32,))
        for stages in (2, 1)
        for held in range(least_held, most_held + 1, MMA_SIZE)
    )
    return next(shape for shape in shapes if shape.shared_bytes <= card.shared_bytes)


def _wide_shape(card: Card, kv_entries: CacheShape, async_copies: bool) -> PrefillShape:
    """A warp holds in registers only the columns of its queries for which shared memory has no room."""
    shapes = (
        PrefillShape(kv_entries, kv_entries.size, 8, key_tile, held, async_copies, value_warps=2)
        for key_tile in (32, 16)
        for held in range(LARGE_HEAD // 2, kv_entries.size // 2, MMA_SIZE)
    )
    return next(shape for shape in shapes if shape.shared_bytes <= card.shared_bytes)
