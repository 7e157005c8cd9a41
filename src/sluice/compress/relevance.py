"""Measures how much each of the question's queries attends to each token, as the maximum over all heads.

The queries are compared with all of a layer's keys, for as many heads at a time as the work memory holds.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sluice.cache.kv import pages_for
from sluice.compress.heads import Heads
from sluice.kernels.step import PAGE_TOKENS
from sluice.util.arena import Arena, tensor_bytes

MAX_QUERIES = 64
TABLES = 2  # the float32 `[queries, tokens]` tensors that `raise_peaks` may hold at once, as the plan counts
DEPTH = 0.75  # the share of layers that score; the last ones find nothing more, and the first half too little


def comparing_bytes(heads: Heads, positions: int) -> int:
    """Return the least work bytes that `attention_logits` needs, which compare one head at a time."""
    keys, logits = tensor_bytes(positions, heads.size), tensor_bytes(positions, MAX_QUERIES)
    return heads.work_bytes(MAX_QUERIES, 0) + keys + logits


def attention_logits(
    heads: Heads, rows: Tensor, keys: Tensor, length: int, magnitude: float, work: Arena
) -> Iterator[Tensor]:
    """Yield logits as float32 `[some heads, queries, length]`. Each tensor overwrites the one before.

    `rows` are those of `heads.projected`, and `keys` come from `cached_keys`. The two are compared without
    RoPE, so the keys are rotated back, which multiplies them by the rotary table's `magnitude` once more.
    """
    spec, queries, pages = heads.block.spec, heads.queries(rows, work), pages_for(length)
    if magnitude != 1:
        for part in heads.parts(queries)[:2]:
            part.div_(magnitude**2)
    angles = spec.rotary[: pages * PAGE_TOKENS].unflatten(0, (pages, PAGE_TOKENS))
    key_bytes, logit_bytes = tensor_bytes(pages, PAGE_TOKENS, heads.size), tensor_bytes(len(rows), length)
    kv_stride = max(1, len(work.free) // (key_bytes + heads.group * logit_bytes))
    stride = (len(work.free) - key_bytes) // logit_bytes
    for cached, group in zip(keys[:, :pages].split(kv_stride), queries.split(kv_stride), strict=True):
        own = Arena(work.free)
        columns = heads.rotated(cached, angles, own, -1).flatten(1, 2)[:, :length].mT
        for some in group.split(stride, 1):
            logits = Arena(own.free).take(len(some), some.shape[1] * len(rows), length)
            logits.baddbmm_(some.flatten(1, 2), columns, beta=0, alpha=spec.scale)
            yield logits.view(-1, len(rows), length)


def scoring_layers(attention_layers: Sequence[int]) -> Sequence[int]:
    """Return the attention layers that score. Nothing after the last of them is loaded or run."""
    return attention_layers[: math.ceil(DEPTH * len(attention_layers))]


def raise_peaks(peaks: Tensor, logits: Tensor) -> None:
    """Raise `peaks`, the largest attention weights `[queries, tokens]` so far, to those of some more heads.

    `logits` are scaled, float32 `[heads, queries, tokens]` with -inf after each query. They are overwritten,
    because the memory plan does not count a copy.
    """
    weights = torch.softmax(logits, -1, out=logits)
    torch.maximum(peaks, weights.amax(0), out=peaks)
