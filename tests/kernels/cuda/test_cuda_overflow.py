"""Attention gives the same bits wherever a sequence's pages lie."""

from dataclasses import replace

import backends
import pytest
import torch
from kernel_operands import (
    TREE,
    activations,
    filled_cache,
    padded,
    poisoned,
    random_norm,
    random_rotary,
    random_stack,
    reserved,
    run,
)

from sluice.kernels.cache import F16, Q4, Q8, Cache, Overflow, RamPages
from sluice.kernels.operands import AttentionSpec, MlaSpec
from sluice.kernels.shapes import MlaShape

HEADS, KV_HEADS, SIZE, MLA = 4, 2, 32, MlaShape(4, 0, 48, 32, 16, 16)
LAYERS, STAGING_PAGES, NAN_BYTE = 2, 20, 0xFF
CASES = {
    # format, changes to the spec, spans as (past, count or parents), the last one's pages that go to RAM
    "decode": (F16, {}, [(70, 1), (1220, 1)], [0, 1, 3, 16, 17, 18]),
    "none named": (F16, {}, [(130, 1)], []),
    "tree": (F16, {}, [(128, TREE)], [0, 1]),
    "window": (F16, {"window": 100}, [(290, 2)], [0, 1, 2, 3]),
    "not causal": (F16, {"causal": False}, [(140, 8)], [1]),
    "shared": (F16, {"shares_kv": True}, [(200, 2)], [0, 2]),
    "prompt": (F16, {}, [(130, 70)], [0, 1]),
    "latent": (F16, None, [(200, 2)], [0, 2]),
    "latent prompt": (F16, None, [(130, 96)], [0, 1]),
    "q8 window": (Q8, {"window": 50}, [(260, 2)], [0, 2, 3]),
    "q4 prompt": (Q4, {}, [(70, 70)], [0]),
}
PINNING = {"pinned": lambda _: True, "unpinned": lambda _: False, "partly": lambda number: number % 2 == 0}


def spilled(ops, cache, step, span, indices, pinned):
    """Return the cache with some of a span's pages moved to RAM, as the second of two layers.

    Each two pages there are a segment, and `pinned(number)` says whether kernels may read it.
    """
    shape, count = cache.shape, len(indices) + 1
    ram = ops.allocate_pinned(count * LAYERS * shape.page_bytes).view(count, LAYERS, *shape.page)
    ram.fill_(NAN_BYTE)
    data, pages, first = cache.data.clone(), step.pages.clone(), int(step.spans[span, 3])
    for place, index in enumerate(reversed(indices), 1):
        page = int(pages[first + index])
        ram[place, 1] = data[page]
        data[page], pages[first + index] = NAN_BYTE, -1 - place
    staging = data.new_full((STAGING_PAGES, *shape.page), NAN_BYTE)
    in_ram = RamPages(count, ops.device)
    for number, segment in enumerate(ram.split(2)):
        in_ram.add(segment if pinned(number) else segment.clone(), pinned=pinned(number))
    return Cache(shape, data, Overflow(in_ram, staging, layer=1)), replace(step, pages=pages)


def plain(ops, step, rows, changes):
    spec = AttentionSpec(HEADS, KV_HEADS, SIZE, 0.3, random_rotary(ops, SIZE // 2), **changes)
    qkv = padded(activations(ops, rows, spec.row_heads * SIZE), step)
    copies = iter(qkv.repeat(2, 1, 1))  # a long step rotates its queries in place
    return lambda cache, step, out: ops.attention(next(copies), spec, cache, step, out), HEADS * SIZE


def latent(ops, step, rows):
    keys = random_stack(ops, "F16", MLA.heads, MLA.rank, MLA.nope_size)
    values = random_stack(ops, "F16", MLA.heads, MLA.value_size, MLA.rank)
    rotary, norm = random_rotary(ops, MLA.rotary_size // 2), random_norm(ops, MLA.rank)
    spec = MlaSpec(MLA, 0.2, rotary, norm, keys, values)
    queries = padded(activations(ops, rows, MLA.heads * MLA.query_size), step)
    latents = padded(torch.randn(rows, MLA.cached_size).to(ops.device), step)
    width = MLA.heads * MLA.value_size
    copies = iter(queries.repeat(2, 1, 1))
    return lambda cache, step, out: ops.mla_attention(next(copies), latents, spec, cache, step, out), width


@pytest.mark.parametrize("pinning", PINNING)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", [*backends.GPU, "emulated"])
def test_pages_in_ram_change_nothing(name, case, pinning):
    format, changes, spans, indices = CASES[case]
    with reserved(name, latent=MLA) as ops:
        kv_entry = (1, 1, MLA.cached_size) if changes is None else (2, KV_HEADS, SIZE)
        cache, step, rows = filled_cache(ops, kv_entry, spans, format)
        if case == "shared":  # An earlier layer stores the step's own keys.
            store, width = plain(ops, step, rows, {})
            stored = poisoned(ops, len(step.rows), width)
            run(ops, lambda: store(cache, step, stored))
        attend, width = latent(ops, step, rows) if changes is None else plain(ops, step, rows, changes)
        moved, moved_step = spilled(ops, cache, step, len(spans) - 1, indices, PINNING[pinning])
        got, want = poisoned(ops, 2, len(step.rows), width)
        run(ops, lambda: (attend(cache, step, want), attend(moved, moved_step, got)))
        assert torch.equal(got[:rows], want[:rows])
        staged = (moved.overflow.staging != NAN_BYTE).flatten(1).any(1).nonzero().flatten().tolist()
        assert staged == (indices[2:] if "window" in case else indices)
