"""`sluice bench`: prefill and decode speed."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from sluice.cli import report, terminal
from sluice.cli.options import Json, ModelOptions, Verbose


def _count(*names: str, least: int, help: str) -> Any:
    return typer.Option(*names, min=least, metavar="N", help=help)


def bench(
    model: ModelOptions,
    prompt_tokens: Annotated[int, _count("-p", "--prompt-tokens", least=0, help="Tokens to prefill.")] = 512,
    new_tokens: Annotated[int, _count("-n", "--new-tokens", least=0, help="Tokens to decode.")] = 128,
    depth: Annotated[int, _count("-d", "--depth", least=0, help="Tokens already in the context.")] = 0,
    batch: Annotated[int, _count("--batch", least=1, help="Streams that run together.")] = 1,
    repeats: Annotated[int, _count("-r", "--repeats", least=1, help="Runs to take the median of.")] = 3,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure prefill and decode speed on random tokens."""
    from sluice.tools import bench as tool

    workload = tool.Workload(prompt_tokens, new_tokens, depth, batch)
    sizes = tool.engine_sizes([workload])
    sizes["cache_tokens"] = max(sizes["cache_tokens"], model.context or 0)
    with model.load(**sizes) as engine:
        result = tool.bench(engine, workload, repeats)
        if as_json:
            setting = {"model": model.model, "device": engine.device, **asdict(workload)}
            terminal.print_json(asdict(result) | report.peak_memory_fields(engine) | setting)
        else:
            manner = (f" at depth {depth:,}" if depth else "") + (f", {batch} streams" if batch > 1 else "")
            rows = {"Model": str(model.model), "Back end": engine.description}
            if prompt_tokens:
                rows[f"Prefill {prompt_tokens:,}{manner}"] = f"{result.prefill_tok_s:,.1f} tok/s"
                rows["First token"] = f"{result.ttft_s:.3f} s"
            if new_tokens:
                rows[f"Decode {new_tokens:,}{manner}"] = f"{result.decode_tok_s:,.1f} tok/s"
            print(terminal.table(rows | {"Peak memory": report.peak_memory_summary(engine)}))
        if verbose:
            report.note_layer_times(engine)
