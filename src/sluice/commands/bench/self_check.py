"""Checks a loaded model's kernels from end to end, by computing the same tokens in two ways.

Decoding and prefill use different kernels for matmuls, attention, DeltaNet and experts. So the model writes
some tokens one at a time, then reads the same text as one prompt, and the two sets of logits must agree.
"""

import random
from dataclasses import dataclass
from itertools import chain, islice

import torch
from torch import Tensor

from sluice.commands.bench.throughput import Workload, random_document
from sluice.engine.engine import Engine
from sluice.engine.generation import Generation
from sluice.kernels.cache import Q4, KvFormat
from sluice.kernels.scores import MAX_TOP

OPENING_TOKENS, WRITTEN_TOKENS = 8, 128
# Rounding alone gives a mean KL divergence of a few thousandths of a nat. A KV cache of 4 bits magnifies the
# last digits of keys and values, and gives up to 0.06.
MAX_DIVERGENCE, MAX_Q4_DIVERGENCE = 0.05, 0.25


@dataclass(frozen=True)
class Check:
    """`kl_divergence` is the mean over the written tokens. It is None if a logit was not finite."""

    passed: bool
    kl_divergence: float | None


def check(engine: Engine, workload: Workload, kv_format: KvFormat) -> Check:
    """Compares decoding with prefill at the workload's length of prompt, depth and number of streams."""
    length = workload.depth + max(workload.prompt_tokens, workload.new_tokens)
    written = min(WRITTEN_TOKENS, length - OPENING_TOKENS)
    rng = random.Random(repr(workload))
    openings = [_opening(engine, length - written, rng) for _ in range(workload.batch)]
    streams = engine.stream_batch(
        openings,
        max_tokens=written + 1,  # The last token is never fed back, so the prompt has exactly `length`.
        logprobs=MAX_TOP,
        temperature=1,
        top_p=1,
        seed=0,
        ignore_eos=True,
        reuse_prefix=False,
    )
    for stream in streams:
        stream.wait()
    mean = torch.cat([_divergences(engine, *pair) for pair in zip(openings, streams, strict=True)]).mean()
    limit = MAX_Q4_DIVERGENCE if kv_format == Q4 else MAX_DIVERGENCE
    return Check(bool(mean <= limit), mean.item() if mean.isfinite() else None)


def _opening(engine: Engine, tokens: int, rng: random.Random) -> list[int]:
    return engine.encode(random_document(engine, tokens + OPENING_TOKENS, rng))[:tokens]


def _divergences(engine: Engine, opening: list[int], stream: Generation) -> Tensor:
    """Returns KL(decode || prefill) for each generated token, over the top tokens of the decode step."""
    rows = chain.from_iterable(engine.iter_logits(opening + stream.token_ids[:-1]))
    decoded, prefilled = [], []
    for score, logits in zip(stream.logprobs, islice(rows, len(opening) - 1, None), strict=True):
        decoded.append(torch.tensor([each.logprob for each in score.top]))
        prefilled.append(logits.log_softmax(0)[[each.token_id for each in score.top]])
    expected, found = torch.stack(decoded).log_softmax(1), torch.stack(prefilled).log_softmax(1)
    return (expected.exp() * (expected - found)).sum(1).clamp(min=0)
