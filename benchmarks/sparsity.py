#!/usr/bin/env python3
"""Measure what --sparsity gains and loses.

`block` times one feed-forward block, dense and sparse, with random weights and the predictor that a model
would get. Blocks are taken in turn from more than any cache holds. `curve` times a real model at several
sparsities and, given --text, measures its perplexity.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial

import torch
from random_blocks import random_blocks

from sluice import Engine
from sluice.commands.bench.throughput import Workload, bench
from sluice.commands.evaluate.perplexity import perplexity
from sluice.components import create_backend
from sluice.kernels.operands import Limits, Norm
from sluice.kernels.sparse import Neurons, Predictor
from sluice.layers.sparse_shapes import GUESS_FORMAT, SUMMARY_FORMAT, by_neuron, predictor_rank
from sluice.quant.formats import BF16, FORMATS, Format
from sluice.quant.weight import Weight
from sluice.settings import check_settings
from sluice.sparsity.setup import kept_neurons
from sluice.util.text_files import file_text

ROTATED_BYTES = 800 << 20
MAX_BLOCKS = 400
WINDOW = 512


def random_weight(format: Format, rows: int, columns: int) -> Weight:
    if format == BF16:
        blocks = (torch.randn(rows, columns) * columns**-0.5).bfloat16().view(torch.uint8)
    else:
        blocks = random_blocks(format.name, rows * columns // format.block_size, columns**-0.5)
    return Weight.from_blocks(format, blocks.view(rows, -1))


def median_seconds(runs: Mapping[float, Callable[[], object]], repeats: int) -> dict[float, float]:
    """Return each run's median time. The runs take turns, so that a disturbance meets them all."""
    seconds: dict[float, list[float]] = {name: [] for name in runs}
    for _ in range(1 + repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def block(arguments: argparse.Namespace) -> None:
    hidden, width, format = arguments.hidden, arguments.width, FORMATS[arguments.format]
    settings = check_settings({"device": arguments.device, "threads": arguments.threads})
    with closing(create_backend(settings)) as ops:
        gate, down = random_weight(format, width, hidden), random_weight(format, hidden, width)
        rank, count = (
            predictor_rank(gate, gate, down),
            min(MAX_BLOCKS, ROTATED_BYTES // (3 * gate.nbytes) + 1),
        )
        transposed = random_weight(by_neuron(down, ops.neuron_formats).format, width, hidden)
        guess = random_weight(GUESS_FORMAT, width, rank)
        predictor = random_weight(SUMMARY_FORMAT, rank, hidden), guess, guess
        size = sum(map(ops.matrix_bytes, (gate, gate, down, *predictor)))
        size += 2 * ops.stack_bytes(gate) + ops.neuron_bytes(transposed)
        limits = Limits(
            rows=max(64, *arguments.tokens),
            outputs=1,
            context=64,
            width=2 * max(width, hidden),
            matrix_elements=2 * width * hidden,
            heads=1,
            head_size=64,
            vocabulary=1,
            hidden_size=hidden,
            weight_bytes=count * size,
            sparse_width=width,
        )
        ops.reserve(limits)
        norm, floors = Norm(torch.ones(hidden).to(ops.device), 1e-5), torch.zeros(width).to(ops.device)
        dense = [list(map(ops.load_matrix, (gate, gate, down))) for _ in range(count)]
        sparse = [
            (
                Predictor(*map(ops.load_matrix, predictor), floors),  # type: ignore[call-arg, arg-type]
                ops.load_stack(gate),
                ops.load_stack(gate),
                ops.load_neurons(transposed),
            )
            for _ in range(count)
        ]
        print(f"{ops.description}: {count} blocks of {hidden} x {width} in {format.name}, random weights")
        share = sum(weight.nbytes for weight in predictor) / (3 * gate.nbytes)
        print(f"down in {transposed.format.name}; a predictor of rank {rank}, {share:.1%} of the bytes")

        def record(x: torch.Tensor, sparsity: float) -> None:
            empty = partial(torch.empty, len(x), dtype=ops.activation_dtype, device=ops.device)
            kept = kept_neurons(check_settings({"sparsity": sparsity}).sparsity)
            summary, gated = empty(rank), empty(width)
            for (first, second, last), parts in zip(dense, sparse, strict=True):
                if kept:
                    ops.sparse_mlp(x, Neurons(norm, *parts, kept), summary, gated, x)
                else:
                    ops.gated_linear(x, first, second, gated, norm=norm)
                    ops.linear(gated, (last,), x, accumulate=True)

        replays = 20 if ops.asynchronous else 1  # Many replays hide the wait for the card.

        def replay(recording: Callable[[], None]) -> None:
            for _ in range(replays):
                recording()
            ops.fence()()

        for tokens in arguments.tokens:
            x = torch.randn(tokens, hidden).to(ops.device)
            shares = [0.0, *arguments.sparsity]
            runs = {share: partial(replay, ops.record(partial(record, x, share))) for share in shares}
            seconds = median_seconds(runs, arguments.repeats)
            for share, each in seconds.items():
                micros, ratio = each / replays / count * 1e6, seconds[0] / each
                print(f"{tokens:4} tokens, sparsity {share:5.3f}: {micros:10.1f} us a block, {ratio:.2f}x")


def curve(arguments: argparse.Namespace) -> None:
    settings = {name: getattr(arguments, name) for name in ("quant", "calib_data", "device", "threads")}
    print(
        "| Sparsity | Perplexity | Captured | Recall | Decode, tok/s | Prompt, tok/s |\n" + "|---" * 6 + "|"
    )
    for share in [0.0, *arguments.sparsity]:
        with Engine(arguments.model, sparsity=share, context=WINDOW, draft="none", **settings) as engine:
            cells = [f"{share:g}", "", "", "", "", ""]
            if arguments.text:
                cells[1] = f"{perplexity(engine, file_text(arguments.text)).perplexity:.2f}"
            if profile := engine.sparsity:
                cells[2] = f"{statistics.fmean(layer.captured for layer in profile.layers):.1%}"
                cells[3] = f"{statistics.fmean(layer.recall for layer in profile.layers):.1%}"
            if arguments.repeats:
                result = bench(engine, Workload(prompt_tokens=128, new_tokens=32), arguments.repeats)
                cells[4:] = f"{result.decode_tok_s:.1f}", f"{result.prefill_tok_s:.0f}"
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    of_block, of_curve = commands.add_parser("block"), commands.add_parser("curve")
    for command, run, shares, repeats in (
        (of_block, block, [0.5], 15),
        (of_curve, curve, [0.125, 0.25, 0.5, 0.75], 3),
    ):
        command.set_defaults(run=run)
        command.add_argument("--sparsity", type=float, nargs="+", default=shares)
        command.add_argument("--repeats", type=int, default=repeats)
        command.add_argument("--device")
        command.add_argument("--threads", type=int)
    of_block.add_argument("--hidden", type=int, default=4096)
    of_block.add_argument("--width", type=int, default=14336)
    blocked = [name for name, format in FORMATS.items() if format.block_size > 1]
    of_block.add_argument("--format", type=str.upper, choices=[BF16.name, *blocked], default="Q4_K")
    of_block.add_argument("--tokens", type=int, nargs="+", default=[1])
    of_curve.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    of_curve.add_argument("-q", "--quant")
    of_curve.add_argument("--calib-data", required=True)
    of_curve.add_argument("--text", help="to score, in windows of 512 tokens")
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
