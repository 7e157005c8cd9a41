"""The ops of speculative decoding as launches: one each, and two for `rank`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sluice.kernels.cache import Cache
from sluice.kernels.cuda.attention.paged import Attention
from sluice.kernels.cuda.common.sample import SUMMARY_LOGITS, summaries_layout
from sluice.kernels.cuda.draft.arguments import (
    candidates_argument,
    paths_argument,
    roots_argument,
    sequences_argument,
    tables_argument,
)
from sluice.kernels.cuda.matmul.matrices import output_kind
from sluice.kernels.cuda.recurrent import delta_net
from sluice.kernels.cuda.runtime.launch import Launch, Module
from sluice.kernels.cuda.runtime.scratch import Scratch
from sluice.kernels.cuda.weights.strips import WARP
from sluice.kernels.drafting import (
    MATCHES,
    MAX_CANDIDATES,
    MAX_TREES,
    Candidates,
    DraftOps,
    Paths,
    Roots,
    Sequences,
)
from sluice.kernels.operands import AttentionSpec, DeltaSpec, Norm, SamplerState
from sluice.kernels.shapes import DeltaShape
from sluice.kernels.step import MAX_TREE_TOKENS, StepBuffers
from sluice.util.arena import Layout
from sluice.util.rounding import ceil_div

ONE_BLOCK = (1, 1, 1)
FEED_THREADS, SUMMARY_THREADS, SELECT_THREADS, CHAIN_THREADS, KEEP_THREADS = 512, 256, 512, 64, 128
MAX_WORD_BYTES = 16
TREES_THREADS = MAX_TREES * WARP
ENTRY_BYTES = 8 * (MAX_CANDIDATES + MATCHES) + 4 * MATCHES
MAX_ENTRIES = 4 * MAX_TREE_TOKENS  # only used roots need any, and their trees have to fit a step

FEED = Module.of("feed.cu")
GROW = Module.of("grow.cu", ENTRY_BYTES=ENTRY_BYTES)
ACCEPT = Module.of("accept.cu")


def rank_layout(rows: int, vocabulary: int) -> Layout:
    return summaries_layout(rows, vocabulary)


def _rank_module(vocabulary: int) -> Module:
    return Module.of("rank.cu", THREAD_SEGMENTS=ceil_div(vocabulary, SUMMARY_LOGITS * SELECT_THREADS))


class CudaDraftOps(DraftOps):
    def __init__(
        self,
        add: Callable[[Launch], None],
        scratch: Callable[[], Scratch],
        attention: Callable[[], Attention],
    ) -> None:
        """`scratch` and `attention` are functions, since both exist only after the back end's `reserve`."""
        self._add, self._scratch, self._attention = add, scratch, attention

    def trace_floats(self, shape: DeltaShape) -> int:
        return delta_net.trace_floats(shape)

    # Feeding a draft

    def place(
        self,
        x: Tensor,
        out: Tensor,
        column: int = 0,
        *,
        norm: Norm | None = None,
        scale: float = 1.0,
        first_row: Tensor | None = None,
    ) -> None:
        weight, epsilon = (norm.weight, norm.epsilon) if norm else (None, 0)
        sizes = x.shape[1], *out.shape, int(out.dtype == torch.float16)
        arguments = (x, weight, first_row, out[:, column:], *sizes, float(epsilon), float(scale))
        self._add(Launch(FEED, "place", (len(x), 1, 1), FEED_THREADS, arguments))

    def carry(self, x: Tensor, outputs: Tensor, out: Tensor, *, to_slots: bool) -> None:
        arguments = x, outputs, out, x.shape[1], int(to_slots)
        self._add(Launch(FEED, "carry", (len(outputs), 1, 1), FEED_THREADS, arguments))

    def store_keys(
        self, x: Tensor, column: int, spec: AttentionSpec, cache: Cache, step: StepBuffers
    ) -> None:
        self._add(self._attention().store_keys(x, column, spec, cache, step))

    def convolve(self, x: Tensor, base: Tensor, offsets: Tensor, side: int, block: int, out: Tensor) -> None:
        (lags, columns), own = base.shape[1:], offsets.chunk(2, 1)[side]
        sizes = columns, lags, own.shape[1] // lags, block, output_kind(out, accumulate=side == 1)
        grid = ceil_div(columns, FEED_THREADS), len(x), 1
        self._add(Launch(FEED, "convolve", grid, FEED_THREADS, (x, base[side], own, out, *sizes)))

    # Drafting

    def lay_chains(
        self,
        roots: Roots,
        candidates: Tensor,
        step: StepBuffers,
        *,
        depth: int = 0,
        count: int = 1,
        filler: int = 0,
        lag: int = 0,
        spare: int = 0,
    ) -> None:
        numbers = *candidates.shape[1:], depth, count, filler, lag, spare
        arguments = (roots_argument(roots), tables_argument(step), candidates, *numbers)
        self._add(Launch(GROW, "lay_chains", ONE_BLOCK, CHAIN_THREADS, arguments, writes_tables=True))

    def rank(
        self, logits: Tensor, roots: Roots, state: SamplerState, depth: int, cap: float, out: Candidates
    ) -> None:
        rows, vocabulary = logits.shape
        (segments,) = self._scratch().borrow(rank_layout(rows, vocabulary))
        tensors = logits, segments, state.settings, state.seeds
        numbers = vocabulary, rows // len(out.tokens), depth, float(cap)
        arguments = (roots_argument(roots), candidates_argument(out), *tensors, *numbers)
        module, blocks = _rank_module(vocabulary), ceil_div(segments.shape[1] * WARP, SUMMARY_THREADS)
        self._add(Launch(module, "summarize_logits", (blocks, rows, 1), SUMMARY_THREADS, arguments))
        self._add(Launch(module, "rank_tokens", (rows, 1, 1), SELECT_THREADS, arguments))

    def pair(
        self,
        candidates: Candidates,
        hidden: Tensor,
        anchors: Tensor,
        before: Tensor,
        after: Tensor,
        roots: Roots,
        state: SamplerState,
        out: Tensor,
    ) -> None:
        trees, depths, count = candidates.tokens.shape
        tensors = hidden, anchors, before, after, state.settings, out
        arguments = (roots_argument(roots), candidates_argument(candidates), *tensors, hidden.shape[1])
        module = _rank_module(state.counts.shape[1])
        self._add(Launch(module, "pair_candidates", (count, depths, trees), SELECT_THREADS, arguments))

    def find_matches(self, roots: Roots, out: Tensor) -> None:
        self._add(
            Launch(GROW, "find_matches", (len(out), 1, 1), SELECT_THREADS, (roots_argument(roots), out))
        )

    def grow_trees(
        self,
        roots: Roots,
        candidates: Candidates | None,
        matches: Tensor | None,
        step: StepBuffers,
        *,
        size: int,
        depth: int,
        floor: float,
    ) -> None:
        records = roots_argument(roots), candidates_argument(candidates), tables_argument(step)
        arguments = (*records, matches, size, depth, float(floor))
        shared_bytes = min(len(roots.step.outputs) * size, MAX_ENTRIES) * ENTRY_BYTES
        self._add(
            Launch(GROW, "grow_trees", ONE_BLOCK, TREES_THREADS, arguments, shared_bytes, writes_tables=True)
        )

    # Verifying

    def delta_trees(
        self, x: Tensor, spec: DeltaSpec, states: Tensor, step: StepBuffers, traces: Tensor, out: Tensor
    ) -> None:
        self._add(delta_net.over_trees(x, spec, states, step, traces, out))

    def note(self, step: StepBuffers, sampled: Tensor, sequences: Sequences) -> None:
        arguments = sequences_argument(sequences), step.rows, step.outputs, sampled
        self._add(Launch(ACCEPT, "note", (len(step.outputs), 1, 1), WARP, arguments))

    def accept(
        self, step: StepBuffers, sampled: Tensor, sequences: Sequences, state: SamplerState, out: Paths
    ) -> None:
        records = sequences_argument(sequences), paths_argument(out)
        tensors = step.rows, step.spans, step.outputs, state.settings, state.counts, sampled
        arguments = (*records, *tensors, state.counts.shape[1], len(sampled))
        self._add(Launch(ACCEPT, "accept", ONE_BLOCK, TREES_THREADS, arguments))

    def keep_kv_entries(self, cache: Cache, step: StepBuffers, paths: Paths) -> None:
        (layers, pages), (kinds, heads, size, format) = cache.data.shape[:2], cache.shape
        word_bytes = math.gcd(format.code_bytes(size), MAX_WORD_BYTES)
        words, groups = format.code_bytes(size) // word_bytes, format.quantized * size // format.group(size)
        sizes = pages, kinds * heads, words, word_bytes, groups
        arguments = (paths_argument(paths), step.rows, step.spans, cache.data, *sizes)
        grid = ceil_div(kinds * heads * (words + groups), KEEP_THREADS), layers, len(paths.counts)
        self._add(Launch(ACCEPT, "keep_kv_entries", grid, KEEP_THREADS, arguments))

    def keep_states(
        self, traces: Tensor, shape: DeltaShape, states: Tensor, step: StepBuffers, paths: Paths
    ) -> None:
        self._add(delta_net.along_paths(traces, shape, states, step, paths))
