#!/usr/bin/env python3
"""Show where a workload's GPU time goes, kernel by kernel.

Kernels overlap, so each is charged the time from the end of the one before it to its own end. The charges
then add up to the whole, and gaps are charged to what follows them.
"""

import argparse
import itertools
import json
import tempfile
from collections import defaultdict
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

import sluice
from sluice.commands.bench.throughput import Benchmark, Workload, engine_sizes

NAME_WIDTH = 40
GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


def charges(trace: Path) -> dict[str, list[float]]:
    """Microseconds for each run of a kernel, by its name, its grid and the kernel before it."""
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("cat") in GPU_WORK]
    events.sort(key=lambda event: event["ts"] + event["dur"])
    charged = defaultdict(list)
    for before, event in itertools.pairwise(events):
        grid = event["args"].get("grid", "")
        label = f"{event['name'][:NAME_WIDTH]} {grid} after {before['name'][:NAME_WIDTH]}"
        charged[label].append(event["ts"] + event["dur"] - before["ts"] - before["dur"])
    return charged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-p", type=int, default=0, metavar="PROMPT_TOKENS", help="profile prefill instead")
    parser.add_argument("-n", type=int, default=32, metavar="NEW_TOKENS")
    parser.add_argument("-d", type=int, default=0, metavar="DEPTH")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--draft")
    parser.add_argument("--tree-budget", type=int)
    arguments = parser.parse_args()

    workload = Workload(arguments.p, 0 if arguments.p else arguments.n, arguments.d, arguments.batch)
    draft = {"draft": arguments.draft, "tree_budget": arguments.tree_budget}
    sizes = engine_sizes([workload], drafted=bool(arguments.draft))
    with (
        sluice.Engine(arguments.model, device="cuda", **draft | sizes) as engine,
        tempfile.TemporaryDirectory() as folder,
    ):
        benchmark, trace = Benchmark(engine, workload), Path(folder) / "trace.json"
        benchmark.warm_up()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            benchmark.prefill() if arguments.p else benchmark.decode()
        profiler.export_chrome_trace(str(trace))
        charged = charges(trace)

    total = sum(map(sum, charged.values()))
    print(" share   runs  mean µs  kernel")
    for label, times in sorted(charged.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(times) / total:6.1%} {len(times):6} {sum(times) / len(times):8.1f}  {label}")


if __name__ == "__main__":
    main()
