"""Hands a model its weights by name, strictly, and notes the memory it asks for.

A model is built twice: as a survey, which checks the checkpoint and reads nothing, so that the memory
plan comes before any allocation; then for real.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sluice.checkpoint import Checkpoint
from sluice.checkpoint.fields import REDOWNLOAD
from sluice.errors import ModelError
from sluice.kernels.backend import COLUMN_MULTIPLE, Backend
from sluice.kernels.operands import Matrix, Norm
from sluice.quant.weight import Weight

FLOAT_BYTES = 4


class Parameters:
    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, on_load: Callable[[int], None] | None = None
    ) -> None:
        """Without `on_load`, which is told the bytes each matrix takes once loaded, this is a survey."""
        self._checkpoint, self._backend, self._on_load = checkpoint, backend, on_load
        self._unused = set(checkpoint.weights)
        self.matrix_bytes = 0
        self.float_bytes = 0
        self.activation_widths: dict[str, int] = {}
        self.widest = 0
        self.largest_product = 0

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint.weights

    def refuse(self, reason: str) -> ModelError:
        return ModelError(f"{self._checkpoint.name}: {reason}")

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        weight = self._take(name, (rows, columns))
        if columns % COLUMN_MULTIPLE:
            raise self.refuse(
                f"{name} has {columns} columns, and Sluice needs a multiple of {COLUMN_MULTIPLE}; "
                "use another model"
            )
        size = self._backend.matrix_bytes(weight)
        self.matrix_bytes += size
        self.widest = max(self.widest, columns)
        if self._on_load is None:
            return Matrix(weight.format, rows, columns, torch.empty(0))
        matrix = self._backend.load_matrix(weight)
        self._on_load(size)
        return matrix

    def product(self, columns: int, rows: dict[str, int]) -> tuple[Matrix, ...]:
        """The matrices, by name and row count, that one op multiplies the same input by."""
        self.widest = max(self.widest, sum(rows.values()))
        self.largest_product = max(self.largest_product, sum(rows.values()) * columns)
        return tuple(self.matrix(name, count, columns) for name, count in rows.items())

    def computed(self, shape: tuple[int, ...], compute: Callable[[], Tensor]) -> Tensor:
        """A float32 tensor on the device, computed on the host unless this is a survey."""
        self.float_bytes += math.prod(shape) * FLOAT_BYTES
        return torch.empty(0) if self._on_load is None else compute().to(self._backend.device)

    def norm(self, name: str, size: int) -> Norm:
        weight = self.computed((size,), self._take(name, (size,)).decode)
        return Norm(weight, self._checkpoint.config.norm_epsilon)

    def bias(self, sizes: dict[str, int]) -> Tensor | None:
        """The named vectors end to end, or None if the checkpoint has none of them."""
        if not any(name in self for name in sizes):
            return None
        parts = [self._take(name, (size,)) for name, size in sizes.items()]
        return self.computed((sum(sizes.values()),), lambda: torch.cat([part.decode() for part in parts]))

    def activation(self, name: str, width: int) -> None:
        """Ask for a buffer that `Batch.activation` will hand out."""
        self.activation_widths[name] = max(width, self.activation_widths.get(name, 0))

    def check_all_used(self) -> None:
        if self._unused:
            raise self.refuse(
                f"{len(self._unused)} tensor(s), such as {min(self._unused)}, have no place in a "
                f"{self._checkpoint.config.architecture} model; use a standard checkpoint of it"
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> Weight:
        if name not in self:
            raise self.refuse(f"tensor {name} is missing; {REDOWNLOAD}")
        weight = self._checkpoint.weights[name]
        if weight.shape != shape:
            raise self.refuse(
                f"tensor {name} has shape {list(weight.shape)} where the config implies {list(shape)}; "
                f"{REDOWNLOAD}"
            )
        self._unused.discard(name)
        return weight
