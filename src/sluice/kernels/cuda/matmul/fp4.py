"""Launches of `fp4.cu`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from sluice.kernels.cuda.common import rows
from sluice.kernels.cuda.matmul.skinny_gemm import GROUP_TOKENS
from sluice.kernels.cuda.matmul.targets import ROW_THREADS, is_aligned, targets_of
from sluice.kernels.cuda.ops import Matmul, Variants
from sluice.kernels.cuda.runtime.driver import Driver
from sluice.kernels.cuda.runtime.launch import Call, Launch, Module
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.cuda.weights.strips import STRIP_COLUMNS, WARP
from sluice.kernels.shapes import Glu
from sluice.quant.formats import MXFP4, NVFP4, NVFP4_64, NVFP4_256, Format
from sluice.util.arena import Arena, Layout, layout_bytes
from sluice.util.rounding import ceil_div, round_up

CAPABILITIES = (120, 121)
FORMATS = (MXFP4, NVFP4, NVFP4_64, NVFP4_256)
INPUT_STRIP_BYTES = 2304
THREADS, BLOCK_TOKENS, BLOCK_ROWS = 4 * WARP, 64, 128


def module(format: Format, glu: Glu = Glu.SWIGLU) -> Module:
    return replace(
        Module.of("fp4.cu", FORMAT=format.name, GLU=glu, INPUT_STRIP_BYTES=INPUT_STRIP_BYTES), specific=True
    )


def _layout(tokens: int, columns: int) -> Layout:
    strips = round_up(tokens, BLOCK_TOKENS) // GROUP_TOKENS * ceil_div(columns, STRIP_COLUMNS)
    return [(torch.uint8, (strips, INPUT_STRIP_BYTES)), (torch.float32, (tokens,))]


def variants(driver: Driver, scratch: Scratch, op: Matmul) -> Variants[Matmul]:
    fits = layout_bytes(_layout(op.tokens, op.columns)) <= len(scratch.workspace)
    alike = (
        len({matrix.format for matrix in op.matrices}) == 1
    )  # Each format splits the inputs in its own way.
    return {"": partial(_calls, scratch)} if fits and alike and is_aligned(op) else {}


def _calls(scratch: Scratch, op: Matmul) -> Iterator[Call]:
    x, norming = rows.half_inputs(scratch, op)
    yield from norming
    (tokens, columns), kernels = x.shape, module(op.matrices[0].format, op.glu)
    inputs = Arena(scratch.workspace).take_all(_layout(tokens, columns))
    yield Launch(kernels, "split_inputs", (tokens, 1, 1), ROW_THREADS, (x, *inputs, columns))
    for target in targets_of(op):
        matrix = target.matrix
        grid = ceil_div(tokens, BLOCK_TOKENS), ceil_div(matrix.rows, BLOCK_ROWS), 1
        arguments = target.argument(), matrix.data, *inputs, tokens, matrix.rows, columns
        yield Launch(kernels, "multiply", grid, THREADS, arguments)
    yield from rows.add_bias(op)
