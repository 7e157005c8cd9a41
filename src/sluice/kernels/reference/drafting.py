"""The ops of speculative decoding in float32. Those on trees are in `trees.py`."""

from functools import partial

import torch
from torch import Tensor

from sluice.kernels.cache import Cache
from sluice.kernels.drafting import Candidates, DraftOps, Paths, Roots, Sequences
from sluice.kernels.operands import AttentionSpec, DeltaSpec, Norm, SamplerState, Setting
from sluice.kernels.reference import delta_net, trees
from sluice.kernels.reference.ops import normalize, store_heads
from sluice.kernels.reference.recording import Recorder, recorded
from sluice.kernels.reference.sampling import gumbel_noise
from sluice.kernels.shapes import DeltaShape
from sluice.kernels.step import PADDING, StepBuffers


def _shared_out(scores: Tensor, like: Tensor) -> Tensor:
    """Return log-probabilities in the proportions of `scores`, with the total probability of `like`."""
    return scores.log_softmax(-1) + like.logsumexp(-1, keepdim=True)


class ReferenceDraftOps(Recorder, DraftOps):
    def trace_floats(self, shape: DeltaShape) -> int:
        return delta_net.state_floats(shape)

    @recorded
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
        row = 0 if first_row is None else int(first_row[0])
        out[row : row + len(x), column : column + x.shape[1]] = normalize(x, norm) * scale

    @recorded
    def carry(self, x: Tensor, outputs: Tensor, out: Tensor, *, to_slots: bool) -> None:
        rows, slots = outputs[outputs[:, 1] != PADDING].T
        out[slots if to_slots else rows] = x[rows if to_slots else slots]

    @recorded
    def store_keys(
        self, x: Tensor, column: int, spec: AttentionSpec, cache: Cache, step: StepBuffers
    ) -> None:
        used = step.rows[:, 2] != PADDING
        heads = x[used, column : column + 2 * spec.kv_heads * spec.head_size]
        keys, values = heads.unflatten(1, (2, spec.kv_heads, -1)).unbind(1)
        store_heads(keys, values, spec, cache, step.rows[used])

    @recorded
    def convolve(self, x: Tensor, base: Tensor, offsets: Tensor, side: int, block: int, out: Tensor) -> None:
        lags, columns = base.shape[1:]
        offsets = offsets.unflatten(1, (2, lags, -1))[:, side]
        weights = base[side] + offsets.repeat_interleave(columns // offsets.shape[2], 2)
        places = torch.arange(len(x))[:, None] % block
        terms = [torch.where(places >= lag, weights[:, lag] * x.roll(lag, 0), 0) for lag in range(lags)]
        (out.add_ if side else out.copy_)(torch.stack(terms).sum(0))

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
        self._add(partial(trees.lay_chains, roots, candidates, step, depth, count, filler, lag, spare))

    @recorded
    def rank(
        self, logits: Tensor, roots: Roots, state: SamplerState, depth: int, cap: float, out: Candidates
    ) -> None:
        count = out.tokens.shape[2]
        rows = logits.unflatten(0, (len(out.tokens), -1))
        out.tokens[:, depth : depth + rows.shape[1]] = torch.arange(count)
        out.scores[:, depth : depth + rows.shape[1]] = -torch.inf
        for root, slot, text in trees.used_roots(roots):
            for at, row in enumerate(rows[root], depth):
                row = cap * torch.tanh(row / cap) if cap else row
                if not row.max().isfinite():
                    continue
                tokens = row.argsort(descending=True, stable=True)[:count]
                scores = row.log_softmax(0)[tokens]
                if temperature := float(state.settings[slot, Setting.TEMPERATURE]):
                    noise = gumbel_noise(int(state.seeds[slot]), len(text) - 1 + at, len(row))[tokens]
                    drawn = _shared_out((scores - scores[0]) / temperature + noise, scores)
                    scores, order = drawn.sort(descending=True, stable=True)
                    tokens = tokens[order]
                out.tokens[root, at], out.scores[root, at, 0] = tokens, scores

    @recorded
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
        shape = candidates.tokens.shape
        hidden = hidden.unflatten(0, shape[:2])
        before, after = before.unflatten(0, shape), after.unflatten(0, shape)
        for root, slot, _ in trees.used_roots(roots):
            parents = before[root].roll(1, 0)
            parents[0] = anchors[root * (shape[1] + 1)]
            fits = torch.einsum("dpr,dr,dkr->dpk", parents, hidden[root], after[root])
            temperature, scores = float(state.settings[slot, Setting.TEMPERATURE]), candidates.scores[root]
            out[root] = _shared_out(scores + fits / (temperature or 1), scores)

    def find_matches(self, roots: Roots, out: Tensor) -> None:
        self._add(partial(trees.find_matches, roots, out))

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
        self._add(partial(trees.grow_trees, roots, candidates, matches, step, size, depth, floor))

    def delta_trees(
        self, x: Tensor, spec: DeltaSpec, states: Tensor, step: StepBuffers, traces: Tensor, out: Tensor
    ) -> None:
        self._add(partial(delta_net.delta_trees, x, spec, states, step, traces, out))

    def note(self, step: StepBuffers, sampled: Tensor, sequences: Sequences) -> None:
        self._add(partial(trees.note, step, sampled, sequences))

    def accept(
        self, step: StepBuffers, sampled: Tensor, sequences: Sequences, state: SamplerState, out: Paths
    ) -> None:
        self._add(partial(trees.accept, step, sampled, sequences, state, out))

    def keep_kv_entries(self, cache: Cache, step: StepBuffers, paths: Paths) -> None:
        self._add(partial(trees.keep_kv_entries, cache, step, paths))

    @recorded
    def keep_states(
        self, traces: Tensor, shape: DeltaShape, states: Tensor, step: StepBuffers, paths: Paths
    ) -> None:
        for (*_, target), rows in trees.accepted_rows(step, paths):
            states[:, target] = traces[:, rows[-1]]
