"""The launch shapes that only operands of a real model's size reach. These need a GPU."""

import dataclasses
import math
from contextlib import closing, nullcontext
from unittest import mock

import backends
import pytest
import torch
from engines import limit_chunks, load, random_tokens
from kernel_operands import activations, cache_of, on_both, poisoned, random_norm, run, step_tables
from model_shapes import SHAPES
from random_model import write_model
from sanitizer import SANITIZED_CARD

import sluice
from sluice.engine import loaded
from sluice.kernels.cache import KV_FORMATS, Cache, CacheShape, Overflow, RamPages
from sluice.kernels.drafting import MAX_CANDIDATES, Candidates, Paths, Roots, Sequences
from sluice.kernels.operands import AttentionSpec, DeltaSpec, Limits, Norm, SamplerState, Setting
from sluice.kernels.reference import kv_entries
from sluice.kernels.reference import ops as reference
from sluice.kernels.shapes import DeltaShape
from sluice.kernels.step import PADDING, PAGE_TOKENS, Span, Step, parents_of
from sluice.quant.formats import FORMATS
from sluice.quant.weight import Weight

pytestmark = backends.needs_gpu

HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, CONTEXT = 4096, 32, 8, 128, 17408
VOCABULARY, DELTA = 248_320, DeltaShape(16, 32, 128, 128, 4)
MOST_STEPS = 12 if SANITIZED_CARD else 500  # of a whole model, which the sanitizer makes slow
LIMITS = Limits(512, 64, CONTEXT, 28672, 1 << 25, HEADS, HEAD_SIZE, VOCABULARY, HIDDEN, 512 << 20, DELTA)


@pytest.fixture(params=backends.GPU)
def ops(request):
    torch.manual_seed(0)
    with closing(backends.create(request.param)) as created:
        created.reserve(LIMITS)
        yield created


def random_matrix(ops, name, rows, columns=HIDDEN):
    """Return a loaded matrix and its values. Clearing two top bits keeps each float16 in the bytes small."""
    format = FORMATS[name]
    blocks = torch.randint(0, 256, (rows, format.row_bytes(columns)), dtype=torch.uint8, device=ops.device)
    blocks[:, 1::2] &= 0x9F if format.block_size > 1 else 0xAF
    return ops.load_matrix(Weight.from_blocks(format, blocks.cpu())), format.decode(blocks)


def worst_row_error(got, want):
    return ((got.float() - want).norm(dim=-1) / want.norm(dim=-1)).max().item()


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0", "F16", "IQ3_S", "Q1_0", "Q2_0"])
def test_matmuls(ops, name):
    norm = Norm(torch.full((HIDDEN,), 1 / 64, device=ops.device), 1e-5)
    for rows in (4096, 6144, 14336, *(24576, 28672, 70000) * (name == "Q4_K")):
        matrix, values = random_matrix(ops, name, rows)
        for tokens in (1, 8, 16, 24, 32, 64, 128, 512):
            x = torch.randn(tokens, HIDDEN, device=ops.device)
            out = torch.full((tokens, rows), torch.nan, device=ops.device)
            ops.record(lambda x=x, matrix=matrix, out=out: ops.linear(x, [matrix], out, norm=norm))()
            assert worst_row_error(out, reference.normalize(x, norm) @ values.T) < 0.002, (rows, tokens)


@pytest.mark.parametrize("tokens", [16, 24, 32])
def test_matmuls_of_long_rows(ops, tokens):
    matrix, values = random_matrix(ops, "Q6_K", HIDDEN, 12288)
    x, out = activations(ops, tokens, 12288) / 64, torch.zeros(tokens, HIDDEN, device=ops.device)
    run(ops, lambda: ops.linear(x, [matrix], out, accumulate=True))
    assert worst_row_error(out, x.float() @ values.T) < 0.002


@pytest.mark.parametrize(
    "shapes", [[(16384, 1)], [(9000, 24)], [(5000, 128)], [(37 * n, 1) for n in range(32)], [(9, 2)] * 50]
)
@pytest.mark.parametrize("format", KV_FORMATS)
def test_attention(ops, shapes, format):
    """The reference reads the KV entries that the kernels stored, since the two may round differently."""
    cache = cache_of(ops, torch.randn(320, 2, KV_HEADS, PAGE_TOKENS, HEAD_SIZE), KV_FORMATS[format])
    free = torch.randperm(len(cache)).tolist()
    spans = [
        Span([0] * count, past, [free.pop() for _ in range(-(-(past + count) // PAGE_TOKENS))], slot)
        for slot, (past, count) in enumerate(shapes)
    ]
    tables, used = step_tables(ops, LIMITS, *spans), Step(tuple(spans)).rows
    rows, on_host = len(tables.rows), step_tables(backends.create("reference"), LIMITS, *spans)
    angles = torch.rand(CONTEXT, HEAD_SIZE // 2) * 7
    spec = AttentionSpec(HEADS, KV_HEADS, HEAD_SIZE, 0.3, torch.stack([angles.cos(), angles.sin()], 1))
    qkv = torch.randn(rows, (HEADS + 2 * KV_HEADS) * HEAD_SIZE).half()
    on_card, inputs = dataclasses.replace(spec, rotary=spec.rotary.to(ops.device)), qkv.to(ops.device)
    out, want = poisoned(ops, rows, HIDDEN), torch.zeros(rows, HIDDEN)
    run(ops, lambda: ops.attention(inputs, on_card, cache, tables, out))

    with mock.patch.object(kv_entries, "store") if cache.shape.format.quantized else nullcontext():
        reference.attention(qkv.float(), spec, Cache(cache.shape, cache.data.cpu()), on_host, want)
    assert worst_row_error(out[:used].cpu(), want[:used]) < 0.005


@pytest.mark.parametrize("format", KV_FORMATS)
@pytest.mark.parametrize("counts", [[1], [24], [64, 128]])
def test_layers_take_turns_with_the_staging_buffer(ops, counts, format):
    """The layers run in one graph, where a layer's kernels start before the previous layer's finish."""
    layers, pages, in_ram = 4, 200, 190
    shape = CacheShape(2, KV_HEADS, HEAD_SIZE, KV_FORMATS[format])
    some = cache_of(ops, torch.randn(16, 2, KV_HEADS, PAGE_TOKENS, HEAD_SIZE), shape.format).data
    cache = Cache(shape, some[torch.randint(len(some), (layers, pages))])
    ram = ops.allocate_pinned(in_ram * layers * shape.page_bytes).view(in_ram, layers, *shape.page)
    ram.transpose(0, 1).copy_(cache.data[:, :in_ram])
    overflow = Overflow(RamPages(in_ram, ops.device), torch.empty_like(cache.data[0]))
    overflow.pages.add(ram, pinned=True)
    spec = AttentionSpec(HEADS, KV_HEADS, HEAD_SIZE, 0.3, torch.rand(CONTEXT, 2, 64, device=ops.device))
    qkv = activations(ops, layers, ops.bucket(sum(counts)), (HEADS + 2 * KV_HEADS) * HEAD_SIZE)

    def attend(cache, first_pages):
        listed, past = [*first_pages, *range(in_ram, pages)], (in_ram + 2) * PAGE_TOKENS
        spans = [Span([0] * count, past + sum(counts[:at]), listed) for at, count in enumerate(counts)]
        step, x, out = step_tables(ops, LIMITS, *spans), qkv.clone(), poisoned(ops, *qkv.shape[:2], HIDDEN)
        run(ops, lambda: [ops.attention(x[at], spec, cache[at], step, out[at]) for at in range(layers)])
        return out[:, : sum(counts)]

    want = attend(cache, range(in_ram))
    cache.data[:, :in_ram] = 0xFF
    assert torch.equal(attend(Cache(shape, cache.data, overflow), range(-1, -1 - in_ram, -1)), want)


def speculate(ops, size, layers=2, depths=15, rows=64, past=4):
    """Grow a tree and verify it in one recording, and then keep the path to its last node."""

    def words(*shape, value=0):
        return torch.full(shape, value, dtype=torch.int32, device=ops.device)

    def floats(*shape):
        return torch.randn(shape).to(ops.device)

    def mix(count, call):
        """Return every layer's outputs for `count` random rows, and the calls that fill them."""
        x = activations(ops, layers, rows, DELTA.channels + DELTA.values + 2 * DELTA.value_heads)
        out = poisoned(ops, layers, count, DELTA.values)
        return out, lambda: [call(at, x[at, :count], out[at]) for at in range(layers)]

    def chain(count, source):
        step = step_tables(ops, LIMITS, Span([0] * count, 0, [0], source=source, target=0))
        out, calls = mix(count, lambda at, x, out: ops.delta_net(x, spec, states[at], step, out))
        run(ops, calls)
        return out.cpu()

    rates = -torch.logspace(-3, 0, DELTA.value_heads).to(ops.device), floats(DELTA.value_heads)
    spec = DeltaSpec(
        DELTA, floats(DELTA.taps, DELTA.channels) / 2, *rates, random_norm(ops, DELTA.value_size)
    )
    states, drafting = ops.allocate_states(layers, 1, ops.state_floats(DELTA)), ops.drafting
    traces = poisoned(ops, layers, rows, drafting.trace_floats(DELTA), dtype=torch.float32)
    chain(past, PADDING)

    sequences = Sequences(words(1, 128), words(1, value=past), words(1, value=127), words(1, 1, value=-1))
    roots = Roots(step_tables(ops, LIMITS, Span([0], past, [0, 1], 0, source=0, target=0)), sequences)
    settings, seeds = floats(1, len(Setting)).zero_(), words(1).long()
    state = SamplerState(settings, seeds, floats(1, VOCABULARY), words(1, VOCABULARY), words(1))
    logits, count = floats(depths, VOCABULARY) * 12, 24 if size <= 24 else rows
    candidates = Candidates(words(1, depths, MAX_CANDIDATES), floats(1, depths, 1, MAX_CANDIDATES))
    step = dataclasses.replace(roots.step, rows=words(count, 6), spans=words(1, 6), outputs=words(count, 2))
    out, verify = mix(
        count, lambda at, x, out: drafting.delta_trees(x, spec, states[at], step, traces[at], out)
    )

    def propose():
        drafting.rank(logits, roots, state, 0, 0.0, candidates)
        drafting.grow_trees(roots, candidates, None, step, size=size, depth=depths, floor=0.0)
        verify()

    run(ops, propose)
    tree, sampled = step.rows[:size].cpu(), words(count)
    parents, node = parents_of(tree), size - 1
    while node:
        sampled[parents[node]], node = int(tree[node, 0]), parents[node]
    paths = Paths(words(1), words(1, size), words(1, size), words(1, 2))

    def keep():
        drafting.accept(step, sampled, sequences, state, paths)
        drafting.keep_states(traces, DELTA, states, step, paths)

    run(ops, keep)
    assert paths.finals.tolist() == [[size - 1, 0]]
    return tree.tolist(), out[:, :size].cpu(), chain(2, 0)


@pytest.mark.parametrize("size", [23, 64])
def test_a_tree_at_the_size_of_a_9b_hybrid(ops, size):
    got, want = on_both(ops, lambda ops: speculate(ops, size))
    assert got[0] == want[0]
    assert worst_row_error(got[1], want[1]) < 0.004
    assert worst_row_error(got[2], want[2]) < 0.001


@pytest.fixture(scope="module", params=["llama-3.1-8b", "qwen3.5-9b", "qwen3.6-35b-a3b"])
def wide_model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "model.gguf"
    write_model(dataclasses.replace(SHAPES[request.param], layers=4, vocabulary=8192), path)
    yield path
    path.unlink()


def test_overlapping_kernels_change_no_token(wide_model, monkeypatch):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this card has no dependent launch")
    steps = min(300, MOST_STEPS)

    def answers():
        with sluice.Engine(wide_model, device="cuda", draft="none") as engine:
            for count, length in ((1, 3), (16, 3), (24, 3), (1, 500)):
                prompts = [[5 + n] * length for n in range(count)]
                for stream in engine.stream_batch(prompts, max_tokens=steps, seed=1, ignore_eos=True):
                    stream.wait()
                    yield stream.token_ids

    overlapped = list(answers())
    monkeypatch.setattr("sluice.kernels.cuda.runtime.driver.DEPENDENT_LAUNCH_CAPABILITY", math.inf)
    assert list(answers()) == overlapped
    assert len(set(overlapped[0])) > steps / 3


@pytest.mark.parametrize("mode", backends.GPU)
def test_steps_of_every_size_agree_with_the_reference(wide_model, mode, monkeypatch):
    """Near ties between random experts may fall the other way, which moves those tokens' logits and later
    ones'. So the median depends on the seed (0.008 to 0.03), and only the lowest quarter shows rounding."""
    tokens = random_tokens(500)
    with monkeypatch.context() as patch:
        patch.setattr(loaded, "create_backend", lambda settings: backends.create("reference"))
        with sluice.Engine(wide_model, device="cpu", draft="none") as engine:
            want, routes = engine.logits(tokens), engine._loaded.plan.limits.experts is not None
    with load(wide_model, mode) as engine:
        for chunk in (1, 4, 16, 64, 100, 500):
            limit_chunks(engine, chunk)
            read = slice(chunk * MOST_STEPS)
            errors = (engine.logits(tokens[read]) - want[read]).norm(dim=-1) / want[read].norm(dim=-1)
            assert errors.quantile(0.25) < 0.015 and errors.median() < 0.04, chunk
            assert errors.max() < (0.5 if routes else 0.015), chunk
