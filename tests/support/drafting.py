"""Drafts for the tiny models, and ways to watch and steer an engine's trees."""

import functools
import itertools
import random

import tiny_drafts
import torch
from engines import GREEDY, finished, limit_chunks, random_tokens

from sluice.kernels.drafting import MAX_CANDIDATES
from sluice.kernels.step import parents_of

# A model that may only say these repeats itself unpredictably, so lookup branches and is often right.
FEW_TOKENS = {**GREEDY, "logit_bias": dict.fromkeys((11, 12, 13), 30)}
PROMPT = random_tokens(50) + [11, 12, 13, 12, 11, 11, 13] * 2


def favour_few(_, logits):
    for token, bias in FEW_TOKENS["logit_bias"].items():
        logits[token] += bias
    return logits


@functools.cache
def _made(build, tiny_pair, variant, **options):
    folder, model = tiny_pair(variant)
    out = folder.parent / f"{folder.name}-{build.__name__}-{len(options)}-{abs(hash(tuple(options.items())))}"
    return out, build(folder, model, out, **options)


def _dflash(folder, model, out, **options):
    return tiny_drafts.build_dflash(model, out, **options)


def dflash_for(tiny_pair, variant, **options):
    """Return a draft's folder and the authors' module."""
    return _made(_dflash, tiny_pair, variant, **options)


def with_mtp(tiny_pair, variant):
    """Return the folder of the variant with an MTP head, and that head's oracle."""
    return _made(tiny_drafts.add_mtp, tiny_pair, variant)


def speculator_of(engine):
    return engine._loaded.loop._speculator


def follow_sizes(engine, sizes):
    """Take the controller's place, with these sizes over and over."""
    speculator, turns = speculator_of(engine), itertools.cycle(sizes)
    bucket = speculator._backend.bucket
    speculator._choose = lambda requests: min(next(turns), speculator._rows // bucket(len(requests)))
    speculator.floor = lambda size: 0.0


def _wait_for_steps(runner):
    """`tolist` would wait with the GIL held, while the step before may be waiting for Python's masks."""
    runner._backend.fence()()


def _texts(runner, roots):
    _wait_for_steps(runner)
    sequences, slots = runner.workspace.sequences, runner._roots(roots).step.outputs[:, 1].tolist()
    return [sequences.history[slot, : sequences.lengths[slot] + 1].tolist() for slot in slots if slot >= 0]


def watch_drafts(engine):
    """Return a list that gains each proposal's texts, the drafter's last logits, and the trees' rows."""
    seen, runner = [], speculator_of(engine).runner
    verification = runner.verification

    def watched(roots, rows, **keywords):
        _wait_for_steps(runner)
        step = runner.workspace.step(runner._roots(roots), rows, rows)
        trees = [
            step.rows[first : first + count].to("cpu", copy=True) for first, count, *_ in step.spans.tolist()
        ]
        seen.append((_texts(runner, roots), runner.workspace.logits.to("cpu", copy=True), trees))
        return verification(roots, rows, **keywords)

    runner.verification = watched
    return seen


def foretell(engine, texts, depths=6):
    """Draft the way that each of `texts` goes on, but at most depths as the second or third guess.

    Returns a list that gains the ranks, among their siblings, of the nodes on each right path.
    """
    runner, choose, ranks = speculator_of(engine).runner, random.Random(0), []
    workspace, proposal = runner.workspace, runner._propose
    runner._recordings.clear()
    runner.lookup = False
    runner.drafter.propose = lambda workspace, roots, size: workspace.candidates(
        roots, min(depths, size - 1), MAX_CANDIDATES, chain=False
    )

    def rest_of(text):
        return next((whole[len(text) :] for whole in texts if whole[: len(text)] == text), [])

    def propose(roots, size, *others):
        candidates = runner.drafter.propose(workspace, runner._roots(roots), size)
        tokens, scores = torch.zeros(candidates.tokens.shape), torch.full(candidates.scores.shape, -torch.inf)
        rests = list(map(rest_of, _texts(runner, roots)))
        for root, depth in itertools.product(range(len(rests)), range(tokens.shape[1])):
            truth = rests[root][depth] if depth < len(rests[root]) else 0
            rank = choose.choice([0, 0, 1, 1, 2])
            tokens[root, depth] = (truth - rank + torch.arange(MAX_CANDIDATES)) % 500
            tokens[root, depth, rank] = truth
            # The truth is likeliest only by a little and below a decoy, whose children the tree also takes.
            scores[root, depth, 0, : rank + 1] = (
                -0.01 * (1 + torch.arange(rank + 1)) - 0.001 * choose.random()
            )
        candidates.tokens.copy_(tokens), candidates.scores.copy_(scores)
        proposal(roots, size, *others)
        step = workspace.step(runner._roots(roots), workspace.sizes.rows, 0)
        for rest, (first, count, *_) in zip(rests, step.spans.tolist(), strict=False):
            ranks.append(_ranks_along(step.rows[first : first + count].cpu(), rest))

    runner._propose = propose
    return ranks


def _ranks_along(rows, rest):
    parents, tokens, node, ranks = parents_of(rows), rows[:, 0].tolist(), 0, []
    for token in rest:
        children = [at for at, parent in enumerate(parents) if parent == node]
        if token not in (held := [tokens[at] for at in children]):
            break
        ranks.append(held.index(token))
        node = children[ranks[-1]]
    return ranks


def answer(engine, prompt, **options):
    prompt = random_tokens(prompt) if isinstance(prompt, int) else prompt
    return finished(engine.stream(prompt, **options))


def drafts_of(engine, sizes, tokens=70):
    limit_chunks(engine, 30)
    follow_sizes(engine, sizes)
    seen = watch_drafts(engine)
    generation = answer(engine, PROMPT, max_tokens=tokens, **FEW_TOKENS)
    assert len(seen) >= 3
    return [(texts[0], logits, trees[0]) for texts, logits, trees in seen if len(trees[0])], generation


def of_size(seen, size):
    found = [(text, logits) for text, logits, tree in seen if len(tree) == size]
    assert len(found) >= 3
    return found
