#!/usr/bin/env python3
"""Measure how much longer the first request of each kind takes than the same request later.

    python benchmarks/first_requests.py llama-3.1-8b
    python benchmarks/first_requests.py qwen3.5-9b --server --draft self --empty-cache
    python benchmarks/first_requests.py model.gguf --seed 1

The requests start the moment the engine is ready and leave it no idle time. Each seed gives another order, as
one kind of request prepares some things for the next. A shape's file is written with random weights.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from model_files import QUANTS, random_file
from serving import CATALOGUE, CHAT, TEXT
from serving_client import serving, stream_together

import sluice
from sluice.errors import SluiceError

FLOOR_MS = 50
LATER_RUNS = 3
CONTEXT = 8192
COMMON: dict[str, Any] = {"max_tokens": 8, "ignore_eos": True, "temperature": 0, "seed": 1}
QUESTION = [{"role": "user", "content": "List the products of the shop."}]


@dataclass(frozen=True)
class Kind:
    """A kind of request has prompts of these lengths, all sent at once. Without any, it is one chat turn."""

    name: str
    lengths: Sequence[int] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def prompts(self) -> list[list[int]]:
        choose = random.Random(self.name).choices
        return [choose(range(256), k=length) for length in self.lengths]


KINDS = [
    *(Kind(f"Prompt of {length:,}", [length]) for length in (1, 7, 20, 45, 100, 333, 700, 1500, 2300, 5000)),
    *(Kind(f"{batch} prompts at once", range(5, 5 + 3 * batch, 3)) for batch in (2, 5, 16, 30)),
    Kind("Chat"),
    Kind("Sampling", [12], {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.05}),
    Kind("Penalties", [12], {"repetition_penalty": 1.1, "presence_penalty": 0.5}),
    Kind("Stop strings and a minimum", [12], {"stop": ["never said"], "min_tokens": 4}),
    Kind("Log-probabilities", [12], {"logprobs": 5}),
    Kind("Log-probabilities, 11 at once", [9] * 11, {"logprobs": 5}),
    Kind("JSON schema", options={"json_schema": CATALOGUE}),
    Kind("JSON schema, 6 at once", [30] * 6, {"json_schema": CATALOGUE}),
    Kind("Grammar", [12], {"grammar": 'root ::= "a" [0-9]{20}'}),
]

Send = Callable[[Kind], None]


@contextmanager
def through_engine(model: Path, settings: dict[str, Any]) -> Iterator[Send]:
    def send(kind: Kind) -> None:
        options: dict[str, Any] = COMMON | kind.options | {"reuse_prefix": False}
        if not kind.lengths:
            engine.chat(QUESTION, **options)
        for generation in engine.stream_batch(kind.prompts, **options):
            generation.wait()

    with sluice.Engine(model, **settings) as engine:
        engine.prepare_grammars()
        yield send


@contextmanager
def through_server(model: Path, settings: dict[str, Any]) -> Iterator[Send]:
    def send(kind: Kind) -> None:
        fields = COMMON | kind.options | {"cache_prompt": False}
        bodies = [fields | {"prompt": prompt} for prompt in kind.prompts]
        stream_together(port, TEXT if bodies else CHAT, bodies or [fields | {"messages": QUESTION}])

    with serving([f"--{name}={value}" for name, value in {"model": model, **settings}.items()]) as port:
        yield send


def measure(send: Send, kinds: Sequence[Kind]) -> None:
    def milliseconds(kind: Kind) -> float:
        start = time.perf_counter()
        send(kind)
        return 1000 * (time.perf_counter() - start)

    print(f"\n| Request | First, ms | Later, ms | More, ms | Within {FLOOR_MS} |\n" + "|---" * 5 + "|")
    extras = []
    for kind in kinds:
        first, later = milliseconds(kind), statistics.median(milliseconds(kind) for _ in range(LATER_RUNS))
        extras.append(first - later)
        holds = "yes" if extras[-1] <= FLOOR_MS else "**no**"
        print(f"| {kind.name} | {first:,.0f} | {later:,.0f} | {extras[-1]:,.0f} | {holds} |", flush=True)
    print(f"\nThe median is {statistics.median(extras):,.0f} ms more, and the most {max(extras):,.0f}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", help=f"a model's path, or one of {', '.join(QUANTS)}")
    add("--models", type=Path, default="build/models", metavar="DIR", help="default %(default)s")
    add("--server", action="store_true", help="over HTTP, instead of through Engine")
    add("--empty-cache", action="store_true", help="start with no compiled kernels")
    add("--seed", type=int, default=0, help="of the order; default %(default)s")
    add("--context", type=int, default=CONTEXT, help="longer prompts are left out; default %(default)s")
    for name in ("device", "draft", "vram"):
        add(f"--{name}", help="as for sluice serve")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    named = arguments.model in QUANTS
    model = random_file(arguments.model, arguments.models) if named else Path(arguments.model)
    settings = {
        name: value for name in ("device", "draft", "vram", "context") if (value := vars(arguments)[name])
    }
    room = arguments.context - COMMON["max_tokens"]
    kinds = [kind for kind in KINDS if max(kind.lengths, default=0) <= room]
    random.Random(arguments.seed).shuffle(kinds)
    with tempfile.TemporaryDirectory() as empty:
        if arguments.empty_cache:
            os.environ["SLUICE_CACHE"] = empty
        start = time.perf_counter()
        with (through_server if arguments.server else through_engine)(model, settings) as send:
            print(f"{model.name} was ready after {time.perf_counter() - start:.1f} s.")
            measure(send, kinds)


if __name__ == "__main__":
    try:
        main()
    except SluiceError as error:
        sys.exit(f"error: {error}")
