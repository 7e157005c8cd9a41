"""The expert store, which keeps every expert in the device's memory, in its file's block layout."""

from collections.abc import Callable, Sequence

from torch import Tensor

from sluice.kernels.backend import Backend
from sluice.kernels.operands import Experts, Routes, Stack
from sluice.quant.weight import Weight


class ExpertStore:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._layers: dict[int, Experts] = {}

    def add(self, layer: int, weights: Sequence[Weight], place: Callable[[Weight], Stack]) -> None:
        """Take a layer's gate, up and down weights. `place` plans for, or loads, what stays on the device."""
        self._layers[layer] = Experts(*map(place, weights))

    def apply(self, layer: int, routes: Routes, shared: Experts | None, out: Tensor) -> None:
        """Record the ops that add the chosen experts' weighted outputs to `out`."""
        self._backend.experts(routes, self._layers[layer], shared, out)
