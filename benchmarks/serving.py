#!/usr/bin/env python3
"""Measure what serving costs, and print a Markdown table with the floor that each row must reach.

    python benchmarks/serving.py cuda
    python benchmarks/serving.py cuda --vocabulary ggml-vocab-llama-bpe.gguf
    python benchmarks/serving.py cpu --model smollm2-135m-q8_0.gguf

The floors are for the llama-3.1-8b shape on one H100. Its file is written with random weights if it is
missing. That file's vocabulary is bytes and filler words, which says little about the cost of a grammar's
masks: --vocabulary gives it the tokens of a real one.
"""

import argparse
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from compare import log
from model_files import add_model_flags, random_file
from serving_client import serving, stream_together

import sluice
from sluice.commands.bench.throughput import REPEATS, Workload, bench, engine_sizes
from sluice.errors import SluiceError

SHAPE = "llama-3.1-8b"
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
STREAMING_FLOORS = {1: 0.95, 16: 0.85}  # shares of bench's speed, by the number of streams
SCHEMA_FLOORS = {1: 0.9}
REPEAT_FLOOR = 10
HEADER = "| Work | Measured | Against | Ratio | Floor | Holds |\n" + "|---" * 6 + "|"

# Every value is bounded, so that even random weights move from field to field. The list is too long to end.
PRODUCT = {
    "name": {"type": "string", "maxLength": 40},
    "price": {"type": "number", "minimum": 0, "maximum": 9999, "multipleOf": 0.01},
    "stock": {"type": "integer", "minimum": 0, "maximum": 100_000},
    "condition": {"enum": ["new", "used", "refurbished"]},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 20}, "minItems": 2, "maxItems": 4},
    "description": {"type": "string", "maxLength": 200},
}


def record(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


CATALOGUE = record({"products": {"type": "array", "items": record(PRODUCT), "minItems": 50}})


@dataclass(frozen=True)
class Row:
    work: str
    measured: str
    against: str
    ratio: float
    floor: float | None

    def __str__(self) -> str:
        cells = [self.work, self.measured, self.against, f"{self.ratio:.3f}x", "", ""]
        if self.floor is not None:
            cells[-2:] = f"{self.floor:g}x", "yes" if self.ratio >= self.floor else "**no**"
        return f"| {' | '.join(cells)} |"


def medians(label: str, run: Callable[[], Sequence[float]], repeats: int) -> list[float]:
    """Return the median of each figure that `run` gives, after a run to warm up."""
    run()
    figures = list(zip(*(run() for _ in range(repeats)), strict=True))
    for readings in figures:
        log(label, readings)
    return [statistics.median(readings) for readings in figures]


def decode_speed(port: int, route: str, bodies: Sequence[dict[str, Any]], tokens: int) -> float:
    """Return the tokens a second over all streams, from the first text of any to the end of the last.

    As in bench, a stream's first token only starts the clock. Unlike there, streams that start late count
    against the speed.
    """
    answers = stream_together(
        port, route, [body | {"max_tokens": tokens, "ignore_eos": True} for body in bodies]
    )
    counts = [answer.usage["completion_tokens"] for answer in answers]
    if min(counts) < tokens:
        raise SluiceError(f"an answer ended after {min(counts)} of {tokens} tokens; lower --new-tokens")
    start = min((answer.first_text for answer in answers if answer.first_text), default=None)
    end = max(answer.ended for answer in answers)
    if start is None or start == end:
        raise SluiceError("no text came before the end to start the clock; raise --new-tokens")
    return sum(count - 1 for count in counts) / (end - start)


def streaming_row(port: int, workload: Workload, baseline: float, repeats: int) -> Row:
    def run() -> list[float]:
        bodies = [{"prompt": [token]} for token in random.sample(range(256), workload.batch)]
        return [decode_speed(port, TEXT, bodies, workload.stream_tokens)]

    work = f"Streaming over HTTP, {streams(workload)}"
    (speed,) = medians(work, run, repeats)
    floor = STREAMING_FLOORS[workload.batch]
    return Row(work, f"{speed:,.1f} tok/s", f"`bench`, {baseline:,.1f} tok/s", speed / baseline, floor)


def schema_row(port: int, workload: Workload, repeats: int) -> Row:
    shape = {"type": "json_schema", "json_schema": {"name": "catalogue", "strict": True, "schema": CATALOGUE}}
    questions = [f"List the products of shop {shop} as JSON." for shop in range(workload.batch)]
    free = [{"messages": [{"role": "user", "content": question}]} for question in questions]
    bound = [body | {"response_format": shape} for body in free]

    def run() -> list[float]:
        return [decode_speed(port, CHAT, bodies, workload.stream_tokens) for bodies in (bound, free)]

    work = f"JSON schema, {streams(workload)}"
    speed, baseline = medians(work, run, repeats)
    return Row(
        work,
        f"{speed:,.1f} tok/s",
        f"no schema, {baseline:,.1f} tok/s",
        speed / baseline,
        SCHEMA_FLOORS.get(workload.batch),
    )


def repeat_row(port: int, work: str, prompts: Iterator[str | list[int]], repeats: int) -> Row:
    """Each run sends a new prompt twice, and waits for an answer of one token."""

    def run() -> list[float]:
        body = {"prompt": next(prompts), "max_tokens": 1, "ignore_eos": True}
        answers = [stream_together(port, TEXT, [body])[0] for _ in range(2)]
        return [1000 * (answer.ended - answer.sent) for answer in answers]

    first, again = medians(work, run, repeats)
    return Row(work, f"{again:,.1f} ms", f"the first time, {first:,.1f} ms", first / again, REPEAT_FLOOR)


def streams(workload: Workload) -> str:
    return "1 stream" if workload.batch == 1 else f"{workload.batch} streams"


def long_prompt(engine: sluice.Engine, tokens: int, number: int) -> list[int]:
    """Return plain words, after a number that keeps the prompt from sharing a prefix with another."""
    words = [word for word in __doc__.split() if word.isalpha()]
    return engine.encode(f"{number} {' '.join(random.choices(words, k=tokens))}")[:tokens]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add_model_flags(parser, SHAPE)
    add("--threads", type=int, help="CPU threads")
    add("--new-tokens", type=int, default=128, help="default %(default)s")
    add("--prompt-tokens", type=int, default=4096, help="default %(default)s")
    add("--repeats", type=int, default=REPEATS, help="default %(default)s")
    arguments = parser.parse_args()
    if min(arguments.new_tokens, arguments.prompt_tokens, arguments.repeats) < 1:
        parser.error("--new-tokens, --prompt-tokens and --repeats must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    model = arguments.model or random_file(SHAPE, arguments.models, arguments.vocabulary)
    repeats, length = arguments.repeats, arguments.prompt_tokens
    workloads = [Workload(new_tokens=arguments.new_tokens, batch=batch) for batch in STREAMING_FLOORS]
    settings = {"device": arguments.device} | ({"threads": arguments.threads} if arguments.threads else {})

    with sluice.Engine(model, **settings, **engine_sizes(workloads)) as engine:
        baselines = [bench(engine, workload, repeats).decode_tok_s or 0.0 for workload in workloads]
        prompts = [long_prompt(engine, length, number) for number in range(2 * (1 + repeats))]
        forms: dict[str, Sequence[str | list[int]]] = {
            "text": [engine.decode(prompt) for prompt in prompts[::2]],
            "token ids": prompts[1::2],
        }
        processor = engine.description

    with serving(
        [f"--{name}={value}" for name, value in {"model": model, "draft": "none", **settings}.items()]
    ) as port:
        rows = [streaming_row(port, *pair, repeats) for pair in zip(workloads, baselines, strict=True)]
        rows += [schema_row(port, workload, repeats) for workload in workloads]
        for form, examples in forms.items():
            work = f"First token of a repeated {length:,}-token prompt, as {form}"
            rows.append(repeat_row(port, work, iter(examples), repeats))
    print(f"{model.name} on {processor}; median of {repeats}.\n", HEADER, *rows, sep="\n")


if __name__ == "__main__":
    try:
        main()
    except SluiceError as error:
        sys.exit(f"error: {error}")
