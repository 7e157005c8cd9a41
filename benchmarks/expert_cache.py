#!/usr/bin/env python3
"""Measure the hit rate of the expert cache on a trained model's own routing, on the CPU.

    python benchmarks/expert_cache.py MODEL [--shares 0.15 0.25 0.5] [-n 200] [--no-prefetch]

For each share, --ram is set so that the plan caches that much of the experts. The model then answers a few
questions, one after another. Prompts are not counted, and every answer must equal the resident model's.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing

from sluice import CapacityError, Engine
from sluice.checkpoint import open_checkpoint
from sluice.kernels.offload.usage import Traffic
from sluice.planner.machine import Machine
from sluice.planner.plan import MemoryPlan
from sluice.util.units import MIB

QUESTIONS = (
    "Explain how a canal lock raises a boat, and why it needs no pump.",
    "Write a Python class for a least-recently-used cache, with tests.",
    "Tell a story about a lighthouse keeper who finds a letter in a bottle.",
    "Write a C function that parses a date, and explain each step.",
)
SEARCH_STEPS = 14


def plan_for(model: str, context: int, ram: float | None = None) -> MemoryPlan:
    with closing(open_checkpoint(model)) as checkpoint:
        return Machine({"device": "cpu", "context": context, "ram": ram}, None, {}).plan(checkpoint)


def budget_for(model: str, share: float, context: int) -> float:
    """Return the largest --ram, in MiB, at which no more than this share of the experts is cached."""
    low, high = 0.0, plan_for(model, context).total / MIB
    for _ in range(SEARCH_STEPS):
        middle = (low + high) / 2
        try:
            experts = plan_for(model, context, middle).experts
        except CapacityError:
            low = middle
        else:
            low, high = (middle, high) if experts.ram <= share * experts.total else (low, middle)
    return low


def answer_all(model: str, share: float | None, tokens: int, prefetch: bool) -> tuple[list[list[int]], str]:
    context = tokens + 256
    ram = None if share is None else budget_for(model, share, context)
    answers, readings = [], []
    with Engine(model, device="cpu", context=context, ram=ram, prefetch=prefetch, draft="none") as engine:
        for question in QUESTIONS:
            prompt = engine.encode_chat([("user", question)])
            engine.generate(prompt, max_tokens=1)  # The next request then finds the prompt cached.
            before, stream = engine.tiers().traffic, engine.stream(prompt, max_tokens=tokens, temperature=0)
            stream.wait()
            answers.append(stream.token_ids)
            readings.append(engine.tiers().traffic - before)
        experts = engine._loaded.plan.experts
    return answers, "" if share is None else describe(experts.ram / experts.total, readings)


def describe(cached: float, readings: list[Traffic]) -> str:
    hits = sum(one.choices.ram for one in readings) / sum(one.choices.total for one in readings)
    each = ", ".join(f"{one.choices.ram / one.choices.total:.0%}" for one in readings)
    made, used = sum(one.prefetches for one in readings), sum(one.used_prefetches for one in readings)
    return f"{cached:.1%} cached: {hits:.1%} hits ({each}); {used:,} of {made:,} prefetches used"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.15, 0.25, 0.5])
    parser.add_argument("-n", "--new-tokens", type=int, default=200)
    parser.add_argument("--no-prefetch", action="store_true")
    arguments = parser.parse_args()
    expected = None
    # A budget covers the whole process, so each gets a new one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for share in (None, *arguments.shares):
            job = pool.submit(
                answer_all, arguments.model, share, arguments.new_tokens, not arguments.no_prefetch
            )
            answers, line = job.result()
            if answers != (expected := expected or answers):
                raise SystemExit(f"with {share:.0%} cached, the answers differ from the resident model's")
            if line:
                print(line, flush=True)


if __name__ == "__main__":
    main()
