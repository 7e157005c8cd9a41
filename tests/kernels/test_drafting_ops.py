"""The ops of speculative decoding on every back end against the reference, and that against worked cases.

test_delta_trees.py tests the ops on DeltaNet.
"""

import dataclasses
import math

import backends
import pytest
import torch
from kernel_operands import (
    CACHE_PAGES,
    LIMITS,
    TREE,
    activations,
    assert_rows_close,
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
    random_weight,
    reserved,
    run,
    upload,
)

from sluice.kernels.backend import NO_TOKEN
from sluice.kernels.drafting import MATCHES, MAX_MATCH, Candidates, Paths, Roots, Sequences
from sluice.kernels.operands import (
    AttentionSpec,
    DeltaSpec,
    Experts,
    MlaSpec,
    Router,
    Routes,
    SamplerState,
    Setting,
)
from sluice.kernels.shapes import DeltaShape, ExpertShape, MlaShape
from sluice.kernels.step import (
    MAX_TREE_TOKENS,
    OUTPUT_FIELDS,
    PADDING,
    PAGE_TOKENS,
    ROW_FIELDS,
    SPAN_FIELDS,
    Span,
    StepBuffers,
    parents_of,
)

SLOTS = 6
ROOTS = 4
ROOT_SLOTS = (3, 0, 5, 1)
ROOT_PAGES = 5
CONTEXT = ROOT_PAGES * PAGE_TOKENS
VOCABULARY = 515
JUNK = 77  # fills the memory that an op must write, or must leave alone
HEAP = [-1, *(node // 2 for node in range(MAX_TREE_TOKENS - 1))]
DELTA = DeltaShape(key_heads=2, value_heads=4, key_size=32, value_size=32, taps=4)
EXPERTS = ExpertShape(count=8, used=2, width=32, shared_width=32)
MLA = MlaShape(heads=4, query_rank=0, rank=64, nope_size=32, rotary_size=16, value_size=32)


@pytest.fixture(params=backends.ALL)
def backend(request):
    with reserved(request.param, outputs=MAX_TREE_TOKENS) as created:
        yield created


@pytest.fixture(params=backends.CPU + backends.GPU)
def hardware(request):
    """A real back end, for cases that would take the emulator too long."""
    with reserved(request.param, delta=DELTA, experts=EXPERTS, latent=MLA) as created:
        yield created


@pytest.fixture
def reference():
    with reserved("reference") as created:
        yield created


def words(ops, values):
    return torch.as_tensor(values, dtype=torch.int32).to(ops.device)


def junk(ops, *shape):
    return words(ops, torch.full(shape, JUNK))


def floats(ops, *shape):
    return torch.randn(shape).to(ops.device)


def listed(record):
    return {name: value.tolist() for name, value in vars(record).items() if torch.is_tensor(value)}


def random_text(length, alphabet=VOCABULARY):
    return torch.randint(alphabet, (length,)).tolist()


def sequences_of(ops, texts, rooms=(), stops=(), context=CONTEXT):
    """Text i, which ends in its anchor, has slot `ROOT_SLOTS[i]` and may gain `rooms[i]` tokens."""
    history = torch.randint(VOCABULARY, (SLOTS, context))
    lengths, ends = torch.zeros(SLOTS), torch.full((SLOTS,), context - 1)
    table = torch.full((SLOTS, 4), PADDING)
    for slot, text in zip(ROOT_SLOTS, texts, strict=False):
        history[slot, : len(text)], lengths[slot] = torch.tensor(text), len(text) - 1
    for slot, room in zip(ROOT_SLOTS, rooms, strict=False):
        ends[slot] = lengths[slot] + room
    table[:, : len(stops)] = torch.tensor(stops)
    return Sequences(*(words(ops, part) for part in (history, lengths, ends, table)))


def roots_of(ops, texts, count=ROOTS, **options):
    spans = [(JUNK, JUNK, JUNK, root * ROOT_PAGES, 2 * root, 2 * root + 1) for root in range(count)]
    outputs = [(root, ROOT_SLOTS[root] if root < len(texts) else PADDING) for root in range(count)]
    pages = torch.randperm(CACHE_PAGES)
    step = StepBuffers(junk(ops, count, ROW_FIELDS), *(words(ops, part) for part in (spans, outputs, pages)))
    return Roots(step, sequences_of(ops, texts, **options))


def blank_step(ops, roots, rows, outputs):
    tables = (rows, ROW_FIELDS), (len(roots.step.spans), SPAN_FIELDS), (outputs, OUTPUT_FIELDS)
    return StepBuffers(*(junk(ops, *shape) for shape in tables), roots.step.pages)


def tree_step(ops, *spans):
    """Return a step as `grow_trees` writes it, with an output per row. None is an unused span."""
    step = upload(ops, *(span or Span([], 0, []) for span in (*spans, Span([0], 0, [0]))))
    slots = [span.slot for span in spans if span for _ in span.tokens]
    count = min(MAX_TREE_TOKENS, ops.bucket(len(slots) + 1))
    rows = step.rows[:count].clone()
    rows[len(slots) :] = words(ops, (0, 0, PADDING, PADDING, 0, 0))
    table = [(0, 0, 0, 0, PADDING, PADDING)] * len(spans)
    first_row = first_page = 0
    for index, span in enumerate(spans):
        if span:
            table[index] = first_row, len(span.tokens), span.past, first_page, span.source, span.target
            first_row, first_page = first_row + len(span.tokens), first_page + len(span.pages)
    outputs = [*enumerate(slots), *[(0, PADDING)] * (count - len(slots))]
    return StepBuffers(rows, words(ops, table), words(ops, outputs), step.pages)


def tree(root, past, parents, tokens=None):
    tokens, pages = (
        tokens or range(100, 100 + len(parents)),
        range(root * ROOT_PAGES, (root + 1) * ROOT_PAGES),
    )
    return Span(tokens, past, pages[::-1], ROOT_SLOTS[root], parents, 2 * root, 2 * root + 1)


def sampler_state(ops, *cases, vocabulary=VOCABULARY):
    """Case i holds the settings of slot `ROOT_SLOTS[i]`."""
    settings = torch.zeros(SLOTS, len(Setting))
    settings[:, [Setting.TOP_P, Setting.REPETITION]] = 1
    for slot, case in zip(ROOT_SLOTS, cases, strict=False):
        for name, value in case.items():
            settings[slot, Setting[name]] = value
    return SamplerState(
        settings.to(ops.device),
        torch.randint(-(2**62), 2**62, (SLOTS,)).to(ops.device),
        floats(ops, SLOTS, vocabulary),
        words(ops, torch.randint(4, (SLOTS, vocabulary))),
        junk(ops, SLOTS),
    )


def random_candidates(ops, roots, depths, count, kind="block", alphabet=24, spread=2.0):
    tokens = torch.rand(roots, depths, alphabet).argsort()[..., :count]
    logits = torch.randn(roots, depths, count if kind == "paired" else 1, alphabet) * spread
    scores = logits.log_softmax(-1).sort(descending=True).values[..., :count]
    if kind == "paired":
        scores = scores.gather(-1, torch.rand(scores.shape).argsort())
    return Candidates(words(ops, tokens.contiguous()), scores.contiguous().to(ops.device), kind == "chain")


def assert_scores_close(got, want):
    """A NaN score counts as -inf."""
    got, want = (scores.cpu().nan_to_num(-math.inf, math.inf, -math.inf) for scores in (got, want))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=3e-4)


# Feeding a draft


def test_place(backend):
    def scenario(ops):
        x, norm, first_row = floats(ops, 11, 72) * 30, random_norm(ops, 72), words(ops, [4])
        wide, same = activations(ops, 20, 240), poisoned(ops, 11, 72, dtype=torch.float32)

        def calls():
            ops.drafting.place(x, wide, 72, scale=0.125, first_row=first_row)
            ops.drafting.place(x, wide, 168, norm=norm, scale=3.0)
            ops.drafting.place(x, same, norm=norm)

        recording = ops.record(calls)
        first_row.fill_(9)
        recording()
        ops.fence()()
        return wide.float().cpu(), same.cpu()

    got, want = on_both(backend, scenario)
    torch.testing.assert_close(got[0], want[0], rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(got[1], want[1], rtol=1e-5, atol=1e-5)


def test_carry(backend):
    def scenario(ops):
        rows, slots, back = floats(ops, 9, 200), floats(ops, SLOTS, 200), floats(ops, 9, 200)
        outputs = words(ops, [(8, 2), (0, PADDING), (3, 5), (1, 0)])

        def calls():
            ops.drafting.carry(rows, outputs, slots, to_slots=True)
            ops.drafting.carry(slots, outputs[1:], back, to_slots=False)

        run(ops, calls)
        return slots.tolist(), back.tolist()

    got, want = on_both(backend, scenario)
    assert got == want


def test_store_keys(backend):
    def scenario(ops):
        cache = cache_of(ops, torch.full((CACHE_PAGES, 2, 2, PAGE_TOKENS, 64), JUNK))
        step = tree_step(ops, tree(0, 60, TREE), None, tree(2, 0, [-1, 0, 1]))
        spec = AttentionSpec(4, 2, 64, 0.125, random_rotary(ops, 16), key_norm=random_norm(ops, 64))
        x = padded(activations(ops, len(TREE) + 3, 9 * 64), step)
        run(ops, lambda: ops.drafting.store_keys(x, 4 * 64, spec, cache, step))
        return held_by(cache)

    torch.testing.assert_close(*on_both(backend, scenario), rtol=0.002, atol=0.002)


@pytest.mark.parametrize(("lags", "groups", "block"), [(2, 6, 8), (4, 2, 3)])
def test_convolve(backend, lags, groups, block):
    def scenario(ops):
        x, base, offsets = floats(ops, 24, 96), floats(ops, 2, lags, 96), floats(ops, 24, 2 * lags * groups)
        x[block - 1] = torch.nan  # which must not reach the next block
        before, after = poisoned(ops, 24, 96), floats(ops, 24, 96)

        def calls():
            ops.drafting.convolve(x, base, offsets, 0, block, before)
            ops.drafting.convolve(x, base, offsets, 1, block, after)

        run(ops, calls)
        return torch.stack([before.float(), after]).cpu()

    torch.testing.assert_close(*on_both(backend, scenario), rtol=1e-3, atol=1e-4, equal_nan=True)


# Drafting


def test_lay_chains(backend):
    cases = [{}, {"count": 8, "filler": 500}, {"depth": 2, "spare": 9}, {"depth": 3, "lag": 1}, {"lag": 1}]

    def scenario(ops):
        tables = []
        for texts in ([random_text(length) for length in (61, 2, 127)], []):
            roots, candidates = roots_of(ops, texts), random_candidates(ops, ROOTS, 3, 5).tokens
            for case in cases:
                count = case.get("count", 1)
                step = blank_step(ops, roots, ROOTS * count, ROOTS * max(1, count - 1))
                run(ops, lambda: ops.drafting.lay_chains(roots, candidates, step, **case))  # noqa: B023
                tables.append(listed(step))
        return tables

    got, want = on_both(backend, scenario)
    assert got == want


def rank(ops, logits, temperatures, count, cap=0.0):
    """Ranks `[ROOTS, depths, vocabulary]` into all but the first and last depth."""
    roots = roots_of(ops, [random_text(7 + 50 * root) for root in range(len(temperatures))])
    cases = ({"TEMPERATURE": temperature} for temperature in temperatures)
    state, depths = sampler_state(ops, *cases, vocabulary=logits.shape[2]), logits.shape[1] + 2
    out = Candidates(junk(ops, ROOTS, depths, count), floats(ops, ROOTS, depths, 1, count))
    rows = logits.flatten(0, 1).to(ops.device)
    run(ops, lambda: ops.drafting.rank(rows, roots, state, 1, cap, out))
    return out.tokens.tolist(), out.scores


def assert_ranked_alike(backend, scenario):
    (got_tokens, got_scores), (want_tokens, want_scores) = on_both(backend, scenario)
    assert got_tokens == want_tokens
    assert not got_scores.isnan().any()
    assert_scores_close(got_scores, want_scores)


@pytest.mark.parametrize("cap", [0.0, 6.0])
def test_rank(backend, cap):
    def scenario(ops):
        return rank(ops, torch.randn(ROOTS, 2, VOCABULARY) * 3 - 2, [0, 0.7, 2.0], 16, cap)

    assert_ranked_alike(backend, scenario)


def test_rank_of_tied_and_broken_rows(backend):
    def scenario(ops):
        logits = torch.randn(ROOTS, 2, VOCABULARY)
        logits[0, 0], logits[0, 1, 100::50] = 1.5, 9.0
        logits[1, 0, 514], logits[1, 1, 5], logits[2, 0] = torch.nan, torch.inf, -torch.inf
        logits[2, 1, :-3], logits[3, 1, 2:] = -torch.inf, -torch.inf  # fewer than there are candidates
        logits[3, 0] = torch.arange(VOCABULARY) / 8
        return rank(ops, logits, [0, 1.0, 0, 1.0], 16)

    assert_ranked_alike(backend, scenario)


@pytest.mark.parametrize(("count", "cap", "spread"), [(1, 0.0, 0.1), (8, 30.0, 5), (16, 0.0, 20)])
def test_rank_of_a_large_vocabulary(hardware, count, cap, spread):
    def scenario(ops):
        logits = torch.randn(ROOTS, 1, 50_257) * spread
        logits[0, 0, -20:] += 5 * spread  # the best are neighbours, at the very end
        return rank(ops, logits, [0, 1.0], count, cap)

    assert_ranked_alike(hardware, scenario)


def test_pair(backend):
    def scenario(ops):
        depths, count, width = 3, 16, 40
        roots = roots_of(ops, [random_text(5)] * 3)
        state, candidates = sampler_state(ops, {}, {"TEMPERATURE": 0.6}), random_candidates(ops, ROOTS, 3, 16)
        candidates.scores[0, 1, 0, 4:], candidates.scores[2, 2] = -torch.inf, -torch.inf
        hidden, anchors = floats(ops, ROOTS * depths, width) / 4, floats(ops, ROOTS * (depths + 1), width)
        before, after = floats(ops, 2, ROOTS * depths * count, width)
        out = poisoned(ops, ROOTS, depths, count, count, dtype=torch.float32)
        run(ops, lambda: ops.drafting.pair(candidates, hidden, anchors, before, after, roots, state, out))
        return out[:3]

    assert_scores_close(*on_both(backend, scenario))


def find_matches(ops, roots):
    out = junk(ops, len(roots.step.outputs), MATCHES, 2)
    run(ops, lambda: ops.drafting.find_matches(roots, out))
    return out


def test_find_matches(backend):
    def scenario(ops):
        phrase = random_text(MAX_MATCH + 4)
        batches = [
            [random_text(300, 3), random_text(200, 40), [9]],
            [[4] * 150, [4, 4, 4], [*phrase[-3:], 600, *phrase, 601, *phrase], list(range(130))],
        ]
        return [find_matches(ops, roots_of(ops, texts)).tolist() for texts in batches]

    got, want = on_both(backend, scenario)
    assert got == want


def test_find_matches_in_a_long_text(hardware):
    length = 1 << 18
    text, phrase = random_text(length), list(range(1000, 1012))
    planted = [(11, 12), (1 << 17, 9), (70_015, 9), (length - 100, 8), (5000, 8)]
    for place, count in [*planted, (length - 1, 12)]:
        text[place + 1 - count : place + 1] = phrase[-count:]
    found = find_matches(hardware, roots_of(hardware, [text], 1, context=length))
    assert found.tolist() == [[list(match) for match in planted[:MATCHES]]]


def grow(ops, roots, candidates, matched, size, depth=MAX_TREE_TOKENS - 1, floor=0.0):
    matches = find_matches(ops, roots) if matched else None
    step = blank_step(ops, roots, MAX_TREE_TOKENS, MAX_TREE_TOKENS)
    run(
        ops,
        lambda: ops.drafting.grow_trees(
            roots, candidates, matches, step, size=size, depth=depth, floor=floor
        ),
    )
    return step


DRAFTS = [(kind, matched) for kind in ("block", "chain", "paired") for matched in (False, True)]


@pytest.mark.parametrize(("kind", "matched"), [*DRAFTS, (None, True)])
def test_grow_trees(backend, kind, matched):
    def scenario(ops):
        def tables(texts, count=ROOTS, rooms=(), spread=2.0, **options):
            candidates = kind and random_candidates(ops, count, 7, 16, kind, spread=spread)
            if kind and count > 1:
                candidates.scores[0, 2], candidates.scores[1, 1, :, 1] = -torch.inf, torch.nan
            return listed(grow(ops, roots_of(ops, texts, count, rooms=rooms), candidates, matched, **options))

        texts = [random_text(60, 5), random_text(127, 24), [30, *[1, 2, 3] * 20], [7]]
        return [
            tables(texts[:1], 1, size=MAX_TREE_TOKENS, spread=4.0),
            tables(texts[2:3], 1, size=MAX_TREE_TOKENS),  # its matches repeat many times
            tables(texts, size=16),
            tables(texts[:3], size=21, rooms=(3, 0, 50)),  # the second is over
            tables(texts, size=16, rooms=(1, 2, 0, 0)),
            tables(texts[:3], size=21, depth=2),
            tables(texts, size=16, floor=0.07),
            tables(texts, size=1),
            tables(texts[:2], size=16, rooms=(0, 0)),
        ]

    for got, want in zip(*on_both(backend, scenario), strict=True):
        assert got == want


# Verifying


def test_note(backend):
    def scenario(ops):
        sequences = sequences_of(ops, [[1]] * ROOTS, rooms=(99, 99, 99, 64), stops=[13, 14])
        spans = [Span([0] * 3, 20 * root + 1, [0, 1], slot) for root, slot in enumerate(ROOT_SLOTS)]
        step, sampled = upload(ops, Span([0], 0, [2]), *spans), junk(ops, LIMITS.outputs)
        sampled[:ROOTS] = words(ops, [12, 14, NO_TOKEN, 15])
        run(ops, lambda: ops.drafting.note(step, sampled, sequences))
        return listed(sequences)

    got, want = on_both(backend, scenario)
    assert got == want


def accept(ops, spans, paths, last_tokens, **options):
    """The target agrees with each span's tree along its path of nodes, and then gives its last token."""
    step, sampled = tree_step(ops, *spans), []
    for span, path, last in zip(spans, paths, last_tokens, strict=True):
        if span:
            tokens = [*(span.tokens[node] for node in path[1:]), last]
            chosen = dict(zip(path, tokens, strict=True))
            sampled += [chosen.get(node, NO_TOKEN if node % 3 else 9) for node in range(len(span.tokens))]
    sampled = words(ops, sampled + [0] * (len(step.rows) - len(sampled)))
    texts = [random_text(span.past + 1 if span else 1) for span in spans]
    sequences, state = sequences_of(ops, texts, **options), sampler_state(ops, {"ADJUSTED": 1})
    size = max(len(span.tokens) if span else 1 for span in spans)
    out = Paths(junk(ops, len(spans)), *junk(ops, 2, len(spans), size), junk(ops, len(spans), OUTPUT_FIELDS))
    run(ops, lambda: ops.drafting.accept(step, sampled, sequences, state, out))
    counts = out.counts.tolist()
    return (
        step,
        out,
        {
            "rows": [rows[:count] for rows, count in zip(out.rows.tolist(), counts, strict=True)],
            "tokens": [tokens[:count] for tokens, count in zip(out.tokens.tolist(), counts, strict=True)],
            "finals": out.finals.tolist(),
            "sampled": sampled[: sum(len(span.tokens) for span in spans if span)].tolist(),
            "counts": state.counts.tolist(),
        }
        | listed(sequences),
    )


BRANCHES = [-1, 0, 0, 1, 2, 2, 5, 4, 6]
TWINS = [50, 7, 8, 8, 9, 7, 7, 7, 8]  # a token is the right child only under the right parent
FOREST = [tree(0, 61, BRANCHES, TWINS), None, tree(2, 127, BRANCHES), tree(3, 0, [-1])]
FOREST_PATHS = [[0, 2, 5, 6, 8], [], [0, 2, 4, 7], [0]]
CHAIN = list(range(-1, MAX_TREE_TOKENS - 1))
ACCEPT_CASES = {
    "later branches": (FOREST, FOREST_PATHS, [7, 0, 3, 4], {}),
    "no child": (FOREST, [[0], [], [0, 1], [0]], [9, 0, 104, 100], {}),
    "stop tokens": (FOREST, FOREST_PATHS, [7, 0, 3, 4], {"stops": [104, 4]}),
    "ends": (FOREST, FOREST_PATHS, [7, 0, 3, 4], {"rooms": (3, 0, 4, 1)}),
    "no token": (FOREST, [[0, 2], [], [0], [0]], [NO_TOKEN] * 4, {}),
    "high word": ([tree(0, 100, HEAP)], [[0, 2, 6, 14, 30, 62]], [1], {}),
    "whole chain": ([tree(0, 100, CHAIN)], [range(MAX_TREE_TOKENS)], [1], {}),
    "no tree": ([None, None], [[], []], [0, 0], {}),
}


def test_accept_and_keep_kv_entries(backend):
    def scenario(ops):
        results = {}
        for name, (*case, options) in ACCEPT_CASES.items():
            step, paths, results[name] = accept(ops, *case, **options)
            cache = cache_of(ops, torch.randn(3, ROOTS * ROOT_PAGES, 2, 2, PAGE_TOKENS, 16))
            run(ops, lambda: ops.drafting.keep_kv_entries(cache, step, paths))  # noqa: B023
            results[name] = results[name], cache.data.cpu()
        return results

    got, want = on_both(backend, scenario)
    for name in ACCEPT_CASES:
        assert got[name][0] == want[name][0], name
        assert torch.equal(got[name][1], want[name][1]), name


def test_keep_kv_entries_of_latents(hardware):
    def scenario(ops):
        step, paths, _ = accept(ops, *ACCEPT_CASES["later branches"][:3])
        cache = cache_of(ops, torch.randn(PAGE_TOKENS, 576).expand(2, ROOTS * ROOT_PAGES, 1, 1, -1, -1))
        run(ops, lambda: ops.drafting.keep_kv_entries(cache, step, paths))
        return cache.data.cpu()

    assert torch.equal(*on_both(hardware, scenario))


def sample_trees(ops, step, state, logits, masks=None):
    out = junk(ops, len(step.outputs))
    rows = padded(logits.to(ops.device), step)
    run(ops, lambda: ops.sample(rows, dataclasses.replace(step, trees=True), state, masks, out))
    return out[: len(logits)].tolist()


@pytest.mark.parametrize("parents", [BRANCHES, HEAP], ids=["forest", "high word"])
def test_sample_counts_the_tokens_along_each_path(backend, parents):
    penalties = {"ADJUSTED": 1, "REPETITION": 1.3, "PRESENCE": 0.5, "FREQUENCY": 1.5}

    def scenario(ops):
        spans = [tree(root, 60 + root, parents, random_text(len(parents), 4)) for root in range(ROOTS)]
        spans = spans[:1] if parents is HEAP else [spans[0], None, *spans[2:]]
        step, rows = tree_step(ops, *spans), sum(len(span.tokens) for span in spans if span)
        state = sampler_state(ops, penalties, {}, penalties | {"TEMPERATURE": 0.8}, {"TEMPERATURE": 1.0})
        logits, counts = torch.randn(rows, VOCABULARY), state.counts.tolist()
        logits[:, :4] += 12  # the drafted tokens compete with each other
        logits[4, 9] = torch.nan
        masks = ops.allocate_shared(MAX_TREE_TOKENS, -(-VOCABULARY // 32)).fill_(-1)
        masks[1::3, 0] = -2
        drawn = sample_trees(ops, step, state, logits, masks)
        assert (state.counts.tolist(), state.last.tolist()) == (counts, [JUNK] * SLOTS)
        return drawn

    got, want = on_both(backend, scenario)
    assert got == want


# The ordinary ops, as speculation calls them

BLOCK_CASES = {
    # heads, kv heads, head size, window, spans as (past, count)
    "blocks": (4, 2, 64, 0, [(60, 8), (0, 8), (300, 1)]),
    "window": (4, 2, 64, 20, [(120, 16), (3, 16)]),
    "image": (4, 2, 64, 0, [(70, 150), (300, 1)]),
    "image in a window": (4, 2, 64, 100, [(130, 150), (9, 1), (0, 70)]),
    "longest": (8, 2, 128, 0, [(1500, MAX_TREE_TOKENS)]),
    "long past": (8, 2, 128, 1000, [(2200, 16)]),
}


def attend_both_ways(backend, case):
    heads, kv_heads, size, window, shapes = BLOCK_CASES[case]

    def scenario(ops):
        cache, step, rows = filled_cache(ops, (2, kv_heads, size), shapes)
        rotary = random_rotary(ops, size // 2)
        spec = AttentionSpec(heads, kv_heads, size, 2 * size**-0.5, rotary, window=window, causal=False)
        qkv = padded(activations(ops, rows, (heads + 2 * kv_heads) * size), step)
        out = poisoned(ops, len(step.rows), heads * size)
        run(ops, lambda: ops.attention(qkv, spec, cache, step, out))
        return out[:rows].view(rows, heads, size)

    assert_rows_close(*on_both(backend, scenario), 0.006)


@pytest.mark.parametrize("case", ["blocks", "window", "image", "image in a window"])
def test_attention_that_is_not_causal(backend, case):
    attend_both_ways(backend, case)


@pytest.mark.parametrize("case", ["longest", "long past"])
def test_attention_that_is_not_causal_after_a_long_past(hardware, case):
    attend_both_ways(hardware, case)


@pytest.mark.parametrize("tokens", [1, 24])
def test_gated_linear_without_a_norm(backend, tokens):
    def scenario(ops):
        gate, up = (ops.load_matrix(random_weight("Q4_K", 168, 256)) for _ in range(2))
        x, out = activations(ops, tokens, 256), poisoned(ops, tokens, 168)
        run(ops, lambda: ops.gated_linear(x, gate, up, out, norm=None))
        return out

    assert_rows_close(*on_both(backend, scenario), 2 * matmul_tolerance(backend, "Q4_K"))


@pytest.mark.parametrize("tokens", [1, 24])
def test_linear_of_sixteen_matrices(hardware, tokens):
    def scenario(ops):
        matrices = [ops.load_matrix(random_weight(name, 48, 256)) for name in ["Q4_K", "Q6_K"] * 8]
        x, out = activations(ops, tokens, 256), poisoned(ops, tokens, 16 * 48)
        run(ops, lambda: ops.linear(x, matrices, out))
        return out

    assert_rows_close(*on_both(hardware, scenario), matmul_tolerance(hardware, "Q4_K"))


def test_embed_more_rows_than_a_step_has(hardware):
    def scenario(ops):
        table, rows = ops.load_matrix(random_weight("Q8_0", 45, 64)), torch.zeros(1024, ROW_FIELDS)
        rows[:, 0] = -1 - torch.arange(1024) * 100
        step = dataclasses.replace(upload(ops, Span([0], 0, [0], slot=0)), rows=words(ops, rows))
        last, out = words(ops, torch.randint(45, (1 << 17,))), poisoned(ops, 1024, 64, dtype=torch.float32)
        run(ops, lambda: ops.embed(table, step, last, out))
        return out

    assert_rows_close(*on_both(hardware, scenario), 0.002)


def attention_layer(ops, step, rows):
    spec = AttentionSpec(4, 2, 64, 0.2, random_rotary(ops, 32))
    cache = cache_of(ops, torch.randn(ROOTS * ROOT_PAGES, 2, 2, PAGE_TOKENS, 64))
    qkv, out = padded(activations(ops, rows, 8 * 64), step), poisoned(ops, len(step.rows), 4 * 64)
    return lambda: ops.attention(qkv, spec, cache, step, out), out, cache.data


def mla_layer(ops, step, rows):
    heads, rotary = MLA.heads, random_rotary(ops, MLA.rotary_size // 2)
    keys = random_stack(ops, "F16", heads, MLA.rank, MLA.nope_size)
    values = random_stack(ops, "F16", heads, MLA.value_size, MLA.rank)
    spec = MlaSpec(MLA, 0.2, rotary, random_norm(ops, MLA.rank), keys, values)
    cache = cache_of(ops, torch.randn(ROOTS * ROOT_PAGES, 1, 1, PAGE_TOKENS, MLA.cached_size))
    queries = padded(activations(ops, rows, heads * MLA.query_size), step)
    latents = padded(floats(ops, rows, MLA.cached_size), step)
    out = poisoned(ops, len(step.rows), heads * MLA.value_size)
    return lambda: ops.mla_attention(queries, latents, spec, cache, step, out), out, cache.data


def delta_layer(ops, step, rows):
    heads, norm = DELTA.value_heads, random_norm(ops, DELTA.value_size)
    rates = -torch.rand(heads).to(ops.device)
    spec = DeltaSpec(DELTA, floats(ops, DELTA.taps, DELTA.channels), rates, floats(ops, heads), norm)
    states = ops.allocate_states(1, 2 * ROOTS, ops.state_floats(DELTA))[0].zero_()
    x = padded(activations(ops, rows, DELTA.channels + DELTA.values + 2 * heads), step)
    out = poisoned(ops, len(step.rows), DELTA.values)
    return lambda: ops.delta_net(x, spec, states, step, out), out, states


def experts_layer(ops, step, rows):
    def experts(count):
        shapes = (EXPERTS.width, 64), (EXPERTS.width, 64), (64, EXPERTS.width)
        return Experts(*(random_stack(ops, "F16", count, *shape) for shape in shapes))

    router = Router(
        EXPERTS, random_norm(ops, 64), (ops.load_matrix(random_weight("F32", EXPERTS.count, 64)),)
    )
    routed, shared, x = experts(EXPERTS.count), experts(1), padded(floats(ops, rows, 64), step)
    weights = poisoned(ops, len(x), EXPERTS.used + 1, dtype=torch.float32)
    routes = Routes(poisoned(ops, len(x), 64), junk(ops, len(x), EXPERTS.used), weights)
    out, picked = torch.zeros_like(x), torch.empty_like(x)

    def calls():
        ops.route(x, router, step, routes)
        ops.experts(routes, routed, shared, out)
        ops.gather(out, step, picked)

    return calls, picked, routed.gate.data


LAYERS = [attention_layer, mla_layer, delta_layer, experts_layer]


@pytest.mark.parametrize("layer", LAYERS)
def test_unused_spans_among_used_ones(hardware, layer):
    def scenario(ops):
        step = tree_step(ops, None, tree(1, 62, CHAIN[:5]), None, tree(3, 290, [-1]))
        calls, out, _ = layer(ops, step, 6)
        run(ops, calls)
        return out[:6]

    assert_rows_close(*on_both(hardware, scenario), 0.01)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_step_with_no_used_span_changes_nothing(hardware, layer):
    calls, _, kept = layer(hardware, tree_step(hardware, None, None), 0)
    before = kept.clone()
    run(hardware, calls)
    assert torch.equal(kept, before)


# The reference, by hand


def grown(step):
    rows = step.rows[: int(step.spans[0, 1])]
    return list(zip(rows[:, 0].tolist(), parents_of(rows), strict=True))


def worked_candidates(chances, chain=False):
    tokens = torch.tensor([[[10, 11], [20, 21]]], dtype=torch.int32)
    return Candidates(tokens, torch.tensor([chances]).log(), chain)


def test_a_tree_grows_best_first(reference):
    roots, chances = roots_of(reference, [[5]], 1), [[[0.6, 0.3]], [[0.7, 0.2]]]
    # 10: 0.6, 10 20: 0.42, 11: 0.3, 11 20: 0.21, 10 21: 0.12, 11 21: 0.06
    whole = [(5, -1), (10, 0), (20, 1), (11, 0), (20, 3), (21, 1), (21, 3)]
    candidates = worked_candidates(chances)
    assert grown(grow(reference, roots, candidates, False, 64)) == whole
    assert grown(grow(reference, roots, candidates, False, 3)) == whole[:3]
    assert grown(grow(reference, roots, candidates, False, 64, floor=0.2)) == whole[:5]
    assert grown(grow(reference, roots, candidates, False, 64, depth=1)) == [(5, -1), (10, 0), (11, 0)]
    assert grown(grow(reference, roots, worked_candidates(chances, True), False, 64)) == [*whole[:4], (21, 1)]


def test_paired_scores_follow_the_parent(reference):
    candidates = worked_candidates([[[0.6, 0.3]] * 2, [[0.4, 0.1], [0.05, 0.9]]])
    # 10: 0.6, 11: 0.3, 11 21: 0.27, 10 20: 0.24
    step = grow(reference, roots_of(reference, [[5]], 1), candidates, False, 5)
    assert grown(step) == [(5, -1), (10, 0), (11, 0), (21, 2), (20, 1)]


def test_lookup_in_a_known_text(reference):
    roots = roots_of(reference, [list(b"the cat, a hat, the cat")], 1)
    assert find_matches(reference, roots)[0].tolist() == [[6, 7], [13, 2], [16, 1], [0, 1]]
    # "," has 9 of 15 votes, and the space after it 11 of 15. Then "a" has 9 of 17, and "t" 4.
    step = grow(reference, roots, None, True, 4)
    assert grown(step) == [(ord("t"), -1), (ord(","), 0), (ord(" "), 1), (ord("a"), 2)]


def test_a_match_that_reaches_the_anchor_repeats(reference):
    step = grow(reference, roots_of(reference, [[9, 1, 2, 3, 1]], 1), None, True, 8)
    assert step.rows[:8, 0].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert step.rows[:8, 1].tolist() == list(range(4, 12))


def test_a_path_ends_at_an_undrafted_token_a_stop_token_or_the_end(reference):
    found = {name: accept(reference, *case, **options)[2] for name, (*case, options) in ACCEPT_CASES.items()}
    assert found["later branches"]["rows"] == [[0, 2, 5, 6, 8], [], [9, 11, 13, 16], [18]]
    assert found["later branches"]["history"][ROOT_SLOTS[0]][62:67] == [8, 7, 7, 8, 7]
    assert found["stop tokens"]["tokens"] == [[8, 7, 7, 8, 7], [], [102, 104], [4]]
    assert found["stop tokens"]["ends"][ROOT_SLOTS[2]] == 129
    assert found["ends"]["tokens"] == [[8, 7, 7], [], [102, 104, 107, 3], [4]]


def test_a_draft_that_knows_the_logits_guesses_the_draw(reference):
    state = sampler_state(reference, *[{"TEMPERATURE": 0.9, "TOP_K": 8}] * ROOTS)
    roots = roots_of(reference, [random_text(10 + root) for root in range(ROOTS)])
    logits, out = torch.randn(ROOTS * 5, VOCABULARY), random_candidates(reference, ROOTS, 5, 8)
    run(reference, lambda: reference.drafting.rank(logits, roots, state, 0, 0.0, out))
    step = tree_step(reference, *(tree(root, 9 + root, CHAIN[:5]) for root in range(ROOTS)))
    drawn = sample_trees(reference, step, state, logits)
    assert drawn == out.tokens[..., 0].flatten().tolist() != logits.argmax(1).tolist()
