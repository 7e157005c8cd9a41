"""Brings matrices from their files into one allocation on the card, as strips."""

import torch
from torch import Tensor

from sluice.kernels.cuda import strips
from sluice.kernels.cuda.driver import Driver
from sluice.kernels.cuda.launch import ceil_div
from sluice.kernels.operands import Matrix
from sluice.quant.weight import Weight

ALIGNMENT = 256
PIECE_BYTES = 16 << 20


def arena_bytes(weight: Weight) -> int:
    return ceil_div(strips.stored_bytes(weight.format, weight.rows, weight.columns), ALIGNMENT) * ALIGNMENT


class Uploader:
    def __init__(self, driver: Driver, total_bytes: int, borrowed: Tensor) -> None:
        """`borrowed` is device memory that nothing else uses while matrices are loaded."""
        self._driver = driver
        self._free = torch.empty(total_bytes, dtype=torch.uint8, device=driver.device)
        self._on_device = borrowed.view(torch.uint8)[:PIECE_BYTES]
        self._on_host = driver.pinned((len(self._on_device),), torch.uint8)

    def upload(self, weight: Weight) -> Matrix:
        size = arena_bytes(weight)
        data, self._free = self._free.split([size, len(self._free) - size])
        matrix = Matrix(strips.stored_format(weight.format), weight.rows, weight.columns, data)
        for first_row, piece in weight.pieces(self._on_host, strips.STRIP_ROWS):
            self._driver.fence()()  # the piece before has been packed
            file_rows = self._on_device[: piece.numel()].view(piece.shape).copy_(piece)
            launch = strips.pack(weight.format, file_rows, matrix, first_row)
            self._driver.prepare([launch.module])
            self._driver.bind(launch)()
        return matrix
