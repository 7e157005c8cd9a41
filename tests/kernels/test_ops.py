"""Every op of every back end against the reference."""

import dataclasses
import threading
import time
import weakref

import backends
import pytest
import torch
from kernel_operands import (
    LIMITS,
    PLAIN,
    TREE,
    activations,
    assert_rows_close,
    filled_cache,
    held_by,
    matmul_tolerance,
    on_both,
    poisoned,
    random_norm,
    random_rotary,
    random_weight,
    reserved,
    run,
    upload,
    whole_blocks,
)

from sluice.kernels.backend import NO_TOKEN
from sluice.kernels.operands import AttentionSpec, Flag, SamplerState, Setting
from sluice.kernels.reference.sampling import gumbel_noise, truncate
from sluice.kernels.scores import MAX_TOP, SCORE_WORDS
from sluice.kernels.step import Span, Step, StepLayout, sampled_token
from sluice.quant.formats import FORMATS


@pytest.fixture(params=backends.ALL)
def backend(request):
    with reserved(request.param) as created:
        yield created


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tokens", [1, 3, 13, 32, 75])
def test_linear_of_each_format(backend, name, tokens):
    columns = whole_blocks(name, 520 if name in PLAIN else 608)

    def scenario(ops):
        matrix = ops.load_matrix(random_weight(name, 83, columns))
        x, out = activations(ops, tokens, columns), poisoned(ops, tokens, 83, dtype=torch.float32)
        run(ops, lambda: ops.linear(x, [matrix], out))
        return out

    assert_rows_close(*on_both(backend, scenario), matmul_tolerance(backend, name))


@pytest.mark.parametrize("tokens", [1, 7, 16, 40])
def test_linear_joins_formats_with_norm_and_bias(backend, tokens):
    shapes = [("Q4_K", 96), ("F16", 32), ("Q6_K", 45), ("Q4_K", 2), ("Q8_0", 1)]

    def scenario(ops):
        matrices = [ops.load_matrix(random_weight(name, rows, 512)) for name, rows in shapes]
        x = torch.randn(tokens, 512).mul(1e5).to(ops.device)  # a residual stream can exceed float16
        norm, bias, out = random_norm(ops, 512), torch.randn(176).to(ops.device), poisoned(ops, tokens, 176)
        run(ops, lambda: ops.linear(x, matrices, out, norm=norm, bias=bias))
        return out

    assert_rows_close(*on_both(backend, scenario), matmul_tolerance(backend, "Q4_K"))


@pytest.mark.parametrize("tokens", [1, 16, 150])
@pytest.mark.parametrize("biased", [False, True])
def test_linear_accumulates_long_rows(backend, tokens, biased):
    def scenario(ops):
        matrix = ops.load_matrix(random_weight("Q4_K", 200, 3840))
        x, out = activations(ops, tokens, 3840), torch.randn(tokens, 200).mul(4).to(ops.device)
        bias = torch.randn(200).to(ops.device) if biased else None
        run(ops, lambda: ops.linear(x, [matrix], out, bias=bias, accumulate=True))
        return out

    assert_rows_close(*on_both(backend, scenario), matmul_tolerance(backend, "Q4_K"))


@pytest.mark.parametrize("tokens", [1, 9, 32, 70])
@pytest.mark.parametrize(
    "names", [("Q4_K", "Q4_K"), ("Q8_0", "Q5_K"), ("BF16", "BF16"), ("IQ3_S", "IQ3_XXS")]
)
def test_gated_linear(backend, tokens, names):
    def scenario(ops):
        gate, up = (ops.load_matrix(random_weight(name, 168, 256)) for name in names)
        x, norm, out = (
            torch.randn(tokens, 256).to(ops.device),
            random_norm(ops, 256),
            poisoned(ops, tokens, 168),
        )
        run(ops, lambda: ops.gated_linear(x, gate, up, out, norm=norm))
        return out

    assert_rows_close(*on_both(backend, scenario), 2 * matmul_tolerance(backend, *names))


def test_a_windows_step_is_the_step_over_its_own_pages(backend):
    spans = [
        Span([1] * 70, 100, [0, 1, 2]),
        Span([2], 63, [3]),
        Span([3] * len(TREE), 60, [4, 5], parents=TREE),
    ]
    spans = [dataclasses.replace(s, window_pages=[[p + n for p in s.pages] for n in (10, 20)]) for s in spans]
    layout, rows = StepLayout(128, 8, 3, windows=2), backend.bucket(Step(tuple(spans)).rows)

    def tables(spans):
        layout.write(Step(tuple(spans)), (flat := layout.allocate(torch.device("cpu"))).numpy(), rows)
        return layout.views(flat.to(backend.device), rows, 0)

    step, out = tables(spans), tables([])
    run(backend, lambda: backend.window_step(step, 2, out))
    expected = tables([dataclasses.replace(span, pages=span.window_pages[1]) for span in spans])
    assert torch.equal(out.rows, expected.rows)
    for span, own in zip(spans, out.spans.tolist(), strict=False):
        assert step.pages[own[3] :][: len(span.pages)].tolist() == span.window_pages[1]
    assert torch.equal(out.spans[:, [0, 1, 2, 4, 5]], step.spans[:, [0, 1, 2, 4, 5]])


@pytest.mark.parametrize("name", FORMATS)
def test_embed_and_gather(backend, name):
    columns = whole_blocks(name, 288)

    def scenario(ops):
        table = ops.load_matrix(random_weight(name, 45, columns))
        step = upload(ops, Span([44, 0, 17], 0, [0], slot=0), Span([sampled_token(2)], 5, [1], slot=2))
        last = torch.tensor([1, 2, 30], dtype=torch.int32, device=ops.device)
        hidden = poisoned(ops, len(step.rows), columns, dtype=torch.float32)
        picked = poisoned(ops, len(step.outputs), columns, dtype=torch.float32)

        def calls():
            ops.embed(table, step, last, hidden, 12.5)
            ops.gather(hidden, step, picked)

        run(ops, calls)
        return torch.cat([hidden[:4], picked[:2]])

    assert_rows_close(*on_both(backend, scenario), 0.002)


ATTENTION_CASES = {
    # heads, kv heads, head size, rotary pairs, head norms, window, spans as (past, count or parents)
    "first token": (4, 4, 64, 32, False, 0, [(0, 1)]),
    "decode": (8, 2, 128, 64, False, 0, [(130, 1)]),
    "deep decode": (8, 2, 128, 64, True, 0, [(2500, 1)]),
    "batch": (9, 3, 64, 32, False, 0, [(63, 1), (64, 1), (700, 1), (0, 5), (5, 1)]),
    "short chunk": (7, 1, 32, 16, True, 0, [(500, 27)]),
    "prefill": (8, 2, 128, 64, False, 0, [(0, 200)]),
    "mixed": (6, 2, 64, 32, True, 0, [(300, 1), (100, 90), (0, 33), (17, 1)]),
    "window decode": (4, 2, 64, 32, False, 100, [(1000, 1), (50, 2)]),
    "window prefill": (4, 2, 64, 32, False, 48, [(90, 150)]),
    "odd heads": (3, 1, 80, 16, False, 0, [(70, 3)]),
    "wide decode": (4, 1, 256, 32, True, 0, [(200, 2)]),
    "wide prefill": (4, 2, 256, 32, True, 0, [(30, 70)]),
    "gated decode": (8, 1, 256, 32, True, 0, [(900, 1), (3, 2)]),
    "gated prefill": (6, 2, 32, 8, True, 0, [(30, 70), (9, 1)]),
    "tree": (4, 2, 64, 32, False, 0, [(60, TREE), (3, 2)]),
    "large tree": (4, 2, 64, 32, False, 0, [(100, [-1, *(node // 2 for node in range(63))])]),
}


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention(backend, case):
    heads, kv_heads, size, pairs, normed, window, shapes = ATTENTION_CASES[case]

    def scenario(ops):
        cache, step, rows = filled_cache(ops, (2, kv_heads, size), shapes)
        rotary, gated = random_rotary(ops, pairs), case.startswith("gated")
        spec = AttentionSpec(heads, kv_heads, size, 2 * size**-0.5, rotary, window=window, gated=gated)
        if normed:
            spec = dataclasses.replace(
                spec, query_norm=random_norm(ops, size), key_norm=random_norm(ops, size)
            )
        inputs = activations(ops, rows, (heads + 2 * kv_heads + gated * heads) * size)
        qkv, out = poisoned(ops, len(step.rows), inputs.shape[1]), poisoned(ops, len(step.rows), heads * size)
        recording = ops.record(lambda: ops.attention(qkv, spec, cache, step, out))
        for _ in range(2):  # a second replay shows that the first left the scratch memory fit for use
            qkv[:rows] = inputs
            out.fill_(torch.nan)
            recording()
            ops.fence()()
        return out[:rows].view(rows, heads, size), held_by(cache)

    (got, got_cache), (want, want_cache) = on_both(backend, scenario)
    assert_rows_close(got, want, 0.006)
    torch.testing.assert_close(got_cache, want_cache, rtol=0.002, atol=0.002, equal_nan=True)


SAMPLING_CASES = [
    {},
    {"TEMPERATURE": 1.0},
    {"TEMPERATURE": 0.7, "TOP_K": 40, "TOP_P": 0.9},
    {"TEMPERATURE": 5.0, "TOP_K": 3},
    {"TEMPERATURE": 5.0, "TOP_K": 1},
    {"TEMPERATURE": 9.0, "TOP_K": 900},
    {"TEMPERATURE": 2.0, "TOP_P": 0.3},
    {"TEMPERATURE": 2.0, "TOP_P": 0.0},
    {"TEMPERATURE": 3.0, "MIN_P": 0.4},
    {"TEMPERATURE": 3.0, "TOP_K": 20, "TOP_P": 0.6, "MIN_P": 0.2},
    {"ADJUSTED": 1, "REPETITION": 1.8},
    {"ADJUSTED": 1, "TEMPERATURE": 1.0, "TOP_K": 10, "PRESENCE": 1.5, "FREQUENCY": 0.7},
]


def sampler_state(ops, cases, vocabulary):
    neutral = {"TOP_P": 1, "REPETITION": 1}
    settings = [[float((neutral | case).get(column.name, 0)) for column in Setting] for case in cases]
    slots = len(cases)
    bias = torch.randn(slots, vocabulary).masked_fill(torch.rand(slots, vocabulary) < 0.1, -torch.inf)
    return SamplerState(
        settings=torch.tensor(settings, device=ops.device),
        seeds=torch.randint(-(2**62), 2**62, (slots,)).to(ops.device),
        bias=bias.to(ops.device),
        counts=torch.randint(0, 6, (slots, vocabulary), dtype=torch.int32).to(ops.device),
        last=torch.full((slots,), 7, dtype=torch.int32, device=ops.device),
    )


def draw(ops, state, logits, masks=None, past=0):
    """Sample row i of `logits` in the slots' reverse order."""
    count = len(logits)
    step = upload(ops, *(Span([0], past, [0], slot=count - 1 - index) for index in range(count)))
    padded = torch.zeros(len(step.outputs), logits.shape[1], device=ops.device)
    padded[:count] = logits
    out = torch.zeros(len(step.outputs), dtype=torch.int32, device=ops.device)
    run(ops, lambda: ops.sample(padded, step, state, masks, out))
    torch.testing.assert_close(padded[:count].cpu(), logits, rtol=0, atol=0, equal_nan=True)
    return out[:count].tolist()


@pytest.mark.parametrize(("vocabulary", "masked"), [(1003, False), (1003, True), (140_001, False)])
def test_sample(backend, vocabulary, masked):
    cases = SAMPLING_CASES if vocabulary < 10_000 else SAMPLING_CASES[::2]

    def scenario(ops):
        state, drawn, masks = sampler_state(ops, cases, vocabulary), [], None
        if masked:
            masks = ops.allocate_shared(LIMITS.outputs, -(-vocabulary // 32))
            masks.copy_(torch.randint(-(2**31), 2**31, masks.shape))
        for past in range(6 if vocabulary < 10_000 else 1):
            drawn.append(draw(ops, state, torch.randn(len(cases), vocabulary) * 3 - past * 4, masks, past))
        return drawn, state.last.tolist(), state.counts.cpu()

    got, want = on_both(backend, scenario)
    assert got[:2] == want[:2]
    assert torch.equal(got[2], want[2])


@pytest.mark.parametrize("spread", [1, 0.001])
def test_sample_cuts_between_the_right_two_tokens(backend, spread):
    """The last token to keep gets so much noise that it wins, unless the first to cut is there too."""
    cuts, vocabulary = [(2, 1), (128, 0.7), (129, 1), (9000, 1), (0, 0.3), (0, 0.9), (9000, 0.8)], 12_007
    cases = [{"TEMPERATURE": 2, "TOP_K": top_k, "TOP_P": top_p} for top_k, top_p in cuts]
    state, rows, winners = sampler_state(backend, cases, vocabulary), [], []
    ranked = torch.randn(vocabulary).sort(descending=True).values * spread
    ranked[0] = 5
    for settings, seed in zip(state.settings.tolist(), state.seeds.tolist(), strict=True):
        last = int(truncate(ranked, settings).isfinite().sum()) - 1
        *quiet, loud, loudest = gumbel_noise(seed, 0, vocabulary).argsort().tolist()
        rows.append(ranked[torch.tensor([*quiet[:last], loud, loudest, *quiet[last:]]).argsort()])
        winners.append(loud)
    assert draw(backend, state, torch.stack(rows[::-1])) == winners[::-1]


@pytest.mark.parametrize("name", ["cuda", "emulated-turing"])
def test_more_rows_are_sampled_than_the_scratch_holds(name):
    def scenario(ops):
        state = sampler_state(ops, SAMPLING_CASES, 203)
        masks = ops.allocate_shared(LIMITS.outputs, 7).random_(-(2**31), 2**31)
        return draw(ops, state, torch.randn(len(SAMPLING_CASES), 203), masks)

    with reserved(name) as backend:
        backend._scratch.temporaries = backend._scratch.temporaries[:100_000]
        got, want = on_both(backend, scenario)
    assert got == want


@pytest.mark.parametrize("name", [*backends.GPU, "emulated"])
def test_score(name):
    torch.manual_seed(0)
    logits, tokens = torch.randn(4, 7001) * 4, torch.tensor([5, 7000, 0, NO_TOKEN], dtype=torch.int32)
    logits[1, 300:330] += 20
    logits[2, 25:], logits[3, 77] = -torch.inf, torch.nan
    with reserved(name) as ops:
        out = torch.zeros(4, SCORE_WORDS, dtype=torch.int32, device=ops.device)
        run(ops, lambda: ops.score(logits.to(ops.device), tokens.to(ops.device), out))
    values, ids = out.cpu()[:, : 1 + MAX_TOP].view(torch.float32), out.cpu()[:, 1 + MAX_TOP :]
    expected = logits[:3].log_softmax(-1)
    best = expected.topk(MAX_TOP)
    wanted = torch.cat([expected[range(3), tokens[:3].tolist()][:, None], best.values], 1)
    torch.testing.assert_close(values[:3], wanted, rtol=0, atol=1e-4)
    assert ids[:3].tolist() == best.indices.tolist()
    assert values[3].isnan().all() and 0 <= ids[3].min() <= ids[3].max() < 7001


def test_sample_keeps_ties_and_reports_broken_rows(backend):
    def scenario(ops):
        hot = {"TEMPERATURE": 1.0, "TOP_K": 2}
        logits = torch.randn(6, 700)
        logits[0], logits[1, 100::50] = 1.5, 9.0
        logits[2, 333], logits[3, 5], logits[4], logits[5, 699] = torch.nan, torch.inf, -torch.inf, torch.nan
        state = sampler_state(ops, [{}, hot, hot, hot, {}, hot], 700)
        return draw(ops, state, logits), state.last.tolist()

    got, want = on_both(backend, scenario)
    assert got == want
    assert got[0][1:] == [100, *[NO_TOKEN] * 4]


def test_hand_off_waits_for_the_host(backend):
    flags, masks = backend.allocate_shared(len(Flag)), backend.allocate_shared(1, 2)
    state, step = sampler_state(backend, [{}], 64), upload(backend, Span([0], 0, [0], slot=0))
    logits = torch.zeros(1, 64, device=backend.device)
    out = torch.zeros(1, dtype=torch.int32, device=backend.device)

    def calls():
        backend.signal(flags)
        backend.wait(flags, 60.0)
        backend.sample(logits, step, state, masks, out)

    def host(turn):
        while flags[Flag.REQUESTED] < turn:
            time.sleep(0.001)
        time.sleep(0.02)
        masks[0, 1] = 1 << turn
        flags[Flag.ANSWERED] = turn

    recording = backend.record(calls)
    for turn in (1, 2):
        logits.zero_()
        worker = threading.Thread(target=host, args=(turn,), daemon=True)
        worker.start()
        recording()
        backend.fence()()
        worker.join()
        assert (out.item(), flags.tolist()) == (32 + turn, [turn, turn, 0])


def test_hand_off_times_out(backend):
    flags = backend.allocate_shared(len(Flag))

    def calls():
        backend.signal(flags)
        backend.wait(flags, 0.01)

    run(backend, calls)
    assert flags.tolist() == [1, 0, 1]


@pytest.mark.parametrize("tokens", [1, 200])
def test_a_recording_keeps_its_tensors_alive(backend, tokens):
    matrix = backend.load_matrix(random_weight("Q8_0", 64, 256))
    x = torch.randn(tokens, 256).to(backend.device)
    got, want = poisoned(backend, tokens, 64), poisoned(backend, tokens, 64)
    norms = [random_norm(backend, 256)]
    run(backend, lambda: backend.linear(x, [matrix], want, norm=norms[0]))
    recording = backend.record(lambda: backend.linear(x, [matrix], got, norm=norms[0]))
    memory = weakref.ref(norms.pop().weight.untyped_storage())
    assert memory() is not None
    recording()
    backend.fence()()
    assert torch.equal(got, want)
    del recording
    assert memory() is None
