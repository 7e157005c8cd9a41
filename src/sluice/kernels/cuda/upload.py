"""Brings matrices from their files into one allocation on the card: as strips, or stacks as they are."""

import torch
from torch import Tensor

from sluice.kernels.cuda import strips
from sluice.kernels.cuda.driver import Driver
from sluice.kernels.cuda.scratch import aligned
from sluice.kernels.operands import Matrix, Stack
from sluice.quant.weight import Weight

PIECE_BYTES = 16 << 20


def arena_bytes(weight: Weight) -> int:
    return aligned(strips.stored_bytes(weight.format, weight.rows, weight.columns))


class Uploader:
    def __init__(self, driver: Driver, total_bytes: int, borrowed: Tensor) -> None:
        """`borrowed` is device memory that nothing else uses while matrices are loaded."""
        self._driver = driver
        self._free = torch.empty(total_bytes, dtype=torch.uint8, device=driver.device)
        self._on_device = borrowed.view(torch.uint8)[:PIECE_BYTES]
        self._on_host = driver.pinned((PIECE_BYTES,), torch.uint8)

    def upload(self, weight: Weight) -> Matrix:
        data = self._take(arena_bytes(weight))
        matrix = Matrix(strips.stored_format(weight.format), weight.rows, weight.columns, data)
        for first_row, piece in weight.pieces(self._on_host[: len(self._on_device)], strips.STRIP_ROWS):
            self._driver.fence()()  # the piece before has been packed
            file_rows = self._on_device[: piece.numel()].view(piece.shape).copy_(piece)
            launch = strips.pack(weight.format, file_rows, matrix, first_row)
            self._driver.prepare([launch.module])
            self._driver.bind(launch)()
        return matrix

    def upload_stack(self, weight: Weight) -> Stack:
        data = self._take(aligned(weight.nbytes))[: weight.nbytes].view(weight.rows, weight.row_bytes)
        for first_row, piece in weight.pieces(self._on_host):
            data[first_row : first_row + len(piece)].copy_(piece)
        return Stack.of(weight, data)

    def _take(self, size: int) -> Tensor:
        taken, self._free = self._free.split([size, len(self._free) - size])
        return taken
