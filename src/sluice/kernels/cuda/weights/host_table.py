"""Embedding tables that stay in pinned RAM, and the launch of `host_table.cu`, which reads them over PCIe."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.errors import CapacityError
from sluice.kernels.cuda.runtime.driver import Driver
from sluice.kernels.cuda.runtime.launch import Launch, Module
from sluice.kernels.cuda.weights.strips import STRIP_COLUMNS, STRIP_ROWS, WARP
from sluice.kernels.operands import Matrix
from sluice.kernels.step import StepBuffers
from sluice.quant.weight import Weight
from sluice.util.rounding import ceil_div, round_up

PIECE_BYTES = 64 << 20
HEADROOM_BYTES = 32 << 20  # If this much cannot be pinned after the last piece, that counts as a refusal.
VECTOR_BYTES = 16
BLOCK_STRIPS = 32


@dataclass(frozen=True, eq=False)
class HostTable(Matrix):
    """`data` has the addresses of its pieces, which each hold `piece_rows` rows in the file's layout."""

    piece_rows: int


def load(driver: Driver, weight: Weight) -> tuple[HostTable, list[Tensor]]:
    """Return a table and its pieces. The table is valid for as long as the caller keeps the pieces."""
    piece_rows = max(1, PIECE_BYTES // weight.row_bytes)
    counts = [min(piece_rows, weight.rows - first) for first in range(0, weight.rows, piece_rows)]
    sizes = [round_up(count * weight.row_bytes, VECTOR_BYTES) for count in counts]
    pieces = _pinned(driver, sizes) or _in_vram(driver, sizes)
    for index, (piece, count) in enumerate(zip(pieces, counts, strict=True)):
        rows = piece[: count * weight.row_bytes].view(count, weight.row_bytes)
        if rows.is_cpu:
            weight.fill_gradually(index * piece_rows, rows)
        else:
            rows.copy_(weight.read(index * piece_rows, count))
    addresses = torch.tensor([piece.data_ptr() for piece in pieces], dtype=torch.int64, device=driver.device)
    return HostTable(weight.format, weight.rows, weight.columns, addresses, piece_rows), pieces


def embed(table: HostTable, step: StepBuffers, last: Tensor, out: Tensor, scale: float) -> Launch:
    module = Module.of("host_table.cu", FORMAT=table.format.name, BLOCK_STRIPS=BLOCK_STRIPS)
    grid = len(out), ceil_div(table.columns, BLOCK_STRIPS * STRIP_COLUMNS), 1
    sizes = table.piece_rows, table.format.row_bytes(table.columns), table.columns
    arguments = table.data, step.rows, last, out, *sizes, float(scale)
    return Launch(module, "embed_from_host", grid, BLOCK_STRIPS * WARP // STRIP_ROWS, arguments)


def _pinned(driver: Driver, sizes: list[int]) -> list[Tensor]:
    """Pin every piece or none, so that a refusal leaves something for the buffers that must be pinned."""
    try:
        return [driver.pinned_bytes(size) for size in (*sizes, HEADROOM_BYTES)][:-1]
    except CapacityError:
        return []


def _in_vram(driver: Driver, sizes: list[int]) -> list[Tensor]:
    problem = f"the driver pins too little RAM for an embedding table of {sum(sizes) >> 20:,} MiB"
    try:
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=driver.device)
    except torch.OutOfMemoryError:
        raise CapacityError(
            f"{problem}, and the card has no room for it; use a smaller file of the model, or --device cpu"
        ) from None
    warnings.warn(
        f"{problem}, so the table takes that much VRAM beyond the plan", RuntimeWarning, stacklevel=1
    )
    return list(memory.split(sizes))
