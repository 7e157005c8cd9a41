"""The memory that ops borrow between one kernel and the next."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from sluice.kernels.cuda.strips import STRIP_ROWS
from sluice.kernels.operands import Limits
from sluice.rounding import round_up

HALF_BYTES, FLOAT_BYTES = 2, 4
ALIGNMENT = 256
PANEL_ELEMENTS_PER_ROW = 1 << 16  # so a plan that shortens the prompt chunk also shrinks the panel

Layout = Sequence[tuple[torch.dtype, tuple[int, ...]]]  # the tensors that one op needs at once


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


class Scratch:
    """A product's two inputs have buffers of their own, so any op may use one while it holds a loan."""

    @staticmethod
    def total_bytes(limits: Limits, loans: Sequence[Layout]) -> int:
        return (_panel_elements(limits) + limits.rows * limits.normed_width) * HALF_BYTES + _loan_bytes(loans)

    def __init__(self, limits: Limits, loans: Sequence[Layout], device: torch.device) -> None:
        """`loans` has the largest of each kind that `borrow` will be asked for."""
        self.weights = torch.empty(_panel_elements(limits), dtype=torch.float16, device=device)
        self._normalized = torch.empty(limits.rows * limits.normed_width, dtype=torch.float16, device=device)
        self._lent = torch.empty(_loan_bytes(loans), dtype=torch.uint8, device=device)

    def panel(self, columns: int) -> Tensor:
        """Room for whole strips of unpacked weights."""
        return _shaped(self.weights, (len(self.weights) // columns // STRIP_ROWS * STRIP_ROWS, columns))

    def normalized(self, rows: int, columns: int) -> Tensor:
        return _shaped(self._normalized, (rows, columns))

    def borrow(self, layout: Layout) -> list[Tensor]:
        """Tensors that the next op to borrow will overwrite."""
        return carve(self._lent, layout)


def carve(free: Tensor, layout: Layout) -> list[Tensor]:
    """The layout's tensors, one after another in the flat bytes `free`."""
    tensors = []
    for dtype, shape in layout:
        tensors.append(free[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape))
        free = free[aligned(tensors[-1].nbytes) :]
    return tensors


def layout_bytes(layout: Layout) -> int:
    return sum(aligned(math.prod(shape) * dtype.itemsize) for dtype, shape in layout)


def _loan_bytes(loans: Sequence[Layout]) -> int:
    return max(map(layout_bytes, loans))


def _panel_elements(limits: Limits) -> int:
    one_float_strip_row = STRIP_ROWS * limits.width * FLOAT_BYTES // HALF_BYTES  # loading stages rows here
    return max(one_float_strip_row, min(limits.matrix_elements, limits.rows * PANEL_ELEMENTS_PER_ROW))


def _shaped(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    return flat[: math.prod(shape)].view(shape)
