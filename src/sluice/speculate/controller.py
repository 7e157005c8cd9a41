"""Chooses each step's tree size, down to no tree, from measured acceptance and cost.

A tree's nodes come likeliest first, so a smaller tree is its beginning, and one step tells how all smaller
sizes would have done. Costs have to be tried. So the sizes next to the best get a short trial now and then,
as often as a small share of the time pays for what trials have lost.
"""

import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sluice.kernels.step import MAX_TREE_TOKENS

PLAIN = 1  # the size of a step without a draft

TRIAL_STEPS = 3
TRIAL_SHARE = 0.01
STEPS_BETWEEN_TRIALS = 16
STEPS_BETWEEN_CHOICES = 4

# What is kept of the evidence after a step. Without a draft it fades fast, so that one trial can outweigh it.
KEPT_WITH_TREES, KEPT_WITHOUT = 0.975, 0.95
PRIOR_TREES = 2.0  # the weight of the guess that node 2n is accepted PRIOR_FALL times as often as node n
PRIOR_FALL = 0.4

COST_SAMPLES = 32
STALE_STEPS = 64  # the context has grown since
OUTLIER = 3.0  # times the median


@dataclass
class _Cost:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=COST_SAMPLES))
    measured_at: int = 0
    tried_at: int = -1
    _seconds: float | None = None

    def add(self, seconds: float, step: int) -> None:
        if step - self.measured_at > STALE_STEPS:
            self.samples.clear()
        self.samples.append(seconds)
        self.measured_at, self._seconds = step, None

    @property
    def seconds(self) -> float:
        if self._seconds is None:
            most = OUTLIER * statistics.median_low(self.samples)
            self._seconds = statistics.fmean([min(sample, most) for sample in self.samples])
        return self._seconds


class Controller:
    """A `load` is the number of sequences in a step, which its costs depend on."""

    def __init__(self) -> None:
        self._evidence = np.zeros((2, MAX_TREE_TOKENS))  # how often each node was accepted, and offered
        self._costs: dict[int, dict[int, _Cost]] = defaultdict(lambda: defaultdict(_Cost))
        self._step = self._next_choice = self._next_trial = self._load = 0
        self._size = self._best = PLAIN
        self._token_seconds = 0.0  # at the best size; 0 until that is known
        self._debt = 0.0  # seconds that trials have lost

    def choose(self, load: int, sizes: Sequence[int], first: int) -> int:
        """One of the rising `sizes`, which begin with PLAIN. `first` is the one to try first."""
        self._step += 1
        if load != self._load or self._step >= self._next_choice:
            self._load = load
            self._reconsider(self._costs[load], sizes, first)
        return self._size

    def observe(self, load: int, size: int, seconds: float | None, paths: Sequence[Sequence[int]]) -> None:
        """`paths` are the nodes that each sequence accepted, the root too. `seconds` is None if unclear."""
        self._evidence *= KEPT_WITHOUT if size == PLAIN else KEPT_WITH_TREES
        if size != PLAIN:
            accepted, offered = self._evidence
            offered[:size] += len(paths)
            accepted += np.bincount(list(itertools.chain(*paths)), minlength=MAX_TREE_TOKENS)
        cost = self._costs[load][size]
        if seconds is not None:
            cost.add(seconds, self._step)
        if cost.samples and self._token_seconds:
            spent = cost.samples[-1]
            gained = self._token_seconds * sum(map(len, paths)) / len(paths)
            self._debt = max(0.0, self._debt + (spent - gained) * (size != self._best) - TRIAL_SHARE * spent)

    def _reconsider(self, costs: dict[int, _Cost], sizes: Sequence[int], first: int) -> None:
        measured = [size for size in sizes if costs[size].samples]
        tokens = self._expected_tokens(max(measured, default=PLAIN))
        known = {size: costs[size].seconds / tokens[size - 1] for size in measured}
        self._size = self._best = min(known, key=known.__getitem__, default=PLAIN)
        self._token_seconds = known[self._best] if PLAIN in known else 0.0
        self._next_choice = self._step + STEPS_BETWEEN_CHOICES

        at = sizes.index(min(known.keys() - {PLAIN}, key=known.__getitem__, default=first))
        rivals = [
            size for size in (sizes[at], PLAIN, *sizes[at - 1 : at + 2]) if size != self._best or not known
        ]
        trial = min(rivals, key=lambda size: costs[size].tried_at)
        due = self._step >= self._next_trial or (costs[trial].tried_at < 0 and self._best != PLAIN)
        if known and PLAIN not in known:
            trial = PLAIN
        elif self._debt or not due:
            costs[self._best].tried_at = self._step
            return
        self._size, costs[trial].tried_at = trial, self._step
        self._next_choice = self._step + TRIAL_STEPS
        self._next_trial = self._next_choice + STEPS_BETWEEN_TRIALS

    def _expected_tokens(self, nodes: int) -> list[float]:
        """For a step with each size of tree from 1 on."""
        chances = [1.0]
        for node, (accepted, offered) in enumerate(self._evidence[:, 1:nodes].T.tolist(), 1):
            guess = PRIOR_FALL * chances[node // 2] if node > 1 else 0.0
            chances.append((accepted + PRIOR_TREES * guess) / (offered + PRIOR_TREES))
        return list(itertools.accumulate(chances))
