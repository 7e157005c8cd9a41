"""Views of a back end whose matmuls add an adapter's updates. Layers record their ops on one unawares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from sluice.kernels.backend import Backend
from sluice.kernels.operands import Matrix, Norm, OffloadedMatrix
from sluice.kernels.shapes import Glu
from sluice.layers.batch import Batch, Run, Workspace
from sluice.lora.updates import Update, Updates

if TYPE_CHECKING:
    from sluice.kernels.cuda.backend import CudaBackend


def adapted(space: Workspace, updates: Updates) -> Workspace:
    """Return the same memory, with ops that apply these updates."""
    if not updates:
        return space
    ops = (_FusedOps if space.ops.adds_low_rank else _CardOps)(space, updates)
    return replace(space, ops=cast(Backend, ops))


@dataclass(frozen=True)
class _Matmul:
    """The arguments of `Backend.linear` or, with a `glu`, of `Backend.gated_linear`."""

    x: Tensor
    matrices: Sequence[Matrix]
    out: Tensor
    norm: Norm | None
    bias: Tensor | None = None
    accumulate: bool = False
    precise: bool = True
    glu: Glu | None = None


@dataclass(frozen=True)
class _AdaptedBlock:
    """A card copies the launches of a block that it has seen, so with each adapter a block is another one."""

    block: Run
    ops: "_AdaptedOps"

    def __call__(self, batch: Batch) -> None:
        self.block(batch)


class _AdaptedOps(ABC):
    def __init__(self, space: Workspace, updates: Updates) -> None:
        self._space, self._base, self._updates = space, space.ops, updates

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def run_block(self, block: Callable[[Batch], None], batch: Batch) -> None:
        self._base.run_block(_AdaptedBlock(block, self), batch)

    def linear(
        self, x: Tensor, matrices: Sequence[Matrix], out: Tensor, *, norm: Norm | None = None, **others: Any
    ) -> None:
        if update := self._updates.get(matrices[0]):
            self._record(_Matmul(x, matrices, out, norm, **others), update)
        else:
            self._base.linear(x, matrices, out, norm=norm, **others)

    def gated_linear(
        self, x: Tensor, gate: Matrix, up: Matrix, out: Tensor, *, norm: Norm | None, glu: Glu = Glu.SWIGLU
    ) -> None:
        if update := self._updates.get(gate):
            self._record(_Matmul(x, (gate, up), out, norm, glu=glu), update)
        else:
            self._base.gated_linear(x, gate, up, out, norm=norm, glu=glu)

    @abstractmethod
    def _record(self, op: _Matmul, update: Update) -> None: ...

    def _floats(self, update: Update, rows: int, width: int) -> Tensor:
        return self._space.view(replace(update.products, width=width), rows)


class _FusedOps(_AdaptedOps):
    """The down matrix joins the matmul's own, unless those are offloaded, and one more op does the rest."""

    def _record(self, op: _Matmul, update: Update) -> None:
        base, rows, rank = self._base, len(op.x), update.down.rows
        if isinstance(op.matrices[0], OffloadedMatrix):
            reduced = self._space.view(update.reduced, rows)
            products = self._floats(update, rows, update.products.width - rank)
            base.linear(op.x, (update.down,), reduced, norm=op.norm)
            base.linear(op.x, op.matrices, products, norm=op.norm)
        else:
            both = self._space.view(update.products, rows)
            reduced, products = both[:, :rank], both[:, rank:]
            base.linear(op.x, (update.down, *op.matrices), both, norm=op.norm)
        base.add_low_rank(
            products, reduced, update.ups, op.out, bias=op.bias, accumulate=op.accumulate, glu=op.glu
        )


class _CardOps(_AdaptedOps):
    """An update is two more matmuls. Only float32 can be added to, so other results are converted last."""

    def _record(self, op: _Matmul, update: Update) -> None:
        base, (rows, width) = self._base, op.out.shape
        reduced = self._space.view(update.reduced, rows)
        base.linear(op.x, (update.down,), reduced, norm=op.norm)

        def multiply(part: slice, out: Tensor, *, precise: bool = False) -> None:
            base.linear(
                op.x,
                op.matrices[part],
                out,
                norm=op.norm,
                bias=op.bias,
                accumulate=op.accumulate,
                precise=precise,
            )
            base.linear(reduced, update.ups[part], out, accumulate=True)

        if op.glu is not None:
            gates, ups = self._floats(update, 2 * rows, width).split(rows)
            multiply(slice(1), gates)
            multiply(slice(1, 2), ups)
            self._gate(op.glu, gates, ups, op.out)
        elif op.out.dtype == torch.float32:
            multiply(slice(None), op.out, precise=op.precise)
        else:
            multiply(slice(None), sums := self._floats(update, rows, width))
            base.drafting.place(sums, op.out)

    def _gate(self, glu: Glu, gates: Tensor, ups: Tensor, out: Tensor) -> None:
        """This is the launch of `CudaBackend.geglu`, whose kernel is compiled for any GLU."""
        from sluice.kernels.cuda.common.rows import apply_gate

        cast("CudaBackend", self._base)._calls.append(apply_gate(glu, gates, ups, out))
