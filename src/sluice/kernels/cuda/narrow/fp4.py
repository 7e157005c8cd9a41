"""Launches of `source/fp4.cu`."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sluice.kernels.cuda.launch import Call, Launch, Module
from sluice.kernels.cuda.narrow.path import ROW_THREADS, Path, Target
from sluice.kernels.cuda.product import GROUP_TOKENS
from sluice.kernels.cuda.scratch import Layout, carve, layout_bytes
from sluice.kernels.cuda.strips import STRIP_COLUMNS, WARP
from sluice.kernels.operands import Matrix
from sluice.quant.formats import MXFP4, NVFP4, NVFP4_64, NVFP4_256, Format
from sluice.rounding import ceil_div, round_up

CAPABILITIES = (120, 121)
FORMATS = (MXFP4, NVFP4, NVFP4_64, NVFP4_256)
INPUT_STRIP_BYTES = 2304
THREADS, BLOCK_TOKENS, BLOCK_ROWS = 4 * WARP, 64, 128


def module(format: Format) -> Module:
    return replace(
        Module.of("fp4.cu", FORMAT=format.name, INPUT_STRIP_BYTES=INPUT_STRIP_BYTES), specific=True
    )


def _layout(tokens: int, columns: int) -> Layout:
    strips = round_up(tokens, BLOCK_TOKENS) // GROUP_TOKENS * ceil_div(columns, STRIP_COLUMNS)
    return [(torch.uint8, (strips, INPUT_STRIP_BYTES)), (torch.float32, (tokens,))]


class Fp4Path(Path):
    name, tolerance = "FP4", 0.04

    def least_room(self, tokens: int, matrix: Matrix) -> int:
        return layout_bytes(_layout(tokens, matrix.columns))

    def calls(self, x: Tensor, targets: Sequence[Target], room: Tensor) -> list[Call]:
        (tokens, columns), kernels = x.shape, module(targets[0].matrix.format)
        inputs = carve(room, _layout(tokens, columns))
        calls: list[Call] = [
            Launch(kernels, "split_inputs", (tokens, 1, 1), ROW_THREADS, (x, *inputs, columns))
        ]
        for target in targets:
            matrix = target.matrix
            grid = ceil_div(tokens, BLOCK_TOKENS), ceil_div(matrix.rows, BLOCK_ROWS), 1
            arguments = target.argument(), matrix.data, *inputs, tokens, matrix.rows, columns
            calls.append(Launch(kernels, "multiply", grid, THREADS, arguments))
        return calls
