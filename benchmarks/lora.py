#!/usr/bin/env python3
"""Measure the share of a model's speed that it keeps with a LoRA adapter.

    python benchmarks/lora.py --device cpu
    python benchmarks/lora.py Llama-3.1-8B-Q4_K_M.gguf --rank 64

Without a model it measures SmolLM2-135M in Q8_0, where an adapter is large beside the weights. The adapter is
random, and is on every matrix of attention, DeltaNet and the dense feed-forward blocks. Both engines are
loaded at once and take turns, and each figure is the median of the repeats.
"""

import argparse
import re
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import gguf
import torch
from formats import print_row

import sluice
from sluice.checkpoint import open_checkpoint
from sluice.commands.bench.throughput import Workload, bench, engine_sizes
from sluice.errors import SluiceError
from sluice.lora.fitting import FIXED
from sluice.models import FAMILIES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS = ("Model", "Rank", "Work", "Base tok/s", "Tok/s", "Share", "Range")
DEVIATION = 0.01


def write_adapter(model: str, rank: int, path: Path) -> None:
    with closing(open_checkpoint(model)) as checkpoint:
        config = checkpoint.config
    writer = gguf.GGUFWriter(path, FAMILIES[config.architecture].gguf_name)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    generator = torch.Generator().manual_seed(0)
    for name, shape in config.tensors().items():
        if len(shape) == 2 and not re.search("|".join(FIXED.values()), name):
            for half, size in (("a", (rank, shape[1])), ("b", (shape[0], rank))):
                values = torch.randn(size, generator=generator) * DEVIATION
                writer.add_tensor(f"{name}.lora_{half}", values.half().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rows(model: str, arguments: argparse.Namespace) -> list[list[str]]:
    workload = Workload(arguments.prompt_tokens, arguments.new_tokens)
    settings = {"device": arguments.device, "threads": arguments.threads, **engine_sizes([workload])}
    settings["quant"] = arguments.quant or (None if arguments.models else "q8_0")
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(model, arguments.rank, path := Path(folder, "adapter.gguf"))
        with sluice.Engine(model, **settings) as base, sluice.Engine(model, lora=path, **settings) as tuned:
            print(f"{model}: {base.description}", file=sys.stderr)
            runs = [[bench(each, workload, 1) for each in (base, tuned)] for _ in range(arguments.repeats)]
    table = []
    for phase in ("decode", "prefill"):
        speeds = [[getattr(result, f"{phase}_tok_s") for result in run] for run in runs]
        shares = [adapted / plain for plain, adapted in speeds]
        medians = [f"{statistics.median(each):,.0f}" for each in zip(*speeds, strict=True)]
        names = model.rpartition("/")[2], str(arguments.rank), workload.title(decoding=phase == "decode")
        spread = f"{min(shares):.0%} to {max(shares):.0%}"
        table.append([*names, *medians, f"{statistics.median(shares):.0%}", spread])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("-q", "--quant", help="quantize while loading")
    parser.add_argument("--device", choices=("cpu", "cuda"))
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rank", type=int, default=16, help="the adapter's rank (16)")
    parser.add_argument("-p", "--prompt-tokens", type=int, default=300, help="tokens to prefill (300)")
    parser.add_argument("-n", "--new-tokens", type=int, default=64, help="tokens to decode (64)")
    parser.add_argument("--repeats", type=int, default=7, help="turns of each engine (7)")
    arguments = parser.parse_args()
    if min(arguments.rank, arguments.prompt_tokens, arguments.new_tokens, arguments.repeats) < 1:
        parser.error("--rank, -p, -n and --repeats must be at least 1")
    try:
        table = [row for model in arguments.models or [MODEL] for row in rows(model, arguments)]
    except SluiceError as error:
        sys.exit(f"error: {error}")
    for row in (COLUMNS, ["---"] * len(COLUMNS), *table):
        print_row(row)


if __name__ == "__main__":
    main()
