"""`sluice bench`: prefill and decode speed, on random tokens unless there is a data set."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sluice.cli import report, terminal, tiers
from sluice.cli.bench_dataset import DatasetOptions, bench_dataset
from sluice.cli.options import DraftedModelOptions, Json, Verbose, refuse_given

if TYPE_CHECKING:
    from sluice import Engine
    from sluice.tools.bench import BenchResult, Workload


PROMPT_TOKENS, NEW_TOKENS = 512, 128
RANDOM_TOKENS = "Random tokens say nothing of what a draft gains: --dataset measures that."


def _count(*names: str, least: int, help: str) -> Any:
    return typer.Option(*names, min=least, metavar="N", help=help, show_default=False)


def bench(
    model: DraftedModelOptions,
    real: DatasetOptions,
    prompt_tokens: Annotated[
        int | None, _count("-p", "--prompt-tokens", least=0, help="Tokens to prefill (512).")
    ] = None,
    new_tokens: Annotated[
        int | None, _count("-n", "--new-tokens", least=0, help="Tokens to decode (128; 256 with --dataset).")
    ] = None,
    depth: Annotated[
        int | None, _count("-d", "--depth", least=0, help="Tokens already in the context (0).")
    ] = None,
    batch: Annotated[int, _count("--batch", least=1, help="Streams that run together (1).")] = 1,
    repeats: Annotated[
        int | None, _count("-r", "--repeats", least=1, help="Runs to take the median of (3).")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure prefill and decode speed on random tokens, or what a draft gains on real prompts."""
    if real.dataset is not None:
        refuse_given(
            {"-p": prompt_tokens, "-d": depth, "-r": repeats, "--compress": model.compress}, "with --dataset"
        )
        bench_dataset(model, real, new_tokens, batch, as_json, verbose)
        return
    refuse_given(
        {"--limit": real.limit, "--temp": real.temperature, "--reasoning": real.reasoning},
        "without --dataset",
    )

    from sluice.engine.compression import DEFAULT_KEEP
    from sluice.tools import bench as tool

    prompt_tokens = PROMPT_TOKENS if prompt_tokens is None else prompt_tokens
    keep = None
    if model.compress is not None and prompt_tokens > (model.compress_above or 0):
        keep = DEFAULT_KEEP if model.keep is None else model.keep
    new_tokens = NEW_TOKENS if new_tokens is None else new_tokens
    workload = tool.Workload(prompt_tokens, new_tokens, depth or 0, batch, keep)
    sizes = tool.engine_sizes([workload], drafted=bool(model.draft))
    sizes["cache_tokens"] = max(sizes["cache_tokens"], model.context or 0)
    with model.load(**sizes) as engine:
        result = tool.bench(engine, workload, repeats or tool.REPEATS)
        if as_json:
            terminal.print_json(_fields(engine, result) | {"model": model.model, **asdict(workload)})
        else:
            print(_summary(engine, str(model.model), workload, result))
        if engine.draft:
            terminal.note(RANDOM_TOKENS)
        if verbose:
            report.note_layer_times(engine)


def _fields(engine: "Engine", result: "BenchResult") -> dict[str, Any]:
    fields = asdict(result) | report.peak_memory_fields(engine) | tiers.weight_fields(engine.tiers())
    fields |= {name: getattr(engine.status(), name) for name in ("spilled_pages", "restored_pages")}
    phases = {"prefill_traffic": result.prefill_traffic, "decode_traffic": result.decode_traffic}
    fields |= {name: tiers.traffic_fields(traffic) for name, traffic in phases.items() if traffic}
    if traffic := result.decode_traffic or result.prefill_traffic:
        fields |= tiers.hit_rate_field(traffic.choices, engine.device)
    return fields | {"device": engine.device, "draft": engine.draft, "compress": engine.compress}


def _summary(engine: "Engine", model: str, workload: "Workload", result: "BenchResult") -> str:
    depth, batch = workload.depth, workload.batch
    manner = (f" at depth {depth:,}" if depth else "") + (f", {batch} streams" if batch > 1 else "")
    rows = {"Model": model, "Back end": engine.description} | report.draft_row(engine)
    if workload.prompt_tokens:
        rows[f"Prefill {workload.prompt_tokens:,}{manner}"] = f"{result.prefill_tok_s:,.1f} tok/s"
        if result.kept_tokens is not None:
            rows["Kept"] = f"{result.kept_tokens:,} tokens, chosen by {engine.compress}"
        rows["First token"] = f"{result.ttft_s:.3f} s"
    if workload.new_tokens:
        rows[f"Decode {workload.new_tokens:,}{manner}"] = f"{result.decode_tok_s:,.1f} tok/s"
        rows["Step"] = f"{result.step_ms:,.3f} ms"
    rows |= report.spill_row(engine)
    rows |= {"Peak memory": report.peak_memory_summary(engine)} | tiers.weight_rows(engine.tiers())
    phases = {"In the timed prefills": result.prefill_traffic, "In the timed decodes": result.decode_traffic}
    return terminal.table(rows) + "".join(
        tiers.traffic_section(title, traffic) for title, traffic in phases.items() if traffic
    )
