"""The memory and the launches of `source/link.cu`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sluice.kernels.backend import MAX_EXPERTS, PINNED_BYTES_PER_MAPPING_BYTE
from sluice.kernels.cuda.driver import Driver
from sluice.kernels.cuda.launch import Argument, Launch, Module
from sluice.kernels.cuda.matrices import output_kind
from sluice.kernels.store.layout import BAYS, MAX_LOAD_EXPERTS
from sluice.rounding import ceil_div

THREADS, THREAD_VALUES, MOST_BLOCKS = 256, 8, 32
MOVE_THREADS, MOVE_BLOCKS = 512, 8
POSTED_TABLES = 3
MODULE = Module.of("link.cu", MOVE_THREADS=MOVE_THREADS)

# In int32 words.
COUNT_WORDS = 4
FLAG_WORDS = 64
PLACES_AT = 4
ORDER_WORDS = PLACES_AT + MAX_EXPERTS + 3 * MAX_LOAD_EXPERTS * 6
MAILBOX_WORDS = FLAG_WORDS + 2 * ORDER_WORDS

LINK_BYTES = 32 << 20  # the allocations below, as they are rounded, the second stream and longer graphs


def device_bytes(store_bytes: int) -> int:
    return LINK_BYTES + store_bytes // PINNED_BYTES_PER_MAPPING_BYTE


class Link:
    def __init__(self, driver: Driver, ram: Tensor, vram_bytes: int) -> None:
        self._driver, self._ram = driver, ram
        self.vram = torch.empty(vram_bytes, dtype=torch.uint8, device=driver.device)
        self.mailbox = driver.pinned((MAILBOX_WORDS,), torch.int32)
        self._counts = torch.zeros(COUNT_WORDS, dtype=torch.int32, device=driver.device)
        self._orders = torch.zeros(BAYS, ORDER_WORDS, dtype=torch.int32, device=driver.device)
        self._mapped_ram = driver.pin(ram)

    def close(self) -> None:
        self._driver.unpin(self._ram)

    def places(self, bay: int) -> Tensor:
        return self._orders[bay, PLACES_AT:]

    def post(
        self, inputs: tuple[Tensor, Tensor] | None, tables: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> Launch:
        """Each pair is a tensor and its twin on the host, where float16 inputs become float32."""
        entries: list[Argument] = [(source, target, source.numel()) for source, target in tables]
        entries += [(None, None, 0)] * (POSTED_TABLES - len(tables))
        values = inputs[0].numel() if inputs else 0
        most = max([values, *(source.numel() for source, _ in tables)])
        arguments = (self.mailbox, self._counts, *entries, *(inputs or (None, None)), values)
        return Launch(MODULE, "post", _grid(most), THREADS, arguments)

    def take_order(self, bay: int, experts: int, *, aside: bool) -> list[Launch]:
        receiving = self.mailbox, self._counts, self.mailbox[FLAG_WORDS:], self._orders[bay], experts
        moving = self.mailbox, self._counts, self._orders[bay], self._mapped_ram, self.vram
        return [
            Launch(MODULE, "receive_order", (1, 1, 1), THREADS, receiving, aside=aside),
            Launch(MODULE, "move_bytes", (MOVE_BLOCKS, 1, 1), MOVE_THREADS, moving, aside=aside),
        ]

    def collect(self, results: Tensor, bias: Tensor | None, out: Tensor, *, accumulate: bool) -> Launch:
        values = math.prod(out.shape)
        arguments = self.mailbox, self._counts, results, bias, out, values, out.shape[1]
        return Launch(MODULE, "collect", _grid(values), THREADS, (*arguments, output_kind(out, accumulate)))


def _grid(values: int) -> tuple[int, int, int]:
    return min(MOST_BLOCKS, ceil_div(values, THREADS * THREAD_VALUES)), 1, 1
