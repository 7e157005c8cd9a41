"""The host's side of `source/narrow.cuh`, and what the FP8 and FP4 paths have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from sluice.kernels.cuda.driver import Driver
from sluice.kernels.cuda.launch import Argument, Call
from sluice.kernels.operands import Matrix
from sluice.quant.weight import Weight

STORE, ADD, GATE = range(3)
ROW_THREADS = 256
ROW_MULTIPLE = 16


@dataclass(frozen=True)
class Target:
    """A matrix, the columns that its results go to, and how."""

    matrix: Matrix
    out: Tensor
    kind: int

    def argument(self, first_row: int = 0) -> Argument:
        return self.out[:, first_row:], self.out.stride(0), self.kind


class Path(ABC):
    name: str
    tolerance: float  # of its results, as a share of their length
    min_elements = min_multiplications = 0  # below which float16 is quicker

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def rounds_again(self, weight: Weight) -> bool:
        """Whether the path would change the weights' values."""
        return False

    @abstractmethod
    def least_room(self, tokens: int, matrix: Matrix) -> int:
        """The bytes that `calls` needs for such a product."""

    @abstractmethod
    def calls(self, x: Tensor, targets: Sequence[Target], room: Tensor) -> list[Call]:
        """The matrices have one format, and multiples of ROW_MULTIPLE rows. `room` is overwritten."""
