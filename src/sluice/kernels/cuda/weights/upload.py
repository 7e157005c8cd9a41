"""Uploads matrices from their files into one allocation on the card: as strips, or as unchanged stacks."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from sluice.kernels.backend import OnLoad
from sluice.kernels.cuda.ops import BlockScaled
from sluice.kernels.cuda.runtime.driver import Driver
from sluice.kernels.cuda.weights import host_table, strips
from sluice.kernels.cuda.weights.bulk import BulkUpload
from sluice.kernels.operands import Matrix, Stack
from sluice.quant.formats import FP8, Format
from sluice.quant.weight import Weight
from sluice.util.arena import Arena, aligned

PIECE_BYTES = 16 << 20
LARGE_MODEL_BYTES = 1 << 30  # Such a model gets twice as much pinned memory to pass through.
SAMPLE_ROWS = 16

T = TypeVar("T")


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
        self.samples: dict[Tensor, Callable[[], Sample]] = {}  # by each matrix's `data`
        self._table_pieces: list[Tensor] = []
        self.memory = torch.empty(total_bytes, dtype=torch.uint8, device=driver.device)
        self._arena = Arena(self.memory)
        self._on_device = borrowed[:PIECE_BYTES]
        host_bytes = PIECE_BYTES * (1 + (total_bytes > LARGE_MODEL_BYTES))
        self._on_host = driver.pinned((host_bytes,), torch.uint8)
        self._bulk: BulkUpload | None = None
        self._listed: list[Callable[[], object]] = []  # Each uploads a weight of `_bulk` by itself.
        self._listed_bytes = 0

    def load_beside(self, build: Callable[[OnLoad], T], meanwhile: Callable[[], None], on_load: OnLoad) -> T:
        """See `Backend.load_beside`."""
        try:
            bulk = BulkUpload(self._driver, self._on_host, self._on_device)
        except ImportError:  # A card that holds every weight can do without the native module.
            meanwhile()
            return build(on_load)
        loaded = shown = 0

        def report(arrived: float, size: int = 0) -> None:
            nonlocal loaded, shown
            loaded += size
            on_load(more := max(0, loaded - int(self._listed_bytes * (1 - arrived)) - shown))
            shown += more

        try:
            self._bulk, self._listed, self._listed_bytes = bulk, [], 0
            built = build(partial(report, 0))
        finally:
            self._bulk, listed, self._listed = None, self._listed, []
        if not bulk.run(meanwhile, report):
            for upload in listed:  # This either says what is wrong, or reads a file that has been replaced.
                upload()
        report(1)
        return built

    def upload(self, weight: Weight) -> Matrix:
        data = self._arena.take(arena_bytes(weight), dtype=torch.uint8)
        matrix = Matrix(strips.stored_format(weight.format), weight.rows, weight.columns, data)
        if self._lists(weight, matrix, partial(self._pack, weight, matrix)):
            self.samples[data] = cache(partial(_read_sample, weight))
        else:
            sample = self._pack(weight, matrix)
            self.samples[data] = lambda: sample
        if weight.format == FP8 and _has_block_scales(self.samples[data]()):
            return BlockScaled(matrix.format, matrix.rows, matrix.columns, data)
        return matrix

    def upload_stack(self, weight: Weight) -> Stack:
        data = self._arena.take(weight.rows, weight.row_bytes, dtype=torch.uint8)

        def copy() -> None:
            for first_row, piece in weight.pieces(self._on_host):
                data[first_row : first_row + len(piece)].copy_(piece)

        if not self._lists(weight, data, copy):
            copy()
        return Stack.of(weight, data)

    def load_table(self, weight: Weight) -> Matrix:
        """Load a table outside the allocation. Its memory is freed with this object."""
        table, pieces = host_table.load(self._driver, weight)
        self._table_pieces += pieces
        return table

    def _lists(self, weight: Weight, target: Matrix | Tensor, upload: Callable[[], object]) -> bool:
        if not (self._bulk and self._bulk.add(weight, target)):
            return False
        self._listed.append(upload)
        self._listed_bytes += (target.data if isinstance(target, Matrix) else target).nbytes
        return True

    def _pack(self, weight: Weight, matrix: Matrix) -> Sample:
        sampled, parts = spread(weight.rows, SAMPLE_ROWS), []
        for first_row, piece in weight.pieces(self._on_host[: len(self._on_device)], strips.STRIP_ROWS):
            parts += [piece[row - first_row].clone() for row in sampled if 0 <= row - first_row < len(piece)]
            self._driver.fence()()  # waits until the previous weight chunk has been packed
            file_rows = self._on_device[: piece.numel()].view(piece.shape).copy_(piece)
            launch = strips.pack(weight.format, file_rows, matrix, first_row)
            self._driver.prepare([launch.module])
            self._driver.bind(launch)()
        return Sample(weight.format, torch.stack(parts))


def _read_sample(weight: Weight) -> Sample:
    return Sample(weight.format, torch.cat([weight.read(row, 1) for row in spread(weight.rows, SAMPLE_ROWS)]))


def _has_block_scales(sample: Sample) -> bool:
    scales = sample.rows.view(torch.float32)[:, :: FP8.block_bytes // torch.float32.itemsize]
    return bool((scales != scales[:, :1]).any())
