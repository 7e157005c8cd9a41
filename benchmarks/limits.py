"""The speed limits of a GPU: memory bandwidth bounds decoding, and arithmetic bounds prefill."""

import functools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from sluice.checkpoint import Checkpoint
from sluice.checkpoint.tensor_names import prompt_part
from sluice.commands.bench.throughput import Workload
from sluice.specs.blocks import Attending, Attention, Block, Moe
from sluice.specs.config import EMBEDDING, LAYER_EMBEDDING, OUTPUT

KV_VALUE_BYTES, STATE_BYTES = 2, 4
ROUTED = ("_exps.weight", "_exps.bias")
PROBE_FLOATS, PROBE_SIDE, PROBE_RUNS = 1 << 29, 8192, 20


def weight_bytes(checkpoint: Checkpoint, streams: int = 1) -> float:
    """Return the weight bytes that one decode step reads, if routers choose evenly."""
    weights, touched = checkpoint.weights, 1 - (1 - _chosen(checkpoint)) ** streams
    return sum(
        weight.nbytes * (touched if name.endswith(ROUTED) else 1)
        for name, weight in weights.items()
        if name != LAYER_EMBEDDING and (name != EMBEDDING or OUTPUT not in weights)
    )


def step_bytes(checkpoint: Checkpoint, workload: Workload) -> float:
    """Return the bytes that a mean decode step moves: weights, KV, and recurrent state in both directions."""

    def values_read(block: Attending, position: int) -> float:
        """A layer that shares another's KV cache reads it again."""
        own = replace(block, kv_source=None) if isinstance(block, Attention) else block
        return block.keys_seen(position + 0.5) * own.kv_values

    config = checkpoint.config
    of_stream = _mean(checkpoint, values_read, workload.depth, workload.new_tokens) * KV_VALUE_BYTES
    of_stream += 2 * sum(block.state_values for block in config.blocks(Block)) * STATE_BYTES
    return weight_bytes(checkpoint, workload.batch) + workload.batch * of_stream


def token_flops(checkpoint: Checkpoint, workload: Workload) -> float:
    """Return the operations of a mean token of the prompt, in the layers' matmuls and in attention."""
    passed, config = prompt_part(dict(checkpoint.weights), checkpoint.config)
    checkpoint = replace(checkpoint, weights=passed, config=config)
    weights = sum(
        math.prod(weight.shape) * (_chosen(checkpoint) if name.endswith(ROUTED) else 1)
        for name, weight in checkpoint.weights.items()
        if name not in (EMBEDDING, LAYER_EMBEDDING, OUTPUT)
    )

    def scores(block: Attending, position: int) -> float:
        """What one more row adds leaves out MLA's expansion, whose weights are counted above."""
        return block.flops(position, 1, on_gpu=True) - block.flops(position + 1, 0, on_gpu=True)

    return 2 * weights + _mean(checkpoint, scores, workload.depth, workload.prompt_tokens)


def limit(checkpoint: Checkpoint, workload: Workload) -> float:
    """Return the most tokens a second that this card could reach."""
    if workload.new_tokens:
        return workload.batch * card_bandwidth() / step_bytes(checkpoint, workload)
    return card_flops() / token_flops(checkpoint, workload)


@functools.cache
def card_bandwidth() -> float:
    rows = torch.rand(PROBE_FLOATS, device="cuda").view(-1, PROBE_SIDE)
    return rows.nbytes / _seconds(lambda: rows.sum(dim=1))


@functools.cache
def card_flops() -> float:
    """Measure the operations a second of cuBLAS on random float16 matrices."""
    square = torch.randn(PROBE_SIDE, PROBE_SIDE, dtype=torch.float16, device="cuda")
    return 2 * PROBE_SIDE**3 / _seconds(lambda: square @ square.T)


def _seconds(run: Callable[[], object]) -> float:
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(PROBE_RUNS):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / PROBE_RUNS


def _mean(checkpoint: Checkpoint, cost: Callable[[Attending, int], float], depth: int, tokens: int) -> float:
    """Return the attention layers' total cost, averaged over the positions. A window makes it nonlinear."""
    positions = range(depth, depth + max(tokens, 1))
    return sum(
        count * statistics.fmean(cost(block, position) for position in positions)
        for block, count in Counter(checkpoint.config.blocks(Attending)).items()
    )


def _chosen(checkpoint: Checkpoint) -> float:
    moe = checkpoint.config.first(Moe)
    return moe.shape.used / moe.shape.count if moe else 1
