"""Quantized KV caches and block-sparse page tables on every back end, and the reference's against gguf."""

import dataclasses

import backends
import gguf
import pytest
import torch
from attention_checks import QUANTIZED, attending, by_kv_entry, cases, check, spec_of
from kernel_operands import (
    CACHE_PAGES,
    LIMITS,
    TREE,
    activations,
    attention_tolerance,
    cache_of,
    filled_cache,
    held_by,
    matmul_tolerance,
    on_both,
    padded,
    poisoned,
    random_norm,
    random_rotary,
    random_stack,
    reserved,
    run,
    step_tables,
    upload,
)

from sluice.kernels.cache import F16, Q4, Q8, CacheShape
from sluice.kernels.drafting import Paths
from sluice.kernels.operands import MlaSpec
from sluice.kernels.reference import kv_entries
from sluice.kernels.shapes import MlaShape
from sluice.kernels.step import PAGE_TOKENS, Span

quantized = pytest.mark.parametrize("format", [Q8, Q4], ids=QUANTIZED)

NORMED, GATED = {"normed": True}, {"normed": True, "gated": True}
ATTENTION_CASES = {
    # (heads, kv heads, head size, rotary pairs), options, spans as (past, count or parents)
    "first token": ((4, 4, 64, 32), {}, [(0, 1)]),
    "decode": ((8, 2, 128, 64), NORMED, [(130, 1)]),
    "deep decode": ((8, 2, 128, 64), {}, [(1500, 1)]),
    "batch": ((9, 3, 64, 32), {}, [(63, 1), (64, 1), (700, 1), (0, 5), (5, 1)]),
    "short chunk": ((7, 1, 32, 16), NORMED, [(500, 27)]),
    "prefill": ((4, 2, 128, 64), {}, [(0, 200)]),
    "mixed": ((4, 2, 64, 32), NORMED, [(100, 1), (40, 70), (0, 9)]),
    "window decode": ((4, 2, 64, 32), {"window": 100}, [(1000, 1), (50, 2)]),
    "window prefill": ((4, 2, 64, 32), {"window": 48}, [(90, 150)]),
    "narrow decode": ((20, 1, 16, 8), {}, [(200, 1), (3, 2)]),
    "narrow prefill": ((4, 2, 16, 8), {}, [(30, 70)]),
    "48 decode": ((4, 2, 48, 24), NORMED, [(70, 1), (130, 3)]),
    "80 decode": ((3, 1, 80, 16), {}, [(70, 3), (129, 1)]),
    "80 prefill": ((2, 1, 80, 40), {}, [(30, 70)]),
    "96 decode": ((2, 2, 96, 48), {}, [(190, 1)]),
    "192 prefill": ((2, 1, 192, 32), {}, [(30, 70)]),
    "gated decode": ((8, 1, 256, 32), GATED, [(300, 1), (3, 2)]),
    "gated prefill": ((4, 2, 256, 32), GATED, [(30, 70), (9, 1)]),
    "tree": ((4, 2, 64, 32), {}, [(60, TREE), (3, 2)]),
    "large tree": ((4, 2, 64, 32), {}, [(100, [-1, *(node // 2 for node in range(63))])]),
    "blocks": ((4, 2, 64, 32), {"causal": False}, [(60, 8), (0, 8), (300, 1)]),
    "window blocks": ((4, 2, 128, 64), {"causal": False, "window": 20}, [(120, 16), (3, 16)]),
}
EMULATED_ATTENTION = [
    ("decode", "q8"),
    ("gated decode", "q4"),
    ("80 decode", "q4"),
    ("tree", "q8"),
    ("mixed", "q8"),
    ("80 prefill", "q4"),
]


@cases(ATTENTION_CASES, EMULATED_ATTENTION)
def test_attention(name, case, format):
    sizes, options, spans = ATTENTION_CASES[case]

    def scenario(ops):
        filled = filled_cache(ops, (2, *sizes[1:3]), spans, format)
        return attending(ops, spec_of(ops, *sizes, **options), *filled)

    with reserved(name, heads=max(LIMITS.heads, sizes[0])) as backend:
        check(backend, scenario, attention_tolerance(backend))


SPARSE_CASES = {
    # (heads, kv heads, head size, rotary pairs), pages before the step, spans as (pages seen, count)
    "short": ((4, 2, 64, 32), 5, [(2, 20)]),
    "one token": ((6, 3, 64, 32), 9, [(4, 1)]),
    "two spans": ((4, 2, 32, 16), 3, [(1, 64), (2, 30)]),
    "from the start": ((4, 2, 64, 32), 0, [(0, 128), (1, 128), (3, 1)]),
    "long": ((8, 4, 128, 64), 20, [(3, 128), (12, 128), (0, 128), (9, 128), (5, 70)]),
}
SPARSE_LIMITS = dataclasses.replace(LIMITS, rows=1024)


def sparse_step(ops, kv_heads, size, before, shapes, format):
    """Every head of every span sees its own choice of earlier pages, and always the latest."""
    pages, lists, done = torch.randperm(CACHE_PAGES), [], before
    values = torch.full((CACHE_PAGES, 2, kv_heads, PAGE_TOKENS, size), torch.nan)
    values[pages[:before]] = torch.randn(before, *values.shape[1:])
    for seen, count in shapes:
        own = -(-count // PAGE_TOKENS)
        chosen = torch.rand(kv_heads, max(done - 1, 0)).argsort()[:, : max(seen - 1, 0)].sort().values
        latest = torch.arange(done - min(seen, 1), done + own).expand(kv_heads, -1)
        lists.append(pages[torch.cat([chosen, latest], 1)])
        done += own
    spans = [
        Span([0] * count, seen * PAGE_TOKENS, listed[0].tolist())
        for (seen, count), listed in zip(shapes, lists, strict=True)
    ]
    step, rows = step_tables(ops, SPARSE_LIMITS, *spans), sum(count for _, count in shapes)
    step.rows[:rows, 1] = before * PAGE_TOKENS + torch.arange(rows)
    table = torch.cat(lists, 1)
    step = dataclasses.replace(step, pages=table.flatten().int().to(ops.device), head_stride=table.shape[1])
    return cache_of(ops, values, format), step, rows


@cases(SPARSE_CASES, [("short", "q8"), ("two spans", "f16")], ["f16", "q8"])
def test_each_head_attends_to_its_own_pages(name, case, format):
    sizes, before, spans = SPARSE_CASES[case]

    def scenario(ops):
        filled = sparse_step(ops, *sizes[1:3], before, spans, format)
        return attending(ops, spec_of(ops, *sizes, normed=True), *filled)

    with reserved(name, rows=SPARSE_LIMITS.rows) as backend:
        check(backend, scenario, attention_tolerance(backend))


FULL = MlaShape(2, 0, 512, 128, 64, 128)
MLA_CASES = {
    # shape, spans as (past, count or parents)
    "decode": (FULL, [(300, 1)]),
    "prefill": (FULL, [(20, 70)]),
    "batch": (MlaShape(20, 0, 48, 32, 16, 16), [(63, 1), (0, 1), (200, 1), (5, 6)]),
    "groups of 16": (MlaShape(4, 0, 64, 32, 16, 32), [(100, 1), (0, 70)]),
    "tree": (MlaShape(4, 0, 64, 32, 32, 32), [(60, TREE)]),
}


@cases(MLA_CASES, [("tree", "q8"), ("groups of 16", "q4")])
def test_mla(name, case, format):
    shape, spans = MLA_CASES[case]

    def scenario(ops):
        cache, step, rows = filled_cache(ops, (1, 1, shape.cached_size), spans, format)
        spec = MlaSpec(
            shape,
            shape.query_size**-0.5,
            random_rotary(ops, shape.rotary_size // 2),
            random_norm(ops, shape.rank),
            random_stack(ops, "F16", shape.heads, shape.rank, shape.nope_size),
            random_stack(ops, "F16", shape.heads, shape.value_size, shape.rank),
        )
        queries = padded(activations(ops, rows, shape.heads * shape.query_size), step)
        latents = padded(torch.randn(rows, shape.cached_size).to(ops.device), step)
        out = poisoned(ops, len(step.rows), shape.heads * shape.value_size)

        def act():
            run(ops, lambda: ops.mla_attention(queries, latents, spec, cache, step, out))
            return out[:rows]

        return cache, act

    with reserved(name, latent=shape, heads=shape.heads, head_size=shape.query_size) as backend:
        check(backend, scenario, 2 * matmul_tolerance(backend, "F16"))


@cases(["16", "48", "64", "256"], [("64", "q8"), ("48", "q4")])
def test_store_keys(name, case, format):
    size = int(case)

    def scenario(ops):
        cache, step, rows = filled_cache(ops, (2, 2, size), [(60, TREE), (0, 3)], format)
        spec, x = spec_of(ops, 4, 2, size, 8, normed=True), padded(activations(ops, rows, 9 * size), step)
        return cache, lambda: run(ops, lambda: ops.drafting.store_keys(x, 4 * size, spec, cache, step))

    with reserved(name) as backend:
        check(backend, scenario)


@quantized
@pytest.mark.parametrize("name", backends.ALL)
def test_values_that_are_zero_tied_tiny_or_huge(name, format):
    values = torch.zeros(7, 32)
    values[1, [3, 20]], values[2, [3, 20]] = torch.tensor([2.0, -2]), torch.tensor([-2.0, 2])
    values[3], values[4, 7], values[5, 30], values[6, :2] = 3, 2**-24, 11 * 2**-24, torch.tensor([6e4, -9])

    def scenario(ops):
        cache, step, rows = filled_cache(ops, (2, 1, 32), [(0, len(values))], format)
        x = padded(torch.cat([values * 0, values], 1).to(ops.device, ops.activation_dtype), step)
        run(ops, lambda: ops.drafting.store_keys(x, 0, spec_of(ops, 1, 1, 32, 16), cache, step))
        return by_kv_entry(held_by(cache))[step.rows[:rows, 2].cpu()]

    with reserved(name) as backend:
        got, want = on_both(backend, scenario)
    assert torch.equal(got, want)
    assert want[1, 1, 0, [3, 20]].tolist() == [2 - 2 / format.zero, -2]


KEPT_KV_ENTRIES = {"16": (2, 2, 16), "80": (2, 1, 80), "128": (2, 2, 128), "latents": (1, 1, 576)}


@cases(KEPT_KV_ENTRIES, [("16", "q4"), ("80", "q8")])
def test_keep_kv_entries(name, case, format):
    kinds, heads, size = KEPT_KV_ENTRIES[case]

    def scenario(ops):
        cache = cache_of(ops, torch.randn(2, 4, kinds, heads, PAGE_TOKENS, size), format)
        step = upload(ops, Span([0] * 9, 61, [2, 0], parents=TREE), Span([0] * 9, 5, [3], parents=TREE))
        counts, rows = torch.zeros(len(step.spans)), torch.zeros(len(step.spans), len(TREE))
        counts[:2], rows[:2, :4] = torch.tensor([4, 2]), torch.tensor([[0, 2, 5, 6], [16, 17, 0, 0]])
        paths = Paths(*(part.int().to(ops.device) for part in (counts, rows, rows, rows[:, :2])))
        before = cache.data.clone()
        run(ops, lambda: ops.drafting.keep_kv_entries(cache, step, paths))
        assert not torch.equal(cache.data, before)
        return cache.data.cpu()

    with reserved(name) as backend:
        assert torch.equal(*on_both(backend, scenario))


# The reference


def round_trip(values, format):
    """Quantize and dequantize `[PAGE_TOKENS, size]`."""
    return held_by(cache_of(backends.create("reference"), values[None, None, None], format))[0, 0, 0]


def gguf_round_trip(values, kind):
    return torch.from_numpy(gguf.quants.dequantize(gguf.quants.quantize(values.numpy(), kind), kind))


def test_q4_is_ggufs_q4_0_but_for_rounding_the_scale_first():
    torch.manual_seed(0)
    values = torch.randn(PAGE_TOKENS, 1024)
    ours, theirs = round_trip(values, Q4), gguf_round_trip(values, gguf.GGMLQuantizationType.Q4_0)
    assert (ours != theirs).float().mean() < 0.002
    assert ((ours - values).abs() <= (theirs - values).abs()).all()


def test_q8_is_as_exact_as_ggufs_q8_0():
    torch.manual_seed(0)
    values = torch.randn(PAGE_TOKENS, 1024)
    ours, theirs = round_trip(values, Q8), gguf_round_trip(values, gguf.GGMLQuantizationType.Q8_0)
    assert 0.97 < (ours - values).norm() / (theirs - values).norm() < 1.01
    assert Q8.kv_entry_bytes(32) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q8_0][1]


@pytest.mark.parametrize("size", [16, 48, 64, 80, 96, 128, 256])
def test_the_hadamard_transform_keeps_dot_products_and_levels_a_large_dimension(size):
    torch.manual_seed(0)
    shape, (queries, keys) = CacheShape(2, 1, size, Q4), torch.randn(2, PAGE_TOKENS, size)
    keys[:, 5] += 30
    spread_queries, spread_keys = kv_entries.spread(queries, shape), kv_entries.spread(keys, shape)
    torch.testing.assert_close(spread_queries @ spread_keys.T, queries @ keys.T, rtol=0, atol=2e-4)
    torch.testing.assert_close(kv_entries.spread(spread_keys, shape), keys, rtol=0, atol=2e-5)
    assert (round_trip(spread_keys, Q4) - spread_keys).norm() < 0.7 * (round_trip(keys, Q4) - keys).norm()
    assert kv_entries.spread(keys, shape._replace(format=F16)) is keys
