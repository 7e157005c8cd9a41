#!/usr/bin/env python3
"""Measure what `--draft auto` gains over `--draft none` on prose, chat, code edits and tool calls.

    python benchmarks/draft_gain.py --device cpu
    python benchmarks/draft_gain.py Qwen3.5-9B-Q4_K_M.gguf --repeats 5

Without a model it measures SmolLM2-135M and Granite 3.1 1B-A400M in Q8_0. Answers are greedy and come one at
a time. Both engines are loaded at once and take turns, and the speeds are those of the median repeat. The
prompts in draft_prompts.py were written for this benchmark, and `train-draft` does not use them.
"""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

from draft_prompts import KINDS, TOOL_CALLS, TOOLS
from formats import print_row

import sluice
from sluice.commands.bench.speedup import Comparison, Task, answer_all
from sluice.errors import SluiceError

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct")
COLUMNS = (
    "Model",
    "Draft",
    "Text",
    "Plain tok/s",
    "Tok/s",
    "Speed-up",
    "Range",
    "Tokens per step",
    "Identical",
)
CONTEXT = 4096


def rows(model: str, arguments: argparse.Namespace) -> Iterator[list[Any]]:
    quant = arguments.quant or (None if arguments.models else "q8_0")
    settings = {"quant": quant, "device": arguments.device, "threads": arguments.threads, "context": CONTEXT}
    with (
        sluice.Engine(model, draft="none", max_batch=1, **settings) as plain,
        sluice.Engine(model, draft="auto", max_batch=1, **settings) as drafted,
    ):
        print(f"{model}: {plain.description}", file=sys.stderr)
        for kind, conversations in KINDS.items():
            options = {"tools": TOOLS if kind == TOOL_CALLS else None, "reasoning": False}
            prompts = [plain.encode_chat(each, **options) for each in conversations[: arguments.limit]]
            task = Task(conversations[: arguments.limit], arguments.tokens)
            runs = [
                Comparison(answer_all(plain, prompts, task), answer_all(drafted, prompts, task))
                for _ in range(arguments.repeats)
            ]
            runs.sort(key=lambda run: run.speedup or 0.0)
            median = runs[len(runs) // 2]
            assert median.speculative
            yield [
                *(model.rpartition("/")[2], drafted.draft, kind),
                *(f"{answers.tok_s:,.0f}" for answers in (median.plain, median.speculative)),
                f"{median.speedup:.2f}",
                f"{runs[0].speedup:.2f} to {runs[-1].speedup:.2f}",
                f"{median.speculative.tokens_per_step:.2f}",
                f"{median.identical} of {len(prompts)}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("-q", "--quant", help="quantize while loading")
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--threads", type=int)
    parser.add_argument("-n", "--tokens", type=int, default=192, help="the most tokens of an answer (192)")
    parser.add_argument("--limit", type=int, help="take this many prompts of each kind (all 6)")
    parser.add_argument("--repeats", type=int, default=3, help="passes over the prompts (3)")
    arguments = parser.parse_args()
    if arguments.repeats < 1 or (arguments.limit is not None and arguments.limit < 1):
        parser.error("--repeats and --limit must be at least 1")
    try:
        table = [row for model in arguments.models or MODELS for row in rows(model, arguments)]
    except SluiceError as error:
        sys.exit(f"error: {error}")
    for row in (COLUMNS, ["---"] * len(COLUMNS), *table):
        print_row(map(str, row))


if __name__ == "__main__":
    main()
