"""Computes the masks of one step for one or more requests, from their constraints and token filters.

A plain step needs one mask for each request, and a draft tree needs one for each node. The trees are walked
together, a level at a time, so that llguidance can compute a level's masks in parallel with one release of
the GIL. Branches get copies of the matcher. Rolling one back would be cheaper, but cannot undo a fault or a
token that the grammar names by its id.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from sluice.kernels.backend import NO_TOKEN
from sluice.sampling.constraint import Constraint, compute_masks
from sluice.sampling.masks import ALLOW_ALL, TokenFilter, allows, open_masks, pack_mask

PARALLEL_SECONDS = 1e-4  # A quicker mask is not worth waking other threads for.

_Level = dict[int, Constraint]  # the constraints of one level of the trees, by row


class MaskedAnswer(NamedTuple):
    """Node 0 is the end of `tokens`. `tree` has the token and the parent of each later node."""

    constraint: Constraint | None
    token_filter: TokenFilter | None
    stops: Collection[int]
    tokens: list[int]
    tree: Sequence[tuple[int, int]] = ()

    def ends_at(self, token: int) -> bool:
        return token == NO_TOKEN or token in self.stops


class MaskJob:
    """Each node has a row of `masks`, for the token after it. A row that cannot be reached allows all."""

    def __init__(self, answers: Sequence[MaskedAnswer], vocabulary: int) -> None:
        self.answers, self._vocabulary = answers, vocabulary
        *self.first_rows, rows = accumulate([1 + len(answer.tree) for answer in answers], initial=0)
        self.masks = open_masks(rows, vocabulary)
        self.failures: dict[int, BaseException] = {}  # the error of each row that failed
        self.created_at, self.mask_seconds = time.perf_counter(), 0.0
        self.roots_only = self.done = False  # Another thread may set `roots_only`, to cut the walk short.
        self._children: dict[int, list[tuple[int, int]]] = {}  # each parent row's child rows and tokens

    def run(self, on_computing: Callable[[], None] = lambda: None) -> None:
        """Leave each constraint at the end of its answer. What goes wrong for a row joins `failures`.

        `on_computing` is called just before the job releases the GIL to compute its first masks.
        """
        started = time.perf_counter()
        level, filtered = self._roots()
        on_computing()
        level = self._fill(level, computed=len(level) > 1 and self._compute_together(level))
        while level and self._children and not self.roots_only:
            level = self._fill(dict(self._branches(level)), computed=False)
        for row, token_filter, tokens in filtered:
            if row not in self.failures:
                self._filter(row, token_filter, tokens)
        self.mask_seconds, self.done = (time.perf_counter() - started) / len(self.masks), True

    def _roots(self) -> tuple[_Level, list[tuple[int, TokenFilter, list[int]]]]:
        """Return the constraints, brought up to date, and the filters of the answers that have not ended."""
        level, filtered = {}, []
        for first, answer in zip(self.first_rows, self.answers, strict=True):
            constraint, token_filter, _, tokens, tree = answer
            if tokens and answer.ends_at(tokens[-1]):
                continue
            if token_filter:
                filtered.append((first, token_filter, tokens))
            if constraint is None:
                continue
            try:
                constraint.advance(tokens)
            except BaseException as error:  # A panic in llguidance is no Exception.
                self.failures[first] = error
                continue
            level[first] = constraint
            if tree:
                self._link_children(first, answer)
        return level, filtered

    def _link_children(self, first: int, answer: MaskedAnswer) -> None:
        for row, (token, parent) in enumerate(answer.tree, first + 1):
            if not answer.ends_at(token):
                self._children.setdefault(first + parent, []).append((row, token))

    def _fill(self, level: _Level, *, computed: bool) -> _Level:
        """Write the nodes' masks, and return the nodes that have one."""
        sound, nodes = {}, list(level.items())
        for at, (row, constraint) in enumerate(nodes):
            try:
                if not computed:
                    started = time.perf_counter()
                    compute_masks({row: constraint}, self.masks)
                    slow = time.perf_counter() - started > PARALLEL_SECONDS
                    computed = slow and self._compute_together(dict(nodes[at + 1 :]))
                constraint.finish_mask(self.masks[row])
                sound[row] = constraint
            except BaseException as error:
                self.masks[row], self.failures[row] = ALLOW_ALL, error
        return sound

    def _compute_together(self, level: _Level) -> bool:
        """Return False after a fault. Computing each mask alone then shows whose it is."""
        try:
            compute_masks(level, self.masks)
        except BaseException:
            return False
        return True

    def _branches(self, level: _Level) -> Iterator[tuple[int, Constraint]]:
        """Yield the children that the masks allow. Below a root, the last takes its parent's constraint."""
        for parent, constraint in level.items():
            children = self._children.get(parent, ())
            allowed = [(row, token) for row, token in children if allows(self.masks[parent], token)]
            for row, token in allowed:
                try:
                    inherits = row == allowed[-1][0] and parent not in self.first_rows
                    branch = constraint if inherits else constraint.fork()
                    branch.push(token)
                except BaseException as error:
                    self.failures[row] = error
                else:
                    yield row, branch

    def _filter(self, row: int, token_filter: TokenFilter, tokens: list[int]) -> None:
        try:
            if (allowed := token_filter(tokens)) is not None:
                self.masks[row] &= pack_mask(allowed, self._vocabulary)
        except BaseException as error:
            self.failures[row] = error
