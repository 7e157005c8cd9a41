"""The memory that ops borrow between one kernel and the next."""

import torch
from torch import Tensor

from sluice.kernels.cuda.launch import ceil_div
from sluice.kernels.cuda.strips import STRIP_ROWS
from sluice.kernels.operands import Limits

SEGMENT = 128  # logits to a peak, as in sample.cu
HALF_BYTES, FLOAT_BYTES = 2, 4
PANEL_ELEMENTS_PER_ROW = 1 << 16  # so a plan that shortens the prompt chunk also shrinks the panel


class Scratch:
    @staticmethod
    def total_bytes(limits: Limits) -> int:
        halves = _panel_elements(limits) + limits.rows * (limits.width + limits.hidden_size)
        return halves * HALF_BYTES + limits.outputs * ceil_div(limits.vocabulary, SEGMENT) * FLOAT_BYTES

    def __init__(self, limits: Limits, device: torch.device) -> None:
        def halves(count: int) -> Tensor:
            return torch.empty(count, dtype=torch.float16, device=device)

        self.weights = halves(_panel_elements(limits))
        self._normalized = halves(limits.rows * limits.hidden_size)
        self._gates_and_ups = halves(limits.rows * limits.width)
        self._peaks = torch.empty(
            limits.outputs * ceil_div(limits.vocabulary, SEGMENT), dtype=torch.float32, device=device
        )

    def panel(self, columns: int) -> Tensor:
        """Room for whole strips of unpacked weights."""
        return _shaped(self.weights, len(self.weights) // columns // STRIP_ROWS * STRIP_ROWS, columns)

    def normalized(self, rows: int, columns: int) -> Tensor:
        return _shaped(self._normalized, rows, columns)

    def gates_and_ups(self, rows: int, columns: int) -> Tensor:
        return _shaped(self._gates_and_ups, rows, columns)

    def peaks(self, outputs: int, vocabulary: int) -> Tensor:
        return _shaped(self._peaks, outputs, ceil_div(vocabulary, SEGMENT))


def _panel_elements(limits: Limits) -> int:
    one_float_strip_row = STRIP_ROWS * limits.width * FLOAT_BYTES // HALF_BYTES  # loading stages rows here
    return max(one_float_strip_row, min(limits.matrix_elements, limits.rows * PANEL_ELEMENTS_PER_ROW))


def _shaped(flat: Tensor, rows: int, columns: int) -> Tensor:
    return flat[: rows * columns].view(rows, columns)
