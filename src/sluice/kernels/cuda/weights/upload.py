"""Uploads matrices from their files into one allocation on the card: as strips, or as unchanged stacks."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sluice.kernels.cuda.ops import BlockScaled
from sluice.kernels.cuda.runtime.driver import Driver
from sluice.kernels.cuda.weights import host_table, strips
from sluice.kernels.cuda.weights.conveyor import PIECE_BYTES, Conveyor
from sluice.kernels.operands import Matrix, Stack
from sluice.quant.formats import FP8, Format
from sluice.quant.weight import Weight
from sluice.util.arena import Arena, aligned

SAMPLE_ROWS = 16


class Sample(NamedTuple):
    """The rows of a matrix that `spread` picks, in the file's layout. The tuner checks kernels with them."""

    format: Format
    rows: Tensor


def spread(length: int, count: int) -> list[int]:
    """Pick up to `count` indexes: the last, the first, and others at varied offsets within their tiles."""
    golden = 0.5 * (5**0.5 - 1)
    inner = [int(index * golden % 1 * length) for index in range(count - 1)]
    return list(range(length)) if length <= count else sorted({length - 1, *inner})


def arena_bytes(weight: Weight) -> int:
    return aligned(strips.stored_bytes(weight.format, weight.rows, weight.columns))


class Uploader:
    def __init__(self, driver: Driver, total_bytes: int, borrowed: Tensor) -> None:
        """`borrowed` is a byte buffer on the device that nothing else uses while matrices are loaded."""
        self._driver = driver
        self.samples: dict[Tensor, Sample] = {}  # by each matrix's `data`
        self._table_pieces: list[Tensor] = []
        self.memory = torch.empty(total_bytes, dtype=torch.uint8, device=driver.device)
        self._arena = Arena(self.memory)
        self._on_device = borrowed[:PIECE_BYTES]
        self.conveyor = Conveyor(driver, total_bytes)

    def upload(self, weight: Weight) -> Matrix:
        data = self._arena.take(arena_bytes(weight), dtype=torch.uint8)
        matrix = Matrix(strips.stored_format(weight.format), weight.rows, weight.columns, data)
        sampled = np.array(spread(weight.rows, SAMPLE_ROWS))
        sample = Sample(weight.format, torch.empty(len(sampled), weight.row_bytes, dtype=torch.uint8))

        def send(first_row: int, piece: Tensor) -> None:
            """The stream runs in order, so the previous piece is packed before this one replaces it."""
            here = (first_row <= sampled) & (sampled < first_row + len(piece))
            sample.rows.numpy()[here] = piece.numpy()[sampled[here] - first_row]
            file_rows = self._on_device[: piece.numel()].view(piece.shape)
            launch = strips.pack(weight.format, file_rows, matrix, first_row)
            self._driver.prepare([launch.module])
            self._driver.start_upload(piece, file_rows)
            self._driver.bind(launch)()

        piece_rows = len(self._on_device) // weight.row_bytes // strips.STRIP_ROWS * strips.STRIP_ROWS
        self.samples[data] = sample
        with self.conveyor.running():
            self.conveyor.carry(weight, piece_rows, send)
            if weight.format == FP8:
                self.conveyor.flush()
                if _has_block_scales(sample):
                    return BlockScaled(matrix.format, matrix.rows, matrix.columns, data)
        return matrix

    def upload_stack(self, weight: Weight) -> Stack:
        data = self._arena.take(weight.rows, weight.row_bytes, dtype=torch.uint8)

        def send(first_row: int, piece: Tensor) -> None:
            self._driver.start_upload(piece, data[first_row:])

        with self.conveyor.running():
            self.conveyor.carry(weight, PIECE_BYTES // weight.row_bytes, send)
        return Stack.of(weight, data)

    def load_table(self, weight: Weight) -> Matrix:
        """Load a table outside the allocation. Its memory is freed with this object."""
        table, pieces = host_table.load(self._driver, weight)
        self._table_pieces += pieces
        return table


def _has_block_scales(sample: Sample) -> bool:
    scales = sample.rows.view(torch.float32)[:, :: FP8.block_bytes // torch.float32.itemsize]
    return bool((scales != scales[:, :1]).any())
