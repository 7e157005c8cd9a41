#!/usr/bin/env python3
"""Measure the CPU's time from an image to the first token of the answer, beside llama.cpp.

    python benchmarks/images.py --llama-bin llama.cpp/build/bin

Both read the Q8_0 model that llama.cpp's converter writes. Sluice takes its BF16 mmproj, and llama.cpp the
best of three types. Each run has an image of its own, so no cache helps. Decoding and resizing it count, and
loading the models does not. Build llama.cpp's program with `cmake --build build --target llama-mtmd-cli`.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from embeddings import output_of
from PIL import Image, ImageDraw

import sluice
from sluice.catalog.names import pulled
from sluice.system import default_threads

FLOOR = 1.5
QUESTION = "What is in this picture?"
TYPES = ("bf16", "f16", "q8_0")
LOADED = b"For normal use cases"  # llama-mtmd-cli logs this between loading its models and reading the image.


def photograph(path: Path, width: int, height: int, seed: int) -> Path:
    chance, image = random.Random(seed), Image.new("RGB", (width, height), "white")
    for _ in range(50):
        centre, colour = (chance.randrange(width), chance.randrange(height)), chance.randrange(1 << 24)
        ImageDraw.Draw(image).circle(centre, chance.randint(1, width // 8 + 1), fill=colour)
    image.save(path, "JPEG")
    return path


def with_sluice(engine: sluice.Engine, image: Path) -> float:
    start = time.perf_counter()
    engine.generate(QUESTION, images=[image], max_tokens=1, temperature=0)
    return time.perf_counter() - start


def with_llama_cpp(program: Path, model: Path, mmproj: Path, threads: int, image: Path) -> float:
    """The program reports no such time, so it is taken between a line of its log and its first output."""
    files = "-m", model, "--mmproj", mmproj, "--image", image
    options = "-p", QUESTION, "-n", 1, "--temp", 0, "-t", threads, "-fa", "on", "-ub", 2048
    command = list(map(str, (program, *files, *options)))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        loaded, start = any(LOADED in line for line in process.stderr), time.perf_counter()
        while process.stdout.read(1) == b"\n":
            pass
        seconds, log = time.perf_counter() - start, process.communicate()[1]
    if process.returncode or not loaded:
        sys.exit(f"error: {' '.join(command)} failed:\n{log.decode(errors='replace')[-2000:]}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--llama-bin", type=Path, help="the folder with llama-mtmd-cli")
    parser.add_argument("--llama-source", type=Path, default=Path(sys.prefix, "llama.cpp"))
    given = parser.parse_args()
    folder = Path(given.model) if Path(given.model).is_dir() else pulled(given.model).path

    with tempfile.TemporaryDirectory() as scratch:

        def converted(name: str, type: str, *options: str) -> Path:
            converter, file = (
                given.llama_source / "convert_hf_to_gguf.py",
                Path(scratch, f"{name}-{type}.gguf"),
            )
            output_of(sys.executable, converter, folder, "--outtype", type, "--outfile", file, *options)
            return file

        model, (width, height) = converted("model", "q8_0"), given.size
        towers = {
            type: converted("mmproj", type, "--mmproj") for type in TYPES[: 3 if given.llama_bin else 1]
        }
        first, *images = (
            photograph(Path(scratch, f"{seed}.jpg"), width, height, seed) for seed in range(1 + given.repeats)
        )
        with sluice.Engine(
            model, mmproj=towers["bf16"], device="cpu", threads=given.threads, draft="none"
        ) as engine:
            print(f"An image of {width} by {height}; {engine.description}")
            print(f"Sluice's first image, which loads the tower, took {with_sluice(engine, first):.2f} s.\n")
            runs: dict[str, Callable[[Path], float]] = {"Sluice": partial(with_sluice, engine)}
            for type in TYPES if given.llama_bin else ():
                files = given.llama_bin / "llama-mtmd-cli", model, towers[type]
                runs[f"llama.cpp, {type.upper()} tower"] = partial(with_llama_cpp, *files, given.threads)
            rounds = [{name: run(image) for name, run in runs.items()} for image in images]

    seconds = {name: statistics.median(each[name] for each in rounds) for name in runs}
    for name, taken in seconds.items():
        print(f"{name:24}{taken:8.2f} s")
    if own := [taken for name, taken in seconds.items() if name != "Sluice"]:
        print(f"{min(own) / seconds['Sluice']:.2f} times as soon as llama.cpp; the floor is {FLOOR}.")
    else:
        print("llama.cpp was not measured.")


if __name__ == "__main__":
    main()
