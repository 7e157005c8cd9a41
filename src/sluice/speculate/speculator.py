"""The host's part of speculation, which sizes trees, feeds the drafter and says where answers end."""

import time
from collections.abc import Iterable, Sequence
from functools import cache, partial

import numpy as np
import torch

from sluice.kernels.drafting import MAX_TREES
from sluice.kernels.step import PADDING, Span, Step
from sluice.runtime.request import Assignment, Request
from sluice.runtime.runner import Sampled, Work
from sluice.speculate.controller import PLAIN, Controller
from sluice.speculate.tree_runner import TreeRunner
from sluice.speculate.workspace import MAX_STOP_TOKENS

STEP_ROWS = (2, 4, 8, 16, 24, 32, 48, 64)  # the sizes of step that the controller chooses from

# Where each row costs time, a tree leaves out the nodes less likely than this over its size.
FLOOR = 0.5
FIRST_ROWS = {True: 4, False: 16}  # the size to try first, by whether each row costs time


class Speculator:
    def __init__(self, runner: TreeRunner, tree_budget: int | None) -> None:
        self.runner, self.pending_rows = runner, PendingRows(runner)
        self._backend, self._rows = runner.workspace.ops, runner.workspace.sizes.rows
        self._budget, self._controller = tree_budget, Controller()
        self._rows_cost = not self._backend.asynchronous or self._backend.store is not None
        self._collected_at, self._last_size = 0.0, 0

    def tree_steps(self, batches: Iterable[int], *, masked: bool = False) -> list[Work]:
        """List the proposals and verifications that these numbers of decoding requests may need."""
        steps, bucket = [], self._backend.bucket
        for batch in batches:
            for size in self._tree_sizes(batch):
                steps.append(self.runner.proposal(bucket(batch), size, self.floor(size)))
                verification = partial(self.runner.verification, bucket(batch), bucket(batch * size))
                steps += (verification(masked=masked, adapter=n) for n in range(len(self.runner.adapted)))
        return steps

    def widest_proposal(self) -> Work:
        batch = max(batch for batch in range(1, MAX_TREES + 1) if self._tree_sizes(batch))
        size = max(self._tree_sizes(batch))
        return self.runner.proposal(self._backend.bucket(batch), size, self.floor(size))

    def absorptions(self, sizes: Iterable[int]) -> list[Work]:
        return list(map(self.runner.absorption, sizes)) if self.runner.drafter.absorbs else []

    def admit(self, request: Request, slot: int) -> None:
        sequences, stops = self.runner.workspace.sequences, sorted(request.stop_ids)
        for row, values in (
            (sequences.history[slot, : request.length], request.tokens),
            (sequences.lengths[slot], request.length - 1),
            (sequences.ends[slot], len(request.prompt) + request.max_tokens - 1),
            (sequences.stops[slot], stops + [PADDING] * (MAX_STOP_TOKENS - len(stops))),
        ):
            row.copy_(torch.from_numpy(np.array(values, np.int32)), non_blocking=True)

    def tree_size(self, requests: Sequence[Request]) -> int:
        """Return the rows for each of these decoding requests. A `token_filter` is never shown a guess."""
        plain = any(request.token_filter or request.mask_job or request.timed for request in requests)
        if plain or len(requests) > MAX_TREES:
            return PLAIN
        load = self._backend.bucket(len(requests))
        size = self._budgeted(self._budget, load) if self._budget else self._choose(load)
        room = self.runner.workspace.sizes.context - max(
            each.state.kv.length + each.unsettled for each in requests
        )
        return size if size <= room else PLAIN

    def floor(self, size: int) -> float:
        return FLOOR / size if self._rows_cost and not self._budget else 0.0

    def start_clock(self) -> None:
        """Start timing a step that follows no other."""
        self._collected_at = time.perf_counter()
        if self._backend.asynchronous:  # The step then also waits for its own launch.
            self._last_size = 0

    def observe(self, size: int, sampled: Sequence[Sampled], next_size: int, *, disturbed: bool) -> None:
        """Note a step that has just been collected. Its time counts unless other work has `disturbed` it."""
        began, self._collected_at = self._collected_at, time.perf_counter()
        before, self._last_size = self._last_size, size
        if self._budget or len(sampled) > MAX_TREES:
            return
        if paths := [[row - path[0][0] for row, _ in path] for path in sampled if path]:
            seconds = None if disturbed else self._collected_at - began
            load = self._backend.bucket(len(sampled))
            self._controller.observe(load, size, seconds, paths, steady=before == size == next_size)

    def _tree_sizes(self, batch: int) -> list[int]:
        load = self._backend.bucket(batch)
        if batch > self.runner.workspace.sizes.trees:
            return []
        sizes = [self._budgeted(self._budget, load)] if self._budget else _sizes(load, self._rows, 0)[0]
        return [size for size in sizes if size > PLAIN]

    def _budgeted(self, budget: int, load: int) -> int:
        return min(budget + 1, self._rows // load)

    def _choose(self, load: int) -> int:
        return self._controller.choose(load, *_sizes(load, self._rows, FIRST_ROWS[self._rows_cost]))


@cache
def _sizes(load: int, most_rows: int, first_rows: int) -> tuple[Sequence[int], int]:
    """Return the sizes of tree that the controller may choose, and the one to try first."""
    sizes = sorted({PLAIN, *(rows // load for rows in STEP_ROWS if load <= rows <= most_rows)})
    return sizes, max((size for size in sizes[1:] if size * load <= first_rows), default=sizes[1])


class PendingRows:
    """The rows of ordinary steps that a drafter has not absorbed yet.

    While sequences just decode, their rows are absorbed many at once, so a draft that is not in use costs
    next to nothing. They must be absorbed before a page or a state that they belong to changes hands.
    """

    def __init__(self, runner: TreeRunner) -> None:
        self._runner, self._drafter, self._workspace = runner, runner.drafter, runner.workspace
        self._spans: list[tuple[int, Span]] = []  # each span, after its sequence's slot
        self._rows = 0

    def make_room(self, assignments: list[Assignment]) -> int:
        """Absorb the pending rows if an ordinary step needs that first, and return the step's `first_tap`."""
        rows = self._workspace.ops.bucket(len(assignments))
        if self._rows + rows > self._workspace.sizes.rows or not _just_decode(assignments):
            self.flush()
        return self._rows

    def add(self, assignments: list[Assignment]) -> None:
        """Add the rows of an ordinary step that has just been launched."""
        if not self._drafter.absorbs:
            return
        for request, span in assignments:
            assert request.slot is not None
            self._spans.append((request.slot, span))
            self._rows += len(span.tokens)
        if not _just_decode(assignments):
            self.flush()

    def flush(self) -> None:
        if not self._spans:
            return
        if not self._drafter.taps:  # No buffer fixes the order, and a whole model needs one span a sequence.
            self._spans.sort(key=lambda entry: entry[0])
        joined: list[Span] = []
        previous = None
        for slot, span in self._spans:
            first = joined.pop() if slot == previous else span
            count = span.past + len(span.tokens) - first.past
            tokens = self._workspace.remembered(slot, first.past + self._drafter.lookahead, count)
            joined.append(Span(tokens, first.past, span.pages, source=span.source, target=span.target))
            previous = slot
        self._spans, self._rows = [], 0
        self._runner.absorb(Step(tuple(joined)))


def _just_decode(assignments: list[Assignment]) -> bool:
    return all(
        len(span.tokens) == 1 and span.past >= len(request.prompt) and span.source == span.target
        for request, span in assignments
    )
