"""Measures the costs of speculative steps, on a made-up sequence, before the engine takes any request.

The sequence repeats one page of random tokens, so that lookup fills every tree. Its page table names the same
page over and over, so that a long context needs no long prompt.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sluice.cache.kv import pages_for
from sluice.kernels.operands import Limits
from sluice.kernels.step import MAX_TREE_TOKENS, PADDING, PAGE_TOKENS, Span, Step
from sluice.runtime.request import Request
from sluice.sampling.options import resolve_sampling
from sluice.speculate.controller import PLAIN, STEP_ROWS
from sluice.speculate.costs import StepCosts
from sluice.speculate.speculator import PendingRows
from sluice.speculate.tree_runner import TreeRunner
from sluice.util.progress import progress

SHALLOW, DEEP = 2 * PAGE_TOKENS, 4096  # the lengths at which steps are timed
AHEAD = 3 * MAX_TREE_TOKENS  # A tree, the next proposal and its lookahead reach no further.
MIN_CONTEXT = SHALLOW + AHEAD
MIN_DEEP = 1024  # A shorter context adds too little to be measured.
DEEP_ROWS = 8
MIN_ROUNDS, MAX_ROUNDS, SECONDS = 2, 6, 1.5
SLOW_STEP_SECONDS = 0.25  # Sizes beyond DEEP_ROWS are extrapolated once a step takes this long.


def deepest(context: int) -> int:
    """Return the longer of the two lengths at which steps are timed, or 0 if there is only one."""
    depth = DEEP if context >= DEEP + AHEAD else MIN_DEEP
    return depth if context >= depth + AHEAD else 0


class StepTimer:
    """It overwrites the first page, recurrent state and sampler slot, which must be free."""

    def __init__(
        self, runner: TreeRunner, limits: Limits, admit: Callable[[Request, int], None], *, recurrent: bool
    ) -> None:
        self._runner, self._limits, self._admit = runner, limits, admit
        self._backend, self._state = runner.workspace.ops, 0 if recurrent else PADDING
        self._random = random.Random(0)
        self._sampling = resolve_sampling({"temperature": 0}, {}, limits.vocabulary)
        self._least: dict[tuple[object, ...], float] = defaultdict(lambda: math.inf)

    def measure(self) -> StepCosts:
        """Each figure is the least of a few, since other programs and a first run only ever add time."""
        sizes = [rows for rows in STEP_ROWS if rows <= self._runner.workspace.sizes.rows]
        deep, began = deepest(self._limits.context), time.perf_counter()
        with progress("Timing speculative steps (first use only)", MAX_ROUNDS) as advance:
            self._fill_page()
            for number in range(MAX_ROUNDS):
                if number >= MIN_ROUNDS and time.perf_counter() - began > SECONDS:
                    break
                for size in (PLAIN, *sizes):
                    if self._time(size, SHALLOW) > SLOW_STEP_SECONDS and size >= DEEP_ROWS:
                        sizes = sizes[: sizes.index(size) + 1]
                        break
                for size in (PLAIN, DEEP_ROWS) if deep else ():
                    self._time(size, deep)
                advance(1)
        return self._costs(sizes, deep)

    def _costs(self, sizes: list[int], deep: int) -> StepCosts:
        plain = min(self._least["step", size, SHALLOW] for size in (PLAIN, *sizes))
        least = {key: seconds / plain for key, seconds in self._least.items()}
        drafting = [least["proposal", size, SHALLOW] for size in sizes]
        verifying = [least["step", size, SHALLOW] - least["proposal", size, SHALLOW] for size in sizes]
        one, several = (
            max(0.0, least["step", size, deep] - least["step", size, SHALLOW]) / (deep - SHALLOW)
            if deep
            else 0
            for size in (PLAIN, DEEP_ROWS)
        )
        return StepCosts(
            _by_rows(sizes, drafting, 0.0),
            _by_rows(sizes, verifying, 1.0),
            position=one,
            position_row=max(0.0, several - one) / (DEEP_ROWS - 1),
            switch=2 * least["launch", PLAIN, SHALLOW] * self._backend.asynchronous,  # Scheduling doubles it.
        )

    def _fill_page(self) -> None:
        request = self._request(SHALLOW)
        span = replace(self._span(request.prompt[:PAGE_TOKENS], 0), source=PADDING)
        self._runner.launch(Step((span,))).wait()
        pending = PendingRows(self._runner)
        pending.add([(request, span)])
        pending.flush()

    def _time(self, size: int, depth: int) -> float:
        runner = self._runner
        step = Step((self._span(self._request(depth).prompt[-1:], depth),))
        self._backend.fence()()
        began = time.perf_counter()
        launch = (
            runner.launch(step) if size == PLAIN else runner.launch_trees(step, size, 0.0, None, scored=False)
        )
        self._note(("launch", size, depth), began)
        launch.wait()
        seconds = self._note(("step", size, depth), began)
        if size != PLAIN and depth == SHALLOW:
            began = time.perf_counter()
            runner.recording(runner.proposal(1, size, 0.0))()
            self._backend.fence()()
            self._note(("proposal", size, depth), began)
        return seconds

    def _note(self, key: tuple[object, ...], began: float) -> float:
        self._least[key] = min(self._least[key], time.perf_counter() - began)
        return self._least[key]

    def _request(self, depth: int) -> Request:
        """Each step gets other tokens, so that no cache has just their experts."""
        page = self._random.choices(range(self._limits.vocabulary), k=PAGE_TOKENS)
        request = Request((page * pages_for(depth + 1))[: depth + 1], self._sampling, AHEAD, slot=0)
        self._admit(request, 0)
        return request

    def _span(self, tokens: list[int], past: int) -> Span:
        pages = [0] * pages_for(past + AHEAD)
        return Span(tokens, past, pages, 0, None, self._state, self._state, [pages] * self._limits.windows)


def _by_rows(sizes: list[int], costs: list[float], least: float) -> list[float]:
    """Return a cost for every number of rows. It never falls, and goes on straight beyond both ends."""
    known = np.minimum.accumulate(np.maximum(costs, least)[::-1])[::-1]
    first, last = (
        (known[1] - known[0]) / (sizes[1] - sizes[0]),
        (known[-1] - known[0]) / (sizes[-1] - sizes[0]),
    )
    rows = np.arange(MAX_TREE_TOKENS + 1)
    beyond = first * np.minimum(rows - sizes[0], 0) + last * np.maximum(rows - sizes[-1], 0)
    return list(map(float, np.maximum(np.interp(rows, sizes, known) + beyond, least)))
