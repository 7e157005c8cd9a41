"""CPU-only guarantees about the KV cache formats. test_cache_formats.py compares them with the reference."""

from dataclasses import replace
from functools import partial

import backends
import pytest
import torch
from kernel_operands import TREE, cache_of, filled_cache, held_by, random_rotary, reserved, run, upload

from sluice.kernels.cache import KV_FORMATS, Q4, Q8, Cache, KvFormat, Overflow
from sluice.kernels.operands import AttentionSpec
from sluice.kernels.step import PAGE_TOKENS, Span


def attend(ops, spec, cache, step, qkv):
    out = torch.empty(len(qkv), spec.heads * spec.head_size)
    run(ops, partial(ops.attention, qkv.clone(), spec, cache, step, out))
    return out


@pytest.mark.parametrize("format", KV_FORMATS)
@pytest.mark.parametrize(("heads", "size", "past"), [(2, 64, 130), (4, 80, 252), (40, 32, 60), (14, 512, 70)])
@pytest.mark.parametrize("name", backends.CPU)
def test_a_trees_node_equals_a_plain_step_to_the_bit(name, heads, size, past, format):
    with reserved(name) as ops:
        cache = cache_of(ops, torch.randn(5, 2, 2, PAGE_TOKENS, size), KV_FORMATS[format])
        spec = AttentionSpec(heads, 2, size, 0.2, random_rotary(ops, 16), sinks=8 * torch.randn(heads))
        qkv, pages = torch.randn(len(TREE), (heads + 4) * size), [3, 0, 4, 1, 2]
        nodes = attend(ops, spec, cache, upload(ops, Span([0] * len(TREE), past, pages, parents=TREE)), qkv)
        for depth, node in enumerate([0, 2, 5, 6]):
            plain = attend(ops, spec, cache, upload(ops, Span([0], past + depth, pages)), qkv[node, None])
            assert torch.equal(plain[0], nodes[node])


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("name", backends.CPU)
def test_a_sliding_layer_reads_no_page_before_its_window(name, tokens):
    """A hidden key has a weight of 0, which would not cancel a NaN among the values."""
    with reserved(name) as ops:
        kv_entries = torch.randn(12, 2, 2, PAGE_TOKENS, 64)
        kv_entries[:9] = torch.nan
        spec = AttentionSpec(4, 2, 64, 0.2, random_rotary(ops, 16), window=128)
        step = upload(ops, Span([0] * tokens, 9 * PAGE_TOKENS + 127, range(12)))
        assert (
            attend(ops, spec, cache_of(ops, kv_entries), step, torch.randn(tokens, 8 * 64)).isfinite().all()
        )


@pytest.mark.parametrize(("size", "stride"), [(384, 0), (64, 8), (64, 56)])
def test_unfit_heads_are_refused(size, stride):
    with reserved("cpu-portable") as ops:
        cache, step, rows = filled_cache(ops, (2, 1, size), [(3, 1)])
        spec = AttentionSpec(1, 1, size, 0.2, random_rotary(ops, 16), rotary_stride=stride)
        with pytest.raises(ValueError, match="no kernel serves"):
            attend(ops, spec, cache, step, torch.zeros(rows, 3 * size))


@pytest.mark.parametrize("format", [Q8, Q4], ids=["q8", "q4"])
@pytest.mark.parametrize("name", backends.CPU)
def test_values_round_as_the_references_do_and_nan_is_kept(name, format):
    def stored(ops):
        torch.manual_seed(0)
        cache, step, rows = filled_cache(ops, (2, 1, 96), [(0, 2 * PAGE_TOKENS)], format)
        x = torch.randn(rows, 2 * 96) * torch.logspace(-8, 4, rows)[:, None]
        x[::2], x[70, 100], x[71, 191] = x[::2].half(), torch.nan, torch.inf
        spec = AttentionSpec(1, 1, 96, 1.0, random_rotary(ops, 16))
        run(ops, partial(ops.drafting.store_keys, x, 0, spec, cache, step))
        return held_by(cache)[:, 1].nan_to_num(torch.nan, torch.nan, torch.nan)

    with reserved(name) as ops:
        got, want = stored(ops), stored(backends.create("reference"))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def reshaped(cache, **fields):
    return Cache(cache.shape._replace(**fields), cache.data)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda cache: replace(cache, overflow=Overflow(cache.data, cache.data)), "no overflow"),
        (partial(reshaped, heads=1), r"a cache of \[2, 2, 64\] a token, not \[2, 1, 64\]"),
        (partial(reshaped, format=Q8), "expected a contiguous CPU tensor"),
        (partial(reshaped, format=KvFormat("q2", 2)), "no kernel serves"),
    ],
)
def test_an_unfit_cache_is_refused(spoil, message):
    with reserved("cpu-portable") as ops:
        cache, step, rows = filled_cache(ops, (2, 2, 64), [(3, 1)], Q4)
        spec = AttentionSpec(2, 2, 64, 0.2, random_rotary(ops, 16))
        with pytest.raises(ValueError, match=message):
            attend(ops, spec, spoil(cache), step, torch.zeros(rows, 6 * 64))


@pytest.mark.parametrize(
    ("stride", "window", "message"), [(1, 9, "a window"), (-1, 0, "cannot hold"), (10**6, 0, "cannot hold")]
)
def test_unfit_block_tables_are_refused(stride, window, message):
    with reserved("cpu-portable") as ops:
        cache, step, rows = filled_cache(ops, (2, 2, 64), [(0, 1)])
        spec = AttentionSpec(2, 2, 64, 0.2, random_rotary(ops, 16), window=window)
        with pytest.raises(ValueError, match=message):
            attend(ops, spec, cache, replace(step, head_stride=stride), torch.zeros(rows, 6 * 64))
