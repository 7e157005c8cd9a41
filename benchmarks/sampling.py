#!/usr/bin/env python3
"""Measure each sampling option's share of greedy decoding speed, and print a Markdown table.

    python benchmarks/sampling.py cuda
    python benchmarks/sampling.py cpu --model smollm2-135m-q8_0.gguf --streams 1

The floor of 95% is for the llama-3.1-8b shape on one H100. Its file is written with random weights if it is
missing. Their logits are nearly flat, which is the hardest case for a cutoff. The options take turns, and
each figure is the median of the repeats.
"""

import argparse
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from formats import print_row
from model_files import add_model_flags, random_file

import sluice
from sluice.commands.bench.throughput import REPEATS, Workload, engine_sizes, joint_speed
from sluice.errors import SluiceError

SHAPE = "llama-3.1-8b"
COLUMNS = ("Options", "Streams", "Tok/s", "Share of greedy", "Extra µs a step")
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
BIAS = {"logit_bias": {5: 2, 6: -100}}
CASES: dict[str, dict[str, Any]] = {
    "Greedy": {"temperature": 0},
    "Temperature alone": {},
    "`top_k` 40, `top_p` 0.9": {"top_k": 40, "top_p": 0.9},
    "`top_p` 0.9": {"top_p": 0.9},
    "`min_p` 0.05": {"min_p": 0.05},
    "`top_k` 5,000": {"top_k": 5000},
    "Penalties and bias": PENALTIES | BIAS,
    "5 log-probabilities": {"logprobs": 5},
    "All together": {"top_k": 5000, "top_p": 0.9, "min_p": 0.05, "logprobs": 20} | PENALTIES | BIAS,
}


def speed(engine: sluice.Engine, workload: Workload, options: dict[str, Any]) -> float:
    answers = engine.stream_batch(
        [[token] for token in range(workload.batch)],
        max_tokens=workload.stream_tokens,
        ignore_eos=True,
        **NEUTRAL | options,
    )
    for answer in answers:
        answer.wait()
    return joint_speed([answer.token_times for answer in answers], workload.new_tokens)


def rows(engine: sluice.Engine, workload: Workload, repeats: int) -> Iterator[Sequence[str]]:
    runs = [[speed(engine, workload, options) for options in CASES.values()] for _ in range(1 + repeats)]
    speeds = [statistics.median(readings) for readings in zip(*runs[1:], strict=True)]
    for name, own in zip(CASES, speeds, strict=True):
        extra = 1e6 * workload.batch * (1 / own - 1 / speeds[0])
        yield name, str(workload.batch), f"{own:,.0f}", f"{own / speeds[0]:.1%}", f"{extra:,.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add_model_flags(parser, SHAPE)
    add("--streams", type=int, nargs="+", default=[1, 16], help="default 1 16")
    add("--new-tokens", type=int, default=64, help="default %(default)s")
    add("--repeats", type=int, default=REPEATS, help="default %(default)s")
    arguments = parser.parse_args()
    if min(*arguments.streams, arguments.new_tokens, arguments.repeats) < 1:
        parser.error("--streams, --new-tokens and --repeats must be 1 or more")
    model = arguments.model or random_file(SHAPE, arguments.models, arguments.vocabulary)
    workloads = [Workload(new_tokens=arguments.new_tokens, batch=batch) for batch in arguments.streams]
    with sluice.Engine(model, device=arguments.device, **engine_sizes(workloads)) as engine:
        print(f"{model.name} on {engine.description}; median of {arguments.repeats}.\n")
        table = [row for workload in workloads for row in rows(engine, workload, arguments.repeats)]
    for row in (COLUMNS, ["---"] * len(COLUMNS), *table):
        print_row(row)


if __name__ == "__main__":
    try:
        main()
    except SluiceError as error:
        sys.exit(f"error: {error}")
