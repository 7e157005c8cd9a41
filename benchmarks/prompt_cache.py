#!/usr/bin/env python3
"""Measure how much sooner a prompt is answered from the prompt cache on disk than by reading it.

    python benchmarks/prompt_cache.py ibm-granite/granite-3.1-1b-a400m-instruct --device cpu
    python benchmarks/prompt_cache.py qwen3.5-9b --folder /mnt/nvme

Each figure is from a new engine, and loading is not counted. For the rows that say "drive", the system is
first told to drop its cached pages of the files. A shape's file is written with random weights.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from model_files import QUANTS, random_file

import sluice
from sluice.errors import SluiceError
from sluice.kernels.step import PAGE_TOKENS

FLOOR = 20  # Resuming 16,000 tokens on the CPU must be this many times as fast as reading them.


class Run(NamedTuple):
    first_token_s: float
    close_s: float
    cached_tokens: int


def answer(model: str | Path, prompt: list[int], settings: dict[str, Any]) -> Run:
    with sluice.Engine(model, draft="none", **settings) as engine:
        generation = engine.stream(prompt, max_tokens=1, temperature=0, ignore_eos=True)
        generation.wait()
        start = time.perf_counter()
    return Run(generation.ttft_s or 0.0, time.perf_counter() - start, generation.cached_tokens)


def forget_pages(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read_seconds(files: Sequence[Path]) -> float:
    forget_pages(files)
    start = time.perf_counter()
    for path in files:
        path.read_bytes()
    return time.perf_counter() - start


def measure(
    model: str | Path, prompt: list[int], settings: dict[str, Any], folder: Path, repeats: int
) -> None:
    """The prompt that is timed is the saved one and a token more, as a conversation's next turn would be."""
    caching, longer = settings | {"prompt_cache": folder, "prompt_cache_size": "1T"}, [*prompt, 0]
    plain, saving = answer(model, longer, settings), answer(model, prompt, caching)
    files = list(folder.rglob("*.kv"))
    megabytes = sum(file.stat().st_size for file in files) / 1e6

    def resume(from_drive: bool) -> float:
        if from_drive:
            forget_pages(files)
        run = answer(model, longer, caching)
        if run.cached_tokens < len(prompt):
            raise SluiceError(f"only {run.cached_tokens} of {len(prompt)} tokens were resumed")
        return run.first_token_s

    rows = {"Read, without the cache": plain.first_token_s, "Read, while saving": saving.first_token_s}
    for name, from_drive in (("Resumed from the system's cache", False), ("Resumed from the drive", True)):
        rows[name] = statistics.median(resume(from_drive) for _ in range(repeats))
    print(f"| {len(prompt):,} tokens | First token, s | Times as fast (floor {FLOOR}) |\n|---|---|---|")
    for name, seconds in rows.items():
        print(f"| {name} | {seconds:.3f} | {plain.first_token_s / seconds:.1f} |")
    print(f"\nThe files take {megabytes:,.0f} MB. Just reading them takes {plain_read_seconds(files):.3f} s.")
    print(f"Closing at once takes {saving.close_s:.3f} s, and {plain.close_s:.3f} s without the cache.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", help=f"a model's path or hub name, or one of {', '.join(QUANTS)}")
    add("--models", type=Path, default="build/models", metavar="DIR", help="default %(default)s")
    add(
        "--folder",
        type=Path,
        default="build",
        metavar="DIR",
        help="on the drive to test; default %(default)s",
    )
    add("--tokens", type=int, default=16_000, help="default %(default)s")
    add("--repeats", type=int, default=3, help="of each resumption; default %(default)s")
    for name in (names := ("device", "threads", "quant", "kv_quant")):
        add(f"--{name.replace('_', '-')}", type=int if name == "threads" else str, help="as for sluice serve")
    arguments = parser.parse_args()
    model = random_file(arguments.model, arguments.models) if arguments.model in QUANTS else arguments.model
    settings = {name: vars(arguments)[name] for name in names} | {"context": arguments.tokens + PAGE_TOKENS}
    prompt = random.Random(0).choices(range(256), k=arguments.tokens)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        measure(model, prompt, settings, Path(folder), arguments.repeats)


if __name__ == "__main__":
    try:
        main()
    except SluiceError as error:
        sys.exit(f"error: {error}")
