"""The speculative decoding ops on the CPU. Each checks its operands and appends one native call."""

from collections.abc import Callable

import torch
from torch import Tensor

import sluice.kernels.cpu._native as native
from sluice.kernels.cache import Cache
from sluice.kernels.cpu.operands import NULL, Operands, Tape
from sluice.kernels.cpu.shapes import check_attention, delta_shape
from sluice.kernels.drafting import MATCHES, MAX_CANDIDATES, Candidates, DraftOps, Paths, Roots, Sequences
from sluice.kernels.operands import AttentionSpec, DeltaSpec, Norm, SamplerState, Setting
from sluice.kernels.shapes import DeltaShape
from sluice.kernels.step import MAX_TREE_TOKENS, OUTPUT_FIELDS, StepBuffers

MATCH_FIELDS = 2
SIDES = 2  # DFlash 2's convolution filter has two sides


def _rows(of: Operands, x: Tensor, rows: int | None = None, width: int | None = None) -> tuple[int, int, int]:
    shape = len(x) if rows is None else rows, x.shape[-1] if width is None else width
    return of.address(x, *shape), *shape


def _settings(of: Operands, state: SamplerState) -> int:
    return of.address(state.settings, len(state.last), len(Setting))


def _sequences(of: Operands, sequences: Sequences) -> tuple[int, ...]:
    (slots, context), stops = sequences.history.shape, sequences.stops.shape[-1]
    return (
        of.words(sequences.history, slots, context),
        of.words(sequences.lengths, slots),
        of.words(sequences.ends, slots),
        of.words(sequences.stops, slots, stops),
        context,
        stops,
    )


def _roots(of: Operands, roots: Roots) -> tuple[tuple[int, ...], ...]:
    return of.step(roots.step), _sequences(of, roots.sequences)


def _candidates(of: Operands, candidates: Candidates, roots: Roots) -> tuple[int, ...]:
    number, (_, depths, parents, count) = len(roots.step.outputs), candidates.scores.shape
    if not 1 <= count <= MAX_CANDIDATES or parents not in (1, count):
        raise ValueError(f"no kernel serves {count} candidates with scores for {parents} parents")
    tokens = of.words(candidates.tokens, number, depths, count)
    scores = of.address(candidates.scores, number, depths, parents, count)
    return tokens, scores, depths, parents, count, candidates.chain


def _require_within(what: str, first: int, count: int, size: int) -> None:
    if not 0 <= first <= size - count:
        raise ValueError(f"{count} {what} from {first} on do not fit in {size}")


class CpuDraftOps(DraftOps):
    def __init__(self, tape: Callable[[], Tape]) -> None:
        self._tape = tape

    def trace_floats(self, shape: DeltaShape) -> int:
        return int(native.trace_floats(delta_shape(shape)))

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
        calls, of = self._open()
        _require_within("rows", 0, len(x), len(out))
        _require_within("columns", column, x.shape[1], out.shape[1])
        first = NULL if first_row is None else of.words(first_row[:1], 1)
        calls.place(_rows(of, x), _rows(of, out), column, of.norm(norm, x.shape[1]), scale, first)

    def carry(self, x: Tensor, outputs: Tensor, out: Tensor, *, to_slots: bool) -> None:
        calls, of = self._open()
        table = of.words(outputs, len(outputs), OUTPUT_FIELDS)
        calls.carry(_rows(of, x), _rows(of, out, width=x.shape[1]), table, len(outputs), to_slots)

    def store_keys(
        self, x: Tensor, column: int, spec: AttentionSpec, cache: Cache, step: StepBuffers
    ) -> None:
        (calls, of), size, pairs = self._open(), spec.head_size, spec.rotary.shape[-1]
        check_attention(spec)
        _require_within("columns", column, 2 * spec.kv_heads * size, x.shape[1])
        calls.store_keys(
            _rows(of, x, len(step.rows)),
            column,
            spec.kv_heads,
            size,
            of.address(spec.rotary, len(spec.rotary), 2, pairs),
            (pairs, spec.pair_distance),
            of.norm(spec.key_norm, size),
            of.norm(spec.value_norm, size),
            of.cache(cache, 2, spec.kv_heads, size),
            of.step(step),
        )

    def convolve(self, x: Tensor, base: Tensor, offsets: Tensor, side: int, block: int, out: Tensor) -> None:
        (calls, of), (rows, columns), lags = self._open(), x.shape, base.shape[1]
        groups = offsets.shape[1] // (SIDES * lags)
        if side not in range(SIDES) or block < 1 or groups < 1 or columns % groups:
            raise ValueError(
                f"no kernel serves side {side} of a filter with {groups} groups in {columns} columns, "
                f"along {block} rows"
            )
        calls.convolve(
            _rows(of, x),
            of.address(base, SIDES, lags, columns),
            of.address(offsets, rows, SIDES * lags * groups),
            lags,
            groups,
            side,
            block,
            of.address(out, rows, columns),
        )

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
        (calls, of), (_, depths, width) = self._open(), candidates.shape
        _require_within("depths", 0, depth, depths)
        tokens = of.words(candidates, len(roots.step.outputs), depths, width), NULL, depths, 1, width, True
        calls.lay_chains(_roots(of, roots), tokens, of.step(step), depth, count, filler, lag, spare)

    def rank(
        self, logits: Tensor, roots: Roots, state: SamplerState, depth: int, cap: float, out: Candidates
    ) -> None:
        (calls, of), (number, depths, count) = self._open(), out.tokens.shape
        _require_within("depths", depth, len(logits) // number, depths)
        _require_within("candidates", 0, count, logits.shape[1])
        calls.rank(
            _rows(of, logits, len(logits) // number * number),
            _roots(of, roots),
            _settings(of, state),
            of.address(state.seeds, len(state.last), dtype=torch.int64),
            depth,
            cap,
            _candidates(of, out, roots),
        )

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
        (calls, of), (number, depths, count), width = self._open(), candidates.tokens.shape, hidden.shape[1]
        _require_within("rows", (number - 1) * (depths + 1), 1, len(anchors))
        calls.pair(
            _candidates(of, candidates, roots),
            _rows(of, hidden, number * depths),
            _rows(of, anchors, width=width),
            _rows(of, before, number * depths * count, width),
            _rows(of, after, number * depths * count, width),
            _roots(of, roots),
            _settings(of, state),
            of.address(out, number, depths, count, count),
        )

    def find_matches(self, roots: Roots, out: Tensor) -> None:
        calls, of = self._open()
        calls.find_matches(_roots(of, roots), of.words(out, len(roots.step.outputs), MATCHES, MATCH_FIELDS))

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
        calls, of = self._open()
        if not 1 <= size <= MAX_TREE_TOKENS:
            raise ValueError(f"a tree holds 1 to {MAX_TREE_TOKENS} tokens, not {size}")
        calls.grow_trees(
            _roots(of, roots),
            candidates and _candidates(of, candidates, roots),
            of.words(matches, len(roots.step.outputs), MATCHES, MATCH_FIELDS),
            of.step(step),
            size,
            depth,
            floor,
        )

    def delta_trees(
        self, x: Tensor, spec: DeltaSpec, states: Tensor, step: StepBuffers, traces: Tensor, out: Tensor
    ) -> None:
        (calls, of), rows = self._open(), len(step.rows)
        calls.delta_trees(
            of.delta_net(x, spec, states, step, out),
            of.address(traces[:rows], rows, self.trace_floats(spec.shape)),
        )

    def note(self, step: StepBuffers, sampled: Tensor, sequences: Sequences) -> None:
        (calls, of), outputs = self._open(), len(step.outputs)
        calls.note(of.step(step), of.words(sampled[:outputs], outputs), _sequences(of, sequences))

    def accept(
        self, step: StepBuffers, sampled: Tensor, sequences: Sequences, state: SamplerState, out: Paths
    ) -> None:
        (calls, of), vocabulary = self._open(), state.counts.shape[1]
        _require_within("outputs", 0, len(step.outputs), len(sampled))
        calls.accept(
            of.step(step),
            of.words(sampled, len(sampled)),
            len(sampled),
            _sequences(of, sequences),
            _settings(of, state),
            of.words(state.counts, len(state.last), vocabulary),
            vocabulary,
            of.paths(out, step),
        )

    def keep_kv_entries(self, cache: Cache, step: StepBuffers, paths: Paths) -> None:
        calls, of = self._open()
        kv_entries = of.cache(cache, *cache.shape[:3], layers=(len(cache),))
        calls.keep_kv_entries(kv_entries, len(cache), of.step(step), of.paths(paths, step))

    def keep_states(
        self, traces: Tensor, shape: DeltaShape, states: Tensor, step: StepBuffers, paths: Paths
    ) -> None:
        (calls, of), (layers, slots, _), rows = self._open(), states.shape, traces.shape[1]
        _require_within("rows", 0, len(step.rows), rows)
        calls.keep_states(
            of.address(traces, layers, rows, self.trace_floats(shape)),
            layers,
            rows,
            delta_shape(shape),
            of.address(states, layers, slots, delta_shape(shape).state_floats()),
            slots,
            of.step(step),
            of.paths(paths, step),
        )

    def _open(self) -> tuple[native.Recording, Operands]:
        tape = self._tape()
        return tape.calls, tape.operands
