"""Whole matmuls and MoE layers on INT8 tensor cores, built from the launches of `int8_gemm.py`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from sluice.kernels.cuda.common import rows
from sluice.kernels.cuda.int8 import int8_gemm
from sluice.kernels.cuda.matmul.matrices import Gemm
from sluice.kernels.cuda.moe import experts, grouped
from sluice.kernels.cuda.ops import Matmul, Moe, Variants, stacks_of
from sluice.kernels.cuda.runtime.driver import Card, Driver
from sluice.kernels.cuda.runtime.launch import Call
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.operands import Limits
from sluice.util.arena import Layout, layout_bytes


def op_layout(limits: Limits) -> Layout:
    """Return the scratch that a dense matmul rounds inputs into. It may use all `Scratch.temporaries`."""
    ups = layout_bytes(rows.ups_layout(limits.rows, limits.width // 2))
    streamed_glu = ups + int8_gemm.inputs_bytes(limits.rows, limits.hidden_size)
    return [(torch.uint8, (max(streamed_glu, int8_gemm.inputs_bytes(limits.rows, limits.width)),))]


def least_workspace_bytes(limits: Limits) -> int:
    """Size the part of `Scratch.workspace` that an MoE layer, which already borrows, rounds inputs into."""
    if (shape := limits.experts) is None:
        return 0
    opened = int8_gemm.inputs_bytes(limits.rows * (shape.used + 1), max(shape.width, shape.shared_width))
    return max(opened, int8_gemm.inputs_bytes(limits.rows, limits.hidden_size))


def dense(driver: Driver, scratch: Scratch, op: Matmul) -> Variants[Matmul]:
    fits = int8_gemm.inputs_bytes(op.tokens, op.columns) <= len(_buffer(scratch, op))
    if not fits or not all(map(int8_gemm.takes, op.gemms)):
        return {}
    return {
        shape.name: partial(_streamed if op.streamed else _resident, driver.card, scratch, shape)
        for shape in int8_gemm.dense_shapes(driver.card, op.tokens)
        if not shape.expanded or int8_gemm.panel_bytes(shape, op.columns) <= len(scratch.workspace)
    }


def moe(driver: Driver, scratch: Scratch, op: Moe) -> Variants[Moe]:
    """Return the MoE variants. A shared expert that the checkpoint leaves unquantized stays in float16."""
    shared_kernel = None
    if op.shared and not int8_gemm.takes_formats(stack.format for stack in stacks_of(op.shared)):
        shared_kernel = experts.in_float16(grouped.shapes(driver.card, op.tokens)[0])
    variants: Variants[Moe] = {}
    for shape in int8_gemm.grouped_shapes(driver.card, experts.items_per_expert(op)):
        kernel = experts.Grouped(
            shape.tile_tokens, partial(int8_gemm.grouped_launches, shape, buffer=scratch.workspace)
        )
        variants[shape.name] = partial(experts.grouped_calls, scratch, kernel, shared_kernel)
    return variants


def _buffer(scratch: Scratch, op: Matmul) -> Tensor:
    ups_bytes = layout_bytes(rows.ups_layout(*op.out.shape)) if op.streamed and op.gated else 0
    return scratch.temporaries[ups_bytes:]


def _resident(card: Card, scratch: Scratch, shape: int8_gemm.Int8Shape, op: Matmul) -> Iterator[Call]:
    for index, gemm in enumerate(op.gemms):
        yield from int8_gemm.dense_launches(
            card, gemm, shape, op.x, op.norm, _buffer(scratch, op), scratch.workspace, rounded=index > 0
        )


def _streamed(card: Card, scratch: Scratch, shape: int8_gemm.Int8Shape, op: Matmul) -> Iterator[Call]:
    """Multiply streamed weights. The gate's chunks all precede the up matrix's, so the GLU comes last."""
    assert op.stream is not None
    ups = scratch.borrow(rows.ups_layout(*op.out.shape))[0] if op.gated else op.out
    done, width, buffer = 0, op.out.shape[1], _buffer(scratch, op)
    for piece, before, after in op.stream(op.matrices):
        out = op.out if done < width else ups
        gemm = Gemm([piece], out, op.bias, op.accumulate, first_output=done % width)
        yield from before
        yield from int8_gemm.dense_launches(
            card, gemm, shape, op.x, op.norm, buffer, scratch.workspace, file_rows=True, rounded=done > 0
        )
        yield from after
        done += piece.rows
    if op.gated:
        yield rows.apply_gate(op.glu, op.out, ups, op.out)
