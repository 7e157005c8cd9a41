"""Launches for a mixture: `source/route.cu`, then `experts.cu` for a few tokens or `grouped.cu` for more."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sluice.kernels.cuda import grouped
from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Launch, Module, ceil_div
from sluice.kernels.cuda.scratch import Layout, Scratch
from sluice.kernels.cuda.strips import STRIP_COLUMNS, STRIP_ROWS, WARP
from sluice.kernels.operands import Experts, Router, Routes
from sluice.kernels.shapes import ExpertShape
from sluice.kernels.step import StepBuffers

ROUTE_THREADS = 128
DISPATCH = Module.of("dispatch.cu")
SORT_THREADS, ADD_THREADS = 1024, 256
TILE_FIELDS = 4
LOGIT_MULTIPLE = 8  # cuBLAS is quickest on aligned rows
MAX_CLOSE_WARPS = 18


@dataclass(frozen=True)
class Shape:
    """Of the blocks of `experts.cu`."""

    open_warps: int
    open_resident_blocks: int
    close_warps: int
    close_resident_blocks: int


def choose_shape(card: Card, rows: int, open_strips: int, close_strips: int) -> Shape:
    close_warps = ceil_div(close_strips, ceil_div(close_strips, MAX_CLOSE_WARPS))
    return Shape(min(4, open_strips), 6, close_warps, 1)


def is_few(shape: ExpertShape, rows: int) -> bool:
    """Whether tokens share so few experts that sorting them would not pay."""
    return rows == 1 or 4 * rows * shape.used <= shape.count


def logits_loan(shape: ExpertShape, rows: int) -> Layout:
    return [(torch.float32, (rows, ceil_div(shape.count + 1, LOGIT_MULTIPLE) * LOGIT_MULTIPLE))]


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
    module = Module.of("route.cu", EXPERTS=shape.count, GROUPS=groups, SIGMOID=shape.sigmoid)
    gated = sum(matrix.rows for matrix in router.matrices) > shape.count
    rule = shape.used, shape.used_groups, int(gated), int(shape.normalize), float(shape.scale)
    arguments = (logits, router.bias, step.rows, routes.choices, routes.weights, rows, stride, *rule)
    return Launch(
        module, "choose_experts", (ceil_div(rows * WARP, ROUTE_THREADS), 1, 1), ROUTE_THREADS, arguments
    )


def launches(
    card: Card, scratch: Scratch, routes: Routes, routed: Experts, shared: Experts | None, out: Tensor
) -> list[Launch]:
    (rows, used), hidden_size = routes.choices.shape, out.shape[1]
    shape = ExpertShape(routed.gate.count, used, routed.gate.rows, shared.gate.rows if shared else 0)
    opened, results, items, tiles = scratch.borrow(loan(shape, rows, hidden_size))
    if is_few(shape, rows):
        return _few(card, routes, routed, shared, opened, out)

    slots, choices = opened.shape[1], rows * used
    opening, closing = (
        grouped.choose_shape(card, job, choices / shape.count) for job in (grouped.OPEN, grouped.CLOSE)
    )
    size = opening.tile_items
    count = min(choices, choices // size + shape.count) + (ceil_div(rows, size) if shared else 0)
    tables = tiles, items, routes.weights
    ups = (routed.gate, routed.up), (shared.gate, shared.up) if shared else None
    downs = (routed.down, routed.down), (shared.down, shared.down) if shared else None
    return [
        Launch(
            DISPATCH,
            "sort_items",
            (1, 1, 1),
            SORT_THREADS,
            (routes.choices, items, tiles, rows, used, slots, size, count),
        ),
        grouped.launch(opening, grouped.OPEN, *ups, count, tables, routes.inputs, opened, used),
        grouped.launch(closing, grouped.CLOSE, *downs, count, tables, opened, results, used),
        Launch(
            DISPATCH,
            "add_results",
            (rows, 1, 1),
            ADD_THREADS,
            (results, routes.choices, out, used, slots, hidden_size),
        ),
    ]


def _few(
    card: Card, routes: Routes, routed: Experts, shared: Experts | None, opened: Tensor, out: Tensor
) -> list[Launch]:
    (rows, slots, width), used, hidden_size = opened.shape, routes.choices.shape[1], out.shape[1]
    stacks = [
        stack for experts in (routed, shared or routed) for stack in (experts.gate, experts.up, experts.down)
    ]
    names = ("GATE", "UP", "DOWN", "SHARED_GATE", "SHARED_UP", "SHARED_DOWN")
    close_strips = used * ceil_div(routed.down.columns, STRIP_COLUMNS) + (
        ceil_div(shared.down.columns, STRIP_COLUMNS) if shared else 0
    )
    shape = choose_shape(card, rows, ceil_div(hidden_size, STRIP_COLUMNS), close_strips)
    module = Module.of(
        "experts.cu",
        **{name: stack.format.name for name, stack in zip(names, stacks, strict=True)},
        RAGGED=any(stack.columns % STRIP_COLUMNS for stack in stacks),
        OPEN_WARPS=shape.open_warps,
        OPEN_RESIDENT_BLOCKS=shape.open_resident_blocks,
        CLOSE_WARPS=shape.close_warps,
        CLOSE_RESIDENT_BLOCKS=shape.close_resident_blocks,
    )
    entries = [grouped.stack_argument(stack) for stack in stacks]
    if shared is None:
        entries[3:] = [grouped.NO_STACK] * 3
    arguments = (*entries, routes.inputs, routes.choices, routes.weights, opened, out, used, slots, width)
    return [
        Launch(
            module, "open_experts", (width // STRIP_ROWS, slots, rows), shape.open_warps * WARP, arguments
        ),
        Launch(
            module,
            "close_experts",
            (ceil_div(hidden_size, 2 * STRIP_ROWS), rows, 1),
            shape.close_warps * WARP,
            arguments,
        ),
    ]
