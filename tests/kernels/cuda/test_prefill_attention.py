"""A prompt's attention with float16 sums: its accuracy on extreme inputs, its splits, and its registers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import product

import backends
import cubins
import pytest
import torch
from cuda_emulator import EmulatedDriver
from kernel_operands import (
    LIMITS,
    TREE,
    activations,
    assert_rows_close,
    cache_of,
    filled_cache,
    on_both,
    poisoned,
    random_rotary,
    run,
    upload,
)

from sluice.kernels.backend import WIDE_HEAD_SIZE
from sluice.kernels.cache import F16, Q4, Q8, Cache, CacheShape
from sluice.kernels.cuda.attention.paged import Attention
from sluice.kernels.cuda.attention.prefill import choose_prefill_shape
from sluice.kernels.cuda.backend import CudaBackend
from sluice.kernels.cuda.runtime.compiler import Compiler
from sluice.kernels.cuda.runtime.driver import Card, Driver
from sluice.kernels.operands import AttentionSpec
from sluice.kernels.step import PAGE_TOKENS, Span, StepLayout

SHARED_BYTES = {75: 64 << 10, 86: 99 << 10, 89: 99 << 10, 120: 99 << 10}
HEADS, KV_HEADS, TOKENS = 2, 1, 70
HALF_MAX = torch.finfo(torch.float16).max


def on_card(*values):
    return pytest.param(*values, marks=backends.needs_gpu)


@contextmanager
def geforce(target):
    """A back end that runs a GeForce's code, which `target` names as for SLUICE_CUDA_ARCH, or emulates it."""
    torch.manual_seed(0)
    with closing(CudaBackend(EmulatedDriver(120) if target == "emulated" else Driver(target))) as backend:
        backend.reserve(replace(LIMITS, head_size=WIDE_HEAD_SIZE))
        yield backend


def large_key_channels(queries, keys, values):
    """Qwen2.5's biases give all keys a few such channels, and every score a large offset."""
    keys[..., 3] += 1000
    queries[..., 3] += 100


def cancelling_channels(queries, keys, values):
    """The scores end up small, but their partial sums are large."""
    keys[..., 3], keys[..., -3] = 2000, -2000
    queries[..., 3] = queries[..., -3] = 30


def one_large_key(queries, keys, values):
    """Only its own tile needs float32 sums."""
    keys[PAGE_TOKENS + 5, :, 3] = -HALF_MAX
    queries[..., 3] = 2 + queries[..., 3].abs()


def scores_near_the_limit(queries, keys, values):
    """This is the worst case: every partial sum is nearly as large as those that go to float32."""
    size = keys.shape[-1]
    keys[..., 3], queries[..., 3] = 3 * size**0.5, 4 if size == WIDE_HEAD_SIZE else 8


def largest_values(queries, keys, values):
    queries *= 0.01
    values[..., ::2] = HALF_MAX


def tiny_values(queries, keys, values):
    values += 2
    values *= 1e-4


def sink(queries, keys, values):
    """The first key takes nearly all the weight and has no value, so the result is made of tiny weights."""
    keys[..., 3], keys[0], queries[..., 3] = 0, 0, 8
    keys[0, :, 3] = 1.25 * keys.shape[-1] ** 0.5
    values *= 10_000
    values[0] = 0


def gemma(queries, keys, values):
    """Gemma 4 does not divide its scores by the root of the head size, and Gemma 3's values are large."""
    queries *= keys.shape[-1] ** 0.5
    values *= 5000


TOLERANCES = {
    large_key_channels: 0.006,
    cancelling_channels: 0.006,
    one_large_key: 0.004,
    scores_near_the_limit: 0.04,
    largest_values: 0.002,
    tiny_values: 0.002,
    sink: 0.006,
    gemma: 0.04,
}
CARD_SIZES = [
    on_card(target, size, 3000) for target in ("compute_75", "compute_86") for size in (64, 128, 256, 512)
]


@pytest.mark.parametrize("change", TOLERANCES, ids=lambda change: change.__name__)
@pytest.mark.parametrize(
    ("target", "size", "past"), [*CARD_SIZES, ("emulated", 64, 260), ("emulated", 512, 70)]
)
def test_extreme_inputs_agree_with_float64(target, size, past, change):
    with geforce(target) as ops:
        pages = (past + TOKENS) // PAGE_TOKENS + 1
        queries, kv_entries = (
            torch.randn(TOKENS, HEADS, size),
            torch.randn(2, pages * PAGE_TOKENS, KV_HEADS, size),
        )
        change(queries, *kv_entries)
        queries, kv_entries = queries.half(), kv_entries.half()
        cache = cache_of(ops, kv_entries.unflatten(1, (pages, PAGE_TOKENS)).permute(1, 0, 3, 2, 4))
        step = upload(ops, Span([0] * TOKENS, past, list(range(pages))))
        qkv, out = (poisoned(ops, len(step.rows), heads * size) for heads in (HEADS + 2 * KV_HEADS, HEADS))
        qkv[:TOKENS] = torch.cat([queries, *kv_entries[:, past : past + TOKENS]], 1).flatten(1)
        no_rotation = torch.tensor([[1.0], [0.0]], device=ops.device).repeat(LIMITS.context, 1, 8)
        spec = AttentionSpec(HEADS, KV_HEADS, size, size**-0.5, no_rotation)
        run(ops, lambda: ops.attention(qkv, spec, cache, step, out))

    keys, values = kv_entries[:, : past + TOKENS].double().transpose(1, 2)
    seen = torch.ones(TOKENS, past + TOKENS, dtype=torch.bool).tril(past)
    want = torch.nn.functional.scaled_dot_product_attention(
        queries.double().transpose(0, 1), keys, values, seen, enable_gqa=True
    )
    assert_rows_close(out[:TOKENS].view(TOKENS, HEADS, size), want.transpose(0, 1), TOLERANCES[change])


STEPS = {
    # window, spans as (past, count or parents)
    "a deep prompt beside other spans": (0, [(700, 1), (500, 70), (0, 3), (150, TREE)]),
    "a window over several splits": (270, [(400, 130)]),
}
CARD_KV_ENTRIES = [
    on_card("compute_86", size, format) for size in (64, 128, 256, 512) for format in (F16, Q8, Q4)
]


@pytest.mark.parametrize("case", STEPS)
@pytest.mark.parametrize(
    ("target", "size", "format"), [*CARD_KV_ENTRIES, ("emulated", 64, F16), ("emulated", 512, F16)]
)
def test_splits_merge_into_the_reference_result(target, size, format, case):
    window, spans = STEPS[case]

    def scenario(ops):
        cache, step, rows = filled_cache(ops, (2, KV_HEADS, size), spans, format)
        spec = AttentionSpec(HEADS, KV_HEADS, size, size**-0.5, random_rotary(ops, 16), window=window)
        inputs = activations(ops, len(step.rows), (HEADS + 2 * KV_HEADS) * size)
        qkv, out = inputs.clone(), poisoned(ops, len(step.rows), HEADS * size)
        recording = ops.record(lambda: ops.attention(qkv, spec, cache, step, out))
        for _ in range(2):  # The second replay shows that the first left the counters at zero.
            qkv.copy_(inputs)
            out.fill_(torch.nan)
            recording()
            ops.fence()()
        return out[:rows]

    with geforce(target) as backend:  # The two may round a few new KV entries to different codes.
        assert_rows_close(*on_both(backend, scenario), 0.05 if format == Q4 else 0.006)


def prompt_launch(capability, size, format=F16, group=1):
    """Return the attention launch for a prompt, in a model with `group` query heads per KV head."""
    card, tensor = (
        Card("imagined", capability, 80, SHARED_BYTES.get(capability, 163 << 10)),
        torch.empty(128, 1),
    )
    layout = StepLayout(128, 1, 1)
    step = layout.views(layout.allocate(tensor.device), 128, 1)
    spec = AttentionSpec(2 * group, 2, size, 1.0, torch.empty(1, 2, 32), gated=size == 256)
    cache = Cache(CacheShape(2, 2, size, format), tensor)
    return Attention(card, LIMITS, torch.device("meta")).launches(tensor, spec, cache, step, tensor)[-1]


def test_only_a_geforce_gets_float16_sums_and_only_by_default(monkeypatch):
    monkeypatch.delenv("SLUICE_CUDA_PREFILL", raising=False)
    assert {prompt_launch(capability, 128).kernel for capability in SHARED_BYTES} == {"attend_prefill"}
    assert {prompt_launch(capability, 128).kernel for capability in (80, 90, 100)} == {"attend"}
    monkeypatch.setenv("SLUICE_CUDA_PREFILL", "f16")
    assert {prompt_launch(capability, 128).kernel for capability in SHARED_BYTES} == {"attend"}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_head_has_a_shape_that_fits(capability):
    card, sizes = Card("imagined", capability, 80, SHARED_BYTES[capability]), range(16, 257, 16)
    for format, size, value_size in product((F16, Q8, Q4), sizes, sizes):
        shape = choose_prefill_shape(card, CacheShape(2, 1, size, format), min(size, value_size))
        assert shape.resident * shape.shared_bytes <= card.shared_bytes


# Heads of 256 leave the fewest registers. The other shapes take a minute of one core to compile, so they are
# checked only where the GPU tests run.
TIGHTEST = [(75, 256, F16, 6), (86, 256, F16, 6), (120, 256, F16, 6)]
HEAD_SHAPES = (64, 4), (128, 1), (256, 4), (256, 6), (256, 8)
ALL_SHAPES = [
    (capability, size, format, group)
    for capability, (size, group), format in product(SHARED_BYTES, HEAD_SHAPES, (F16, Q8, Q4))
]


@pytest.mark.parametrize("shapes", [TIGHTEST, on_card(ALL_SHAPES)], ids=["tightest", "all"])
def test_no_shape_spills_registers(shapes):
    def spills(shape):
        return cubins.stack_bytes(Compiler(f"sm_{shape[0]}").compile(prompt_launch(*shape).module))

    with ThreadPoolExecutor() as pool:
        assert [
            shape for shape, spilled in zip(shapes, pool.map(spills, shapes), strict=True) if spilled
        ] == []
