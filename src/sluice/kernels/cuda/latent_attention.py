"""Launches for latent attention, which never expands the cache.

Each head's key matrix is applied to its query instead, and its value matrix to its weighted sum of latents.
"""

import torch
from torch import Tensor

from sluice.kernels.cache import Cache
from sluice.kernels.cuda import grouped
from sluice.kernels.cuda.attention import Attention
from sluice.kernels.cuda.driver import Card
from sluice.kernels.cuda.launch import Call, Launch, Module
from sluice.kernels.cuda.scratch import Layout, Scratch
from sluice.kernels.operands import LatentSpec
from sluice.kernels.shapes import LatentShape
from sluice.kernels.step import StepBuffers

THREADS = 256


def loan(shape: LatentShape, rows: int) -> Layout:
    return [(torch.float16, (rows, shape.heads, size)) for size in (shape.cached_size, shape.rank)]


def launches(
    card: Card,
    scratch: Scratch,
    attention: Attention,
    queries: Tensor,
    latents: Tensor,
    spec: LatentSpec,
    cache: Cache,
    step: StepBuffers,
    out: Tensor,
) -> list[Call]:
    shape, rows = spec.shape, len(out)
    absorbed, attended = scratch.borrow(loan(shape, rows))
    sizes = shape.heads, shape.rank, shape.plain_size, shape.rotary_size, float(spec.norm.epsilon)
    arguments = (queries, latents, spec.norm.weight, spec.rotary, step.rows, cache.data, absorbed, *sizes)
    module = Module.of("latents.cu", HEAD_SIZE=shape.cached_size, CELL_BITS=cache.shape.format.bits)
    return [
        Launch(module, "prepare_latents", (rows, 1, 1), THREADS, arguments),
        grouped.by_head(card, spec.keys, queries.view(rows, shape.heads, -1), absorbed),
        *attention.over_latents(absorbed, spec, cache, step, attended),
        grouped.by_head(card, spec.values, attended, out.view(rows, shape.heads, -1)),
    ]
