"""Launches of Gated DeltaNet: `source/delta_steps.cu` for a few tokens, `source/delta_chunks.cu` for many."""

import math

import torch
from torch import Tensor

from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Launch, Module, ceil_div
from sluice.kernels.cuda.scratch import HALF_BYTES, Layout, Scratch
from sluice.kernels.cuda.strips import WARP
from sluice.kernels.operands import DeltaSpec
from sluice.kernels.shapes import DeltaShape
from sluice.kernels.step import StepBuffers

MAX_STEPPED_ROWS = 64
ROW_LANES = 4
CHUNK_TOKENS = 32
RECORD_EXTRA_BYTES = 16
WARP_ROWS = 16
MAX_SCAN_WARPS = 4
PREPARE_THREADS, FINISH_THREADS = 128, 256


def state_floats(shape: DeltaShape) -> int:
    return shape.value_heads * (shape.value_size * shape.key_size + (shape.taps - 1) * _head_channels(shape))


def loan(shape: DeltaShape, rows: int) -> Layout:
    return [(torch.uint8, (shape.value_heads, rows, _record_bytes(shape)))]


def launches(
    card: Card, scratch: Scratch, x: Tensor, spec: DeltaSpec, states: Tensor, step: StepBuffers, out: Tensor
) -> list[Launch]:
    shape, rows, spans = spec.shape, len(x), len(step.spans)
    heads, sizes = (
        shape.value_heads,
        {"KEY_SIZE": shape.key_size, "VALUE_SIZE": shape.value_size, "TAPS": shape.taps},
    )
    (records,) = scratch.borrow(loan(shape, rows))
    weights = spec.convolution, spec.decay_rate, spec.decay_bias, spec.norm.weight
    numbers = rows, spans, x.shape[1], shape.key_heads, heads, int(shape.tiled), float(spec.norm.epsilon)
    arguments = (x, *weights, step.spans, states, out, records, *numbers)
    if rows <= MAX_STEPPED_ROWS:
        resident = 1 if heads * spans <= card.multiprocessors else 2
        module = Module.of("delta_steps.cu", RESIDENT_BLOCKS=resident, **sizes)
        return [Launch(module, "delta_steps", (heads, spans, 1), shape.value_size * ROW_LANES, arguments)]

    slices = shape.value_size // WARP_ROWS
    warps, stages = math.gcd(slices, MAX_SCAN_WARPS), 3 if card.capability >= 80 else 1
    module = Module.of(
        "delta_chunks.cu", SCAN_WARPS=warps, STAGES=stages, RECORD_BYTES=_record_bytes(shape), **sizes
    )
    most_chunks = min(rows, ceil_div(rows, CHUNK_TOKENS) + spans - 1)
    shared_bytes = stages * CHUNK_TOKENS * _record_bytes(shape)
    return [
        Launch(module, "prepare_chunks", (heads, most_chunks, 1), PREPARE_THREADS, arguments),
        Launch(module, "scan_chunks", (slices // warps, heads, spans), warps * WARP, arguments, shared_bytes),
        Launch(module, "finish_outputs", (rows, 1, 1), FINISH_THREADS, arguments),
    ]


def _head_channels(shape: DeltaShape) -> int:
    return 2 * shape.key_size + shape.value_size


def _record_bytes(shape: DeltaShape) -> int:
    return (_head_channels(shape) + 2 * CHUNK_TOKENS) * HALF_BYTES + RECORD_EXTRA_BYTES
