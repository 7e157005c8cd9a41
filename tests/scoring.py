"""Scorers for tests, and their scores as transformers gives them."""

import contextlib

import backends
import numpy as np
import torch

from sluice.compress import relevance
from sluice.compress.choice import opened_scorer
from sluice.compress.scorer import Scorer
from sluice.compress.sizes import ScorerSizes


def at_once(work):
    return work()


def tokens_of(length, seed=0):
    return np.random.default_rng(seed).integers(0, 500, length).tolist()


@contextlib.contextmanager
def loaded(folder, backend, window=1024, rows=256, *, parked=False, budget=None, quant=None):
    with opened_scorer(str(folder), quant) as checkpoint:
        scorer = Scorer(
            checkpoint, backends.create(backend), ScorerSizes(window, rows, parked), lambda _: None
        )
    scorer.block_budget = budget
    with contextlib.closing(scorer):
        yield scorer


def expected_scores(model, tokens, queries):
    """`Relevance`, given the logits of the queries and keys that transformers hands to its attention."""
    layers = model.model.layers
    attending = [index for index, layer in enumerate(layers) if hasattr(layer, "self_attn")]
    with torch.no_grad():
        streams = model.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    total = relevance.Relevance(len(queries), len(tokens), torch.device("cpu"))
    positions = torch.arange(len(tokens))
    cos, sin = model.model.rotary_emb(streams[0], _position_ids(model, positions))
    for index in relevance.scoring_layers(attending):
        rotated = relevance.ROTATED and not getattr(model.config, "sliding_window", None)
        angles = (cos, sin) if rotated else (torch.ones_like(cos), torch.zeros_like(sin))
        logits = _logits(layers[index], streams[index], angles)[:, queries]
        total.add(logits.masked_fill(positions > torch.tensor(queries)[:, None], -torch.inf))
    return total.result().numpy()


def _position_ids(model, positions):
    return positions.expand(3, 1, -1) if model.config.model_type.startswith("qwen3_5") else positions[None]


def _logits(layer, stream, angles):
    from transformers import AttentionInterface

    found, config = [], layer.self_attn.config

    def note(module, query, key, value, mask, scaling, **_):
        found.append(query[0] @ key[0].repeat_interleave(query.shape[1] // key.shape[1], 0).mT * scaling)
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None

    AttentionInterface.register("noting", note)
    before, config._attn_implementation = config._attn_implementation, "noting"
    try:
        layer.self_attn(
            hidden_states=layer.input_layernorm(stream), position_embeddings=angles, attention_mask=None
        )
    finally:
        config._attn_implementation = before
    return found[0]


def distance(scores, expected):
    return float(np.linalg.norm(scores - expected) / np.linalg.norm(expected))
