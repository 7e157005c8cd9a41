"""Launches of `source/sparse.cu`, and for a long step the dense products around its last kernel."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from sluice.kernels.cuda import grouped, strips
from sluice.kernels.cuda.driver import Driver
from sluice.kernels.cuda.launch import Argument, Call, Launch, Module, ceil_div
from sluice.kernels.cuda.scratch import Layout, Scratch
from sluice.kernels.cuda.strips import STRIP_COLUMNS, WARP
from sluice.kernels.operands import Stack
from sluice.kernels.sparse import GROUP_NEURONS, Neurons

THREADS = 512
PASS_TOKENS = 8
WANTED_BLOCKS, MAX_PARTS = 132, 8  # a narrow block's groups are shared out until there are so many


def loan(width: int, tokens: int, hidden_size: int) -> Layout:
    """Each block's outputs, for any block up to `width` wide."""
    blocks = max(ceil_div(width, GROUP_NEURONS), WANTED_BLOCKS)
    return [(torch.float32, (blocks, min(tokens, PASS_TOKENS), hidden_size))]


def in_passes(scratch: Scratch, x: Tensor, neurons: Neurons, guesses: Tensor, out: Tensor) -> Iterator[Call]:
    groups = ceil_div(neurons.gate.rows, GROUP_NEURONS)
    parts = max(1, min(WANTED_BLOCKS // groups, MAX_PARTS))
    (partials,) = scratch.borrow(loan(neurons.gate.rows, *x.shape))
    module = _module(neurons, 1 if len(x) == 1 else PASS_TOKENS)
    stacks = [grouped.stack_argument(stack) for stack in (neurons.gate, neurons.up, neurons.down)]
    for first in range(0, len(x), PASS_TOKENS):
        own = out[first : first + PASS_TOKENS]
        scores = _scores(neurons, guesses[first:])
        arguments = (scores, *stacks, x[first:], partials, own, len(own), groups * parts)
        yield Launch(module, "use_neurons", (groups, parts, 1), THREADS, arguments)
        yield Launch(module, "add_partials", (own.numel() // WARP, 1, 1), THREADS, arguments)


def by_panels(
    driver: Driver, scratch: Scratch, x: Tensor, neurons: Neurons, guesses: Tensor, out: Tensor
) -> Iterator[Call]:
    width, room = neurons.gate.rows, scratch.panel(x.shape[1])
    (both,) = scratch.borrow([(torch.float16, (len(x), 2 * width))])
    gates, ups = both.chunk(2, 1)

    def panels(stack: Stack, values: Tensor) -> Iterator[tuple[Launch, Tensor, Tensor]]:
        for first in range(0, width, len(room)):
            panel = room[: width - first]
            unpack = strips.unpack_rows(stack.format, stack.data, first, panel)
            yield unpack, panel, values[:, first : first + len(panel)]

    for unpack, panel, part in (*panels(neurons.gate, gates), *panels(neurons.up, ups)):
        yield from (unpack, partial(driver.matmul, x, panel.T, part, False))
    grid = ceil_div(width, GROUP_NEURONS), len(x), 1
    yield Launch(_module(neurons, 1), "gate_chosen", grid, THREADS, (_scores(neurons, guesses), both))
    for unpack, panel, part in panels(neurons.down, gates):
        yield from (unpack, partial(driver.matmul, part, panel, out, True))


def _scores(neurons: Neurons, guesses: Tensor) -> Argument:
    return guesses, neurons.predictor.floors, neurons.gate.rows, neurons.kept


def _module(neurons: Neurons, tokens: int) -> Module:
    return Module.of(
        "sparse.cu",
        GATE=neurons.gate.format.name,
        UP=neurons.up.format.name,
        DOWN=neurons.down.format.name,
        RAGGED=neurons.gate.columns % STRIP_COLUMNS > 0,
        TOKENS=tokens,
    )
