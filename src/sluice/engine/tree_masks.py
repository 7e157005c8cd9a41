"""The masks of a step that verifies draft trees, made on the hand-off's worker from each request's grammar.

The trees are walked together, a level at a time, so that slow masks can be computed in parallel. Branches
get copies of the matcher. Rolling one back is cheaper, but cannot undo a fault or a token named by its id.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sluice.engine.request import Request
from sluice.kernels.backend import NO_TOKEN
from sluice.sampling.grammar import Constraint, compute_masks
from sluice.sampling.masks import ALLOW_ALL, allows

SLOW_MASK_SECONDS = 1e-4  # a quicker one is not worth waking other threads for


@dataclass(frozen=True)
class MaskedTree:
    """`answer` ends with the root, `tokens[0]`. Parents are indices in the tree, and come first."""

    request: Request
    answer: list[int]
    first_row: int
    tokens: list[int]
    parents: list[int]


@dataclass(slots=True)
class _Node:
    tree: MaskedTree
    children: list[list[int]]  # of every node of the tree
    index: int
    constraint: Constraint

    @property
    def row(self) -> int:
        return self.tree.first_row + self.index


def fill_tree_masks(
    masks: np.ndarray, trees: Sequence[MaskedTree], failures: dict[int, BaseException]
) -> None:
    """Give each node's row the mask of the token after it. What goes wrong for a row joins `failures`.

    Rows that no answer can reach allow everything. Each request's constraint is left at its `answer`.
    """
    masks[:] = ALLOW_ALL
    level = list(_roots(trees, failures))
    while level:
        level = [child for node in _fill(masks, level, failures) for child in _branch(node, masks, failures)]


def _roots(trees: Sequence[MaskedTree], failures: dict[int, BaseException]) -> Iterator[_Node]:
    for tree in trees:
        constraint = tree.request.constraint  # read once: the request may end meanwhile
        if constraint is None or _ends(tree, 0):
            continue
        try:
            constraint.advance(tree.answer)
            children: list[list[int]] = [[] for _ in tree.tokens]
            for index in range(1, len(tree.tokens)):
                if not _ends(tree, index):
                    children[tree.parents[index]].append(index)
        except BaseException as error:  # the job must not raise, and a panic in llguidance is no Exception
            failures[tree.first_row] = error
        else:
            yield _Node(tree, children, 0, constraint)


def _ends(tree: MaskedTree, index: int) -> bool:
    return tree.tokens[index] == NO_TOKEN or tree.tokens[index] in tree.request.stop_ids


def _fill(masks: np.ndarray, level: list[_Node], failures: dict[int, BaseException]) -> list[_Node]:
    """Write the nodes' masks, and return those that have one."""
    sound, computed = [], False
    for at, node in enumerate(level):
        try:
            if not computed:
                start = time.perf_counter()
                compute_masks({node.row: node.constraint}, masks)
                computed = time.perf_counter() - start > SLOW_MASK_SECONDS and _together(
                    masks, level[at + 1 :]
                )
            node.constraint.finish_mask(masks[node.row])
            sound.append(node)
        except BaseException as error:
            masks[node.row] = ALLOW_ALL
            failures[node.row] = error
    return sound


def _together(masks: np.ndarray, nodes: list[_Node]) -> bool:
    """False after a fault. Computing each mask alone then shows whose it is."""
    try:
        compute_masks({node.row: node.constraint for node in nodes}, masks)
    except BaseException:
        return False
    return True


def _branch(node: _Node, masks: np.ndarray, failures: dict[int, BaseException]) -> Iterator[_Node]:
    """The children that the node's mask allows. Below the root, the last takes over the node's constraint."""
    tree, mask = node.tree, masks[node.row]
    allowed = [index for index in node.children[node.index] if allows(mask, tree.tokens[index])]
    for index in allowed:
        try:
            constraint = node.constraint if node.index and index == allowed[-1] else node.constraint.fork()
            constraint.push(tree.tokens[index])
        except BaseException as error:
            failures[tree.first_row + index] = error
        else:
            yield _Node(tree, node.children, index, constraint)
