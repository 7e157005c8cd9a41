"""Launches of `rows.cu`, `float_norm.cu` and `gate.cu`, which mostly treat each token's row by itself."""

import torch
from torch import Tensor

from sluice.kernels.cuda.ops import Matmul
from sluice.kernels.cuda.runtime.launch import Argument, Launch, Module
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.cuda.weights.strips import WARP
from sluice.kernels.operands import Norm, Parallel
from sluice.kernels.shapes import Glu
from sluice.kernels.step import StepBuffers
from sluice.util.arena import Layout
from sluice.util.rounding import ceil_div

MODULE = Module.of("rows.cu")
THREADS = 512
VECTOR_BYTES, THREAD_VECTORS = 16, 8  # what a thread of `evict_l2` reads
CHUNK, VECTOR_FLOATS = 8, 4
CAP_VALUES = 4  # the logits that a thread of `soft_cap` takes
GATE_THREADS = 256
MAX_WARP_COLUMNS = 512  # In `float_norm.cu`, a row up to this long gets a warp and not a block.


def rms_norm(x: Tensor, norm: Norm, out: Tensor) -> Launch:
    kernel = "rms_norm" if x.shape[1] <= THREADS * CHUNK else "wide_rms_norm"
    return _each_row(kernel, out, *half_norm(x, norm, out))


def half_norm(x: Tensor, norm: Norm, out: Tensor) -> tuple[Argument, ...]:
    """Return the `HalfNorm` of `half_norm.cuh`."""
    return x, norm.weight, out, x.shape[1], float(norm.epsilon)


def float_norm(
    x: Tensor | Parallel, norm: Norm, out: Tensor, accumulate: bool, scale: Tensor | None
) -> Launch:
    rows, columns = out.shape
    row_threads = WARP if columns <= MAX_WARP_COLUMNS else THREADS
    module = Module.of(
        "float_norm.cu",
        ROW_THREADS=row_threads,
        VECTORS=ceil_div(columns, row_threads * VECTOR_FLOATS),
        PARALLEL=isinstance(x, Parallel),
    )
    parts = x if isinstance(x, Parallel) else Parallel(x, norm, x, norm)
    norms = ((each.weight, float(each.epsilon)) for each in (norm, parts.first_norm, parts.second_norm))
    arguments = *norms, parts.first, parts.second, scale, out, rows, columns, int(accumulate)
    return Launch(module, "float_norm", (ceil_div(rows * row_threads, THREADS), 1, 1), THREADS, arguments)


def clear(out: Tensor) -> Launch:
    vectors = out.numel() // VECTOR_FLOATS
    return Launch(MODULE, "clear", (ceil_div(vectors, THREADS), 1, 1), THREADS, (out, vectors))


def soft_cap(logits: Tensor, cap: float) -> Launch:
    rows, columns = logits.shape
    grid = ceil_div(columns, CAP_VALUES * THREADS), rows, 1
    return Launch(MODULE, "soft_cap", grid, THREADS, (logits, columns, float(cap)))


def half_inputs(scratch: Scratch, op: Matmul) -> tuple[Tensor, list[Launch]]:
    """Return a matmul's float16 inputs, and the launch that normalizes them if it has a norm."""
    if op.norm is None:
        return op.x, []
    out = scratch.normalized(*op.x.shape) if op.normalized is None else op.normalized
    return out, [rms_norm(op.x, op.norm, out)]


def add_bias(op: Matmul) -> list[Launch]:
    """Return the launch that adds a matmul's bias to its results, if it has one."""
    if op.bias is None:
        return []
    out = op.out
    return [_each_row("add_bias", out, op.bias, out, out.shape[1], out.stride(0), out.dtype == torch.float16)]


def ups_layout(tokens: int, width: int) -> Layout:
    """Return the scratch for the up projection of an unfused GLU. The gate's results go to the output."""
    return [(torch.float16, (tokens, width))]


def apply_gate(glu: Glu, gates: Tensor, ups: Tensor, out: Tensor, gate_scale: float = 1.0) -> Launch:
    """`out` may be `gates`. Only float32 gates are scaled."""
    kernel = "apply_gate" if gates.dtype == torch.float16 else "apply_float_gate"
    grid = ceil_div(out.numel(), CHUNK * GATE_THREADS), 1, 1
    arguments = gates, ups, out, *out.shape, ups.stride(0), float(gate_scale)
    return Launch(Module.of("gate.cu", GLU=glu), kernel, grid, GATE_THREADS, arguments)


def gather(x: Tensor, step: StepBuffers, out: Tensor) -> Launch:
    return _each_row("gather", out, x, step.outputs, out, x.shape[1])


def window_step(step: StepBuffers, window: int, out: StepBuffers) -> Launch:
    counts = len(step.rows), len(step.spans)
    arguments = step.rows, step.spans, step.pages, out.rows, out.spans, *counts, window
    grid = ceil_div(max(counts), THREADS), 1, 1
    return Launch(MODULE, "window_step", grid, THREADS, arguments, writes_tables=True)


def evict_l2(memory: Tensor) -> Launch:
    """Return a launch that reads `memory`, which evicts whatever the L2 cache held."""
    vectors = len(memory) // VECTOR_BYTES
    grid = max(1, ceil_div(vectors, THREADS * THREAD_VECTORS)), 1, 1
    return Launch(MODULE, "evict_l2", grid, THREADS, (memory, None, vectors))


def _each_row(kernel: str, out: Tensor, *arguments: Argument) -> Launch:
    return Launch(MODULE, kernel, (len(out), 1, 1), THREADS, arguments)
