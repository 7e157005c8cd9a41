"""Launches for a mixture: `source/route.cu`, then `experts.cu` for a few tokens or `grouped.cu` for more."""

import torch
from torch import Tensor

from sluice.kernels.cuda import grouped
from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Launch, Module
from sluice.kernels.cuda.scratch import Layout, Scratch
from sluice.kernels.cuda.strips import STRIP_COLUMNS, STRIP_ROWS, WARP
from sluice.kernels.operands import Experts, Router, Routes
from sluice.kernels.shapes import ExpertShape
from sluice.kernels.step import StepBuffers
from sluice.rounding import ceil_div

ROUTE_THREADS = 128
DISPATCH = Module.of("dispatch.cu")
SORT_THREADS, ADD_THREADS = 1024, 256
TILE_FIELDS = 4
OPEN_WARPS, OPEN_RESIDENT_BLOCKS = 4, 5
MAX_CLOSE_WARPS = 18


def is_few(shape: ExpertShape, rows: int) -> bool:
    """Whether tokens share so few experts that sorting them would not pay."""
    return rows == 1 or 4 * rows * shape.used <= shape.count


def logits_loan(shape: ExpertShape, rows: int) -> Layout:
    return [(torch.float32, (rows, shape.count + 1))]


def loan(shape: ExpertShape, rows: int, hidden_size: int) -> Layout:
    """Each item's SwiGLU and result, the sorted items, and their tiles."""
    slots = shape.used + (shape.shared_width > 0)
    return [
        (torch.float16, (rows, slots, max(shape.width, shape.shared_width))),
        (torch.float16, (rows, slots, hidden_size)),
        (torch.int32, (rows * slots,)),
        (torch.int32, (rows * slots, TILE_FIELDS)),
    ]


def choose(logits: Tensor, router: Router, step: StepBuffers, routes: Routes) -> Launch:
    shape, (rows, stride) = router.shape, logits.shape
    groups = shape.groups if shape.used_groups < shape.groups else 1
    module = Module.of(
        "route.cu", EXPERTS=shape.count, GROUPS=groups, SIGMOID=shape.sigmoid, WEIGHTED=shape.weighted
    )
    gated = sum(matrix.rows for matrix in router.matrices) > shape.count
    rule = shape.used, shape.used_groups, int(gated), int(shape.normalize), float(shape.scale)
    arguments = (logits, router.bias, step.rows, routes.choices, routes.weights, rows, stride, *rule)
    return Launch(
        module, "choose_experts", (ceil_div(rows * WARP, ROUTE_THREADS), 1, 1), ROUTE_THREADS, arguments
    )


class Mixture:
    """The launches for one layer. `places` is a table for `place_of` in `source/step.cuh`."""

    def __init__(
        self,
        card: Card,
        scratch: Scratch,
        routes: Routes,
        routed: Experts,
        shared: Experts | None,
        out: Tensor,
    ) -> None:
        self._routes, self._routed, self._shared, self._out = routes, routed, shared, out
        self._card = card
        self._rows, used = routes.choices.shape
        self._shape = ExpertShape(
            routed.gate.count, used, routed.gate.rows, shared.gate.rows if shared else 0
        )
        self._opened, self._results, self._items, self._tiles = scratch.borrow(
            loan(self._shape, self._rows, out.shape[1])
        )

    def whole(self, places: Tensor | None = None) -> list[Launch]:
        if is_few(self._shape, self._rows):
            return _each_by_itself(self._routes, self._routed, self._shared, places, self._opened, self._out)
        return [*self.multiply(places, with_shared=True), self.add(places)]

    def multiply(self, places: Tensor | None, *, with_shared: bool) -> list[Launch]:
        """Leave the results of the experts that have a place, for `add`."""
        routes, routed, shared, opened = self._routes, self._routed, self._shared, self._opened
        rows, used, count = self._rows, self._shape.used, self._shape.count
        slots, choices, with_shared = opened.shape[1], rows * used, with_shared and shared is not None
        blocks = grouped.choose_shape(self._card, choices / count)
        size, tables = blocks.tile_items, (self._tiles, self._items, routes.weights)
        most_tiles = min(choices, choices // size + count) + with_shared * ceil_div(rows, size)
        ups = (routed.gate, routed.up), (shared.gate, shared.up) if shared else None
        downs = (routed.down, routed.down), (shared.down, shared.down) if shared else None
        sorting = routes.choices, places, self._items, self._tiles, rows, used, slots, size, most_tiles
        return [
            Launch(DISPATCH, "sort_items", (1, 1, 1), SORT_THREADS, (*sorting, int(with_shared))),
            grouped.launch(blocks, grouped.OPEN, *ups, most_tiles, tables, routes.inputs, opened, used),
            grouped.launch(blocks, grouped.CLOSE, *downs, most_tiles, tables, opened, self._results, used),
        ]

    def add(self, places: Tensor | None = None) -> Launch:
        rows, slots, hidden_size = self._results.shape
        arguments = (
            self._results,
            self._routes.choices,
            places,
            self._out,
            self._shape.used,
            slots,
            hidden_size,
        )
        return Launch(DISPATCH, "add_results", (rows, 1, 1), ADD_THREADS, arguments)


def _each_by_itself(
    routes: Routes,
    routed: Experts,
    shared: Experts | None,
    places: Tensor | None,
    opened: Tensor,
    out: Tensor,
) -> list[Launch]:
    (rows, slots, width), used, hidden_size = opened.shape, routes.choices.shape[1], out.shape[1]
    stacks = [stack for one in (routed, shared or routed) for stack in (one.gate, one.up, one.down)]
    downs = [routed.down] * used + ([shared.down] if shared else [])
    strips = sum(ceil_div(down.columns, STRIP_COLUMNS) for down in downs)
    close_warps = ceil_div(strips, ceil_div(strips, MAX_CLOSE_WARPS))
    module = Module.of(
        "experts.cu",
        **grouped.format_macros(("GATE", "UP", "DOWN"), stacks),
        OPEN_WARPS=OPEN_WARPS,
        OPEN_RESIDENT_BLOCKS=OPEN_RESIDENT_BLOCKS,
        CLOSE_WARPS=close_warps,
    )
    tensors = routes.inputs, routes.choices, places, routes.weights, opened, out
    arguments = (*map(grouped.stack_argument, stacks), *tensors, used, slots, width)
    close_grid = ceil_div(hidden_size, 2 * STRIP_ROWS), rows, 1
    return [
        Launch(module, "open_experts", (width // STRIP_ROWS, slots, rows), OPEN_WARPS * WARP, arguments),
        Launch(module, "close_experts", close_grid, close_warps * WARP, arguments),
    ]
