"""Computes one request's masks for one step, from its constraint and its token filter.

A plain step needs one mask, and a draft tree needs one for each node. A tree is walked a level at a time, so
that slow masks can be computed in parallel. Branches get copies of the matcher. Rolling one back would be
cheaper, but cannot undo a fault or a token that the grammar names by its id.
"""

import time
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from sluice.kernels.backend import NO_TOKEN
from sluice.sampling.constraint import Constraint, compute_masks
from sluice.sampling.masks import ALLOW_ALL, TokenFilter, allows, mask_words, pack_mask

PARALLEL_SECONDS = 1e-4  # A quicker mask is not worth waking other threads for.

_Level = dict[int, Constraint]  # by node


class MaskJob:
    """Row i of `masks` is for the token after node i. A row that no answer can reach allows everything."""

    def __init__(
        self,
        constraint: Constraint | None,
        token_filter: TokenFilter | None,
        stops: Collection[int],
        vocabulary: int,
        answer: list[int],
        tree: Sequence[tuple[int, int]] = (),
    ) -> None:
        """Node 0 is the end of `answer`. `tree` has the token and parent of each later node."""
        self._constraint, self._filter, self._vocabulary = constraint, token_filter, vocabulary
        self._answer, self._tree, self._stops = answer, tree, stops
        self.masks = np.full((1 + len(tree), mask_words(vocabulary)), ALLOW_ALL, np.int32)
        self.failures: dict[int, BaseException] = {}  # by node
        self.created_at, self.mask_seconds = time.perf_counter(), 0.0
        self.root_only = self.done = False  # Another thread may set `root_only`, to cut the walk short.

    @property
    def culprit(self) -> str:
        return "token_filter" if self._filter else "the grammar"

    def run(self) -> None:
        """Leave the constraint at the end of the answer. What goes wrong joins `failures`."""
        started = time.perf_counter()
        try:
            if not (self._answer and self._ends(self._answer[-1])):
                self._fill_all()
        except BaseException as error:  # A panic in llguidance is no Exception.
            self.failures[0] = error
        self.mask_seconds, self.done = (time.perf_counter() - started) / len(self.masks), True

    def _ends(self, token: int) -> bool:
        return token == NO_TOKEN or token in self._stops

    def _fill_all(self) -> None:
        if self._constraint:
            self._constraint.advance(self._answer)
            children: list[list[tuple[int, int]]] = [[] for _ in self.masks]
            for node, (token, parent) in enumerate(self._tree, 1):
                if not self._ends(token):
                    children[parent].append((node, token))
            level = self._fill({0: self._constraint})
            while level and not self.root_only:
                level = self._fill(dict(self._branches(level, children)))
        if self._filter and not self.failures and (allowed := self._filter(self._answer)) is not None:
            self.masks[0] &= pack_mask(allowed, self._vocabulary)

    def _fill(self, level: _Level) -> _Level:
        """Write the nodes' masks, and return the nodes that have one."""
        sound, computed, nodes = {}, False, list(level.items())
        for at, (node, constraint) in enumerate(nodes):
            try:
                if not computed:
                    started = time.perf_counter()
                    compute_masks({node: constraint}, self.masks)
                    slow = time.perf_counter() - started > PARALLEL_SECONDS
                    computed = slow and self._fill_together(dict(nodes[at + 1 :]))
                constraint.finish_mask(self.masks[node])
                sound[node] = constraint
            except BaseException as error:
                self.masks[node], self.failures[node] = ALLOW_ALL, error
        return sound

    def _fill_together(self, level: _Level) -> bool:
        """Return False after a fault. Computing each mask alone then shows whose it is."""
        try:
            compute_masks(level, self.masks)
        except BaseException:
            return False
        return True

    def _branches(
        self, level: _Level, children: list[list[tuple[int, int]]]
    ) -> Iterator[tuple[int, Constraint]]:
        """Yield the children that the masks allow. Below the root, the last takes its parent's constraint."""
        for parent, constraint in level.items():
            allowed = [(node, token) for node, token in children[parent] if allows(self.masks[parent], token)]
            for node, token in allowed:
                try:
                    branch = constraint if parent and node == allowed[-1][0] else constraint.fork()
                    branch.push(token)
                except BaseException as error:
                    self.failures[node] = error
                else:
                    yield node, branch
