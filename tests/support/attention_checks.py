"""Compares a back end's attention with the reference's, over a cache of any format.

Rounding can flip a code between back ends. So what a back end stored is held to the reference's values before
they are rounded, and its results to the reference's over the KV entries that it really stored.
"""

from unittest import mock

import backends
import pytest
import torch
from kernel_operands import (
    activations,
    assert_rows_close,
    held_by,
    on_both,
    padded,
    poisoned,
    random_norm,
    random_rotary,
)

from sluice.kernels.cache import KV_FORMATS, Cache
from sluice.kernels.operands import AttentionSpec
from sluice.kernels.reference import kv_entries

QUANTIZED = ["q8", "q4"]


def cases(names, emulated, formats=QUANTIZED):
    """List every case and format on hardware, and only the given (case, format) pairs on the emulators."""
    listed = [(name, case, f) for name in backends.CPU + backends.GPU for case in names for f in formats]
    listed += [(name, *pair) for name in backends.EMULATED for pair in emulated]
    params = [pytest.param(*head, KV_FORMATS[f], id="-".join([*head, f])) for *head, f in listed]
    return pytest.mark.parametrize(("name", "case", "format"), params)


def by_kv_entry(head_pages):
    """Reshape `[pages, kinds, heads, PAGE_TOKENS, any]` to `[KV entries, kinds, heads, any]`."""
    return head_pages.movedim(3, 1).flatten(0, 1)


def assert_rounded(cache, written, exact, slack):
    """`slack` is how far the back end's own values may be from `exact`, as a share of a group's largest."""
    format, held = cache.shape.format, by_kv_entry(held_by(cache))[written]
    if not format.quantized:
        return torch.testing.assert_close(held, exact, rtol=0.002, atol=0.002)
    scales = by_kv_entry(kv_entries.parts(cache.data, cache.shape)[1])[written].view(torch.float16).float()
    held, exact = (part.unflatten(-1, (scales.shape[-1], -1)) / scales[..., None] for part in (held, exact))
    for extreme in (-exact.amin(-1), exact.abs().amax(-1)):
        assert (extreme / format.zero - 1).abs().max() < 2**-11 + 2 * slack
    assert (held - exact.clamp(-format.zero, format.zero - 1)).abs().max() < 0.5 + slack * format.zero


def check(backend, scenario, tolerance=None):
    """`scenario(ops)` gives a layer's cache, and a function that runs the op on it and returns any result."""
    (cache, act), (twin, act_alike) = on_both(backend, scenario)
    got = act()
    before = Cache(twin.shape, twin.data.clone())
    twin.data.copy_(cache.data)
    with mock.patch.object(kv_entries, "store") as store:
        want = act_alike()
    written, exact = (torch.cat([call.args[at] for call in store.call_args_list]) for at in (1, 2))
    assert_rounded(twin, written, exact, 2e-5 if backend.activation_dtype == torch.float32 else 1.5e-3)
    for old, new in zip(*(kv_entries.parts(each.data, each.shape) for each in (before, twin)), strict=True):
        changed = by_kv_entry(old != new).flatten(1).any(1).nonzero()
        assert torch.isin(changed, written).all(), "a cell of no row was written"
    if tolerance:
        assert_rows_close(got, want, tolerance)


def attending(ops, spec, cache, step, rows):
    size = spec.head_size
    inputs = padded(activations(ops, rows, spec.row_heads * size), step)
    qkv, out = torch.empty_like(inputs), poisoned(ops, len(step.rows), spec.heads * size)

    def act():
        recording = ops.record(lambda: ops.attention(qkv, spec, cache, step, out))
        qkv.copy_(inputs)
        recording()
        ops.fence()()
        return out[:rows].view(rows, spec.heads, size)

    return cache, act


def spec_of(ops, heads, kv_heads, size, pairs, normed=False, **options):
    norms = [random_norm(ops, size) for _ in range(2 * normed)]
    return AttentionSpec(heads, kv_heads, size, 2 * size**-0.5, random_rotary(ops, pairs), *norms, **options)
