"""Scorers for tests, and their scores as transformers gives them."""

import contextlib
import itertools
from functools import partial

import backends
import numpy as np
import torch
import transformers

from sluice.compress import relevance, sparse_attention
from sluice.compress.choice import opened_scorer
from sluice.compress.scorer import Scorer
from sluice.compress.sizes import ScorerSizes

FIRST_NORMS = ("input_layernorm", "operator_norm", "norm")


def at_once(work):
    return work()


def tokens_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, 500, length).tolist()


def create(name):
    """The back end "card" is the reference, which is treated as a card is."""
    backend = backends.create("reference" if name == "card" else name)
    backend.asynchronous |= name == "card"
    return backend


@contextlib.contextmanager
def loaded(folder, backend, window=1024, rows=256, *, offloaded=False, budget=None, quant=None):
    with opened_scorer(str(folder), quant) as checkpoint:
        scorer = Scorer(checkpoint, create(backend), ScorerSizes(window, rows, offloaded), lambda _: None)
    scorer.block_budget = budget
    with contextlib.closing(scorer):
        yield scorer


def expected_scores(model, tokens, queries, budget=None):
    """The scores, given the logits of the queries and keys that transformers hands to its attention."""
    layers, queries = model.model.layers, sorted(queries)
    found = {index: own for index, layer in enumerate(layers) for own in layer.children() if _attends(own)}
    sparse = _attending(model, partial(_sparse_attention, budget, min(queries)))
    with sparse if budget else contextlib.nullcontext():
        streams = model.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    total = torch.zeros(len(queries), len(tokens))
    positions = torch.arange(len(tokens))
    shape = (3, 1, -1) if model.config.model_type.startswith(("qwen3_5", "qwen3_vl")) else (1, -1)
    angles = None
    if rotary := getattr(model.model, "rotary_emb", None):
        cos, sin = rotary(streams[0], positions.expand(shape))
        angles = torch.ones_like(cos), torch.zeros_like(sin)

    def compare(query, key, value, scale):
        logits = query[:, queries] @ key.repeat_interleave(len(query) // len(key), 0).mT * scale
        relevance.raise_peaks(
            total, logits.masked_fill(positions > torch.tensor(queries)[:, None], -torch.inf)
        )
        return query.new_zeros(*query.shape[:2], value.shape[2])

    with _attending(model, compare):
        for index in relevance.scoring_layers(list(found)):
            norm = next(own for name, own in layers[index].named_children() if name in FIRST_NORMS)
            found[index](
                hidden_states=norm(streams[index]),
                position_embeddings=angles,
                attention_mask=None,
                position_ids=positions[None] * 0,
            )
    return total.numpy()


def _attends(module):
    return type(module).__name__.endswith("Attention")


@contextlib.contextmanager
def _attending(model, attend):
    def adapted(module, query, key, value, mask, scaling, **_):
        return attend(query[0], key[0], value[0], scaling).transpose(0, 1)[None], None

    transformers.AttentionInterface.register("replaced", adapted)
    before, model.config._attn_implementation = model.config._attn_implementation, "replaced"
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _sparse_attention(budget, first_query, query, key, value, scale):
    """The rule of `blocks`, one KV head and block at a time, as a mask."""
    length, group = query.shape[1], len(query) // len(key)
    visible = torch.ones(len(query), length, length, dtype=torch.bool).tril()
    for head, block in itertools.product(
        range(len(key)), range((first_query - sparse_attention.DENSE_LEAD) // 128)
    ):
        heads, rows, own = (
            slice(head * group, (head + 1) * group),
            slice(block * 128, block * 128 + 128),
            2 * block,
        )
        means = key[head, : rows.stop].unflatten(0, (-1, 64)).mean(1)
        sample = query[heads, rows][:, sparse_attention.SAMPLE_STRIDE - 1 :: sparse_attention.SAMPLE_STRIDE]
        votes = (sample @ means.T * scale).softmax(-1).sum((0, 1))[:own]
        votes[: sparse_attention.FIRST_PAGES] = votes[own - budget // sparse_attention.NEAR_SHARE :] = (
            torch.inf
        )
        for page in votes.argsort(descending=True)[budget:]:
            visible[heads, rows, page * 64 : page * 64 + 64] = False
    key, value = (each.repeat_interleave(group, 0) for each in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, scale=scale)


def distance(scores, expected):
    return float(np.linalg.norm(scores - expected) / np.linalg.norm(expected))
