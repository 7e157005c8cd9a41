"""Views of a back end whose matmuls add an adapter's updates. Layers record their ops on one unawares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from torch import Tensor

from sluice.kernels.backend import Backend
from sluice.kernels.operands import AdaptedMatmul, Matrix, Norm
from sluice.kernels.shapes import Glu
from sluice.layers.batch import Batch, Run, Workspace
from sluice.lora.updates import Updates


def adapted(space: Workspace, updates: Updates) -> Workspace:
    """Return the same memory, with ops that apply these updates."""
    return replace(space, ops=cast(Backend, _AdaptedOps(space, updates))) if updates else space


@dataclass(frozen=True)
class _AdaptedBlock:
    """A card copies the launches of a block that it has seen, so with each adapter a block is another one."""

    block: Run
    ops: "_AdaptedOps"

    def __call__(self, batch: Batch) -> None:
        self.block(batch)


class _AdaptedOps:
    def __init__(self, space: Workspace, updates: Updates) -> None:
        self._space, self._base, self._updates = space, space.ops, updates

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def run_block(self, block: Callable[[Batch], None], batch: Batch) -> None:
        self._base.run_block(_AdaptedBlock(block, self), batch)

    def linear(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor, **options: Any) -> None:
        record = self._adapted if matrices[0] in self._updates else self._base.linear
        record(x, matrices, out, **options)

    def gated_linear(
        self, x: Tensor, gate: Matrix, up: Matrix, out: Tensor, *, norm: Norm | None, glu: Glu = Glu.SWIGLU
    ) -> None:
        if gate in self._updates:
            self._adapted(x, (gate, up), out, norm=norm, glu=glu)
        else:
            self._base.gated_linear(x, gate, up, out, norm=norm, glu=glu)

    def _adapted(self, x: Tensor, matrices: Sequence[Matrix], out: Tensor, **options: Any) -> None:
        update = self._updates[matrices[0]]
        reduced, room = (self._space.view(each, len(x)) for each in (update.reduced, update.room))
        op = AdaptedMatmul(x, matrices, out, update.down, update.ups, reduced, room, **options)
        self._base.adapted_linear(op)
