"""Steps of chains and of trees, for the tests of the ops that have a recurrent state."""

import dataclasses
import random

import torch
from kernel_operands import upload

from sluice.kernels.drafting import Paths
from sluice.kernels.step import PADDING, Span

# Steps, each a list of spans as (tokens, source, target).
HISTORIES = {
    "token by token": [[(1, PADDING, 2)], *[[(1, 2, 2)]] * 4],
    "short spans": [
        [(2, PADDING, 0), (19, PADDING, 1)],
        [(1, 1, 1), (5, 0, 0), (1, PADDING, 3)],
        [(1, 0, 0)],
    ],
    "long spans": [
        [(131, PADDING, 4)],
        [(1, PADDING, 0), (64, 4, 4), (33, PADDING, 5)],
        [(2, 4, 4), (1, 5, 5)],
    ],
    "branches": [
        [(7, PADDING, 0)],
        [(1, 0, 1), (3, 0, 2)],
        [(2, 1, 1), (70, 0, 3), (1, 2, 4)],
        [(1, slot, slot) for slot in range(5)],
    ],
}


UNUSED = None
BRANCHES = [-1, 0, 0, 1, 2, 2, 5, 3, 5, 8, 0, 8, 11, 4, 12, 12, 6, 15, 1, 17, 17, 10, 20]


def random_tree(size, reach):
    """Each node's parent is one of the `reach` before it."""
    draw = random.Random(size)
    return [-1] + [draw.randrange(max(0, node - reach), node) for node in range(1, size)]


# A step's trees as (parents, the accepted path's last node, source, target). Slots 0 to 2 have states.
STEPS = {
    "late branches": [(BRANCHES, 22, 0, 0)],
    "short paths": [([-1], 0, 0, 3), UNUSED, ([-1, 0, 0], 2, 1, 1), UNUSED, UNUSED, (BRANCHES, 0, 2, 2)],
    "64 rows": [(random_tree(64, 3), 63, 1, 4)],
    "a chain": [(list(range(-1, 63)), 63, 2, 2)],
    "two wide trees": [UNUSED, (random_tree(9, 9), 8, 0, 3), (random_tree(37, 20), 36, 0, 4)],
    "no tree": [UNUSED, UNUSED],
}


def tree_step(ops, trees):
    spans = [
        Span([0] * len(tree[0]), 0, [0], None, tree[0], *tree[2:]) if tree else Span([], 0, [])
        for tree in trees
    ]
    if not any(trees):
        step = upload(ops, Span([0], 0, [0]))
        step.rows[:, 2:4], step.spans[:, 1] = PADDING, 0
        return step
    step = upload(ops, *spans)
    return dataclasses.replace(step, spans=step.spans[: len(trees)])


def accepted(ops, trees):
    """Return the accepted paths. Their entries beyond the count name rows that do not exist."""
    counts, rows, first_row = [], torch.full((len(trees), 64), 1 << 20), 0
    for root, tree in enumerate(trees):
        parents, node, path = *(tree or ([], -1))[:2], []
        while node >= 0:
            path.insert(0, first_row + node)
            node = parents[node]
        counts.append(len(path))
        rows[root, : len(path)] = torch.tensor(path)
        first_row += len(parents)
    tables = torch.tensor(counts), rows, torch.zeros_like(rows), torch.zeros(len(trees), 2)
    return Paths(*(table.to(ops.device, torch.int32) for table in tables))
