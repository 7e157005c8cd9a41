"""`sluice bench`: prefill and decode speed, on random tokens unless there is a data set."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sluice.cli import report, terminal, tiers
from sluice.cli.bench.comparison import ComparisonOptions, Verdict, sweep_table
from sluice.cli.bench.dataset import DatasetOptions, bench_dataset
from sluice.cli.bench.machine_report import ReportOptions, bench_report
from sluice.cli.options import DraftedModelOptions, Json, Verbose, load_engine, refuse_given
from sluice.commands.bench.regression import parse_tolerance
from sluice.settings import DEFAULT_KEEP

if TYPE_CHECKING:
    from sluice import Engine
    from sluice.commands.bench.throughput import BenchResult, Workload


COUNTS = {"prompt_tokens": 512, "new_tokens": 128, "depth": 0, "batch": 1}
# The JSON reports these settings as they turned out, and the others as they were given.
OWN_FIELDS = ("quant", "device", "draft", "compress", "keep")
RANDOM_TOKENS = "Random tokens say nothing of what a draft gains: --dataset measures that."


def _count(*names: str, least: int, help: str) -> Any:
    return typer.Option(*names, min=least, metavar="N", help=help, show_default=False)


def bench(
    model: DraftedModelOptions,
    real: DatasetOptions,
    comparison: ComparisonOptions,
    reporting: ReportOptions,
    prompt_tokens: Annotated[
        int | None, _count("-p", "--prompt-tokens", least=0, help="Tokens to prefill (512).")
    ] = None,
    new_tokens: Annotated[
        int | None, _count("-n", "--new-tokens", least=0, help="Tokens to decode (128; 256 with --dataset).")
    ] = None,
    depth: Annotated[
        int | None, _count("-d", "--depth", least=0, help="Tokens already in the context (0).")
    ] = None,
    batch: Annotated[int | None, _count("--batch", least=1, help="Streams that run together (1).")] = None,
    repeats: Annotated[
        int | None, _count("-r", "--repeats", least=1, help="Runs to take the median of (3).")
    ] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure prefill and decode speed or what a draft gains, or check this machine and report on it."""
    flags: dict[str, object] = {"-p": prompt_tokens, "-d": depth, "--compress": model["compress"]}
    flags |= {f"--{name}": value for name, value in asdict(comparison).items()}
    dataset_flags = {"--limit": real.limit, "--temp": real.temperature, "--reasoning": real.reasoning}
    if not model.drafts:
        refuse_given(
            {"--draft-quant": model["draft_quant"], "--tree-budget": model["tree_budget"]}, "without --draft"
        )
    if reporting.report:
        flags |= {"-n": new_tokens, "--batch": batch, "--cache-tokens": model["cache_tokens"]}
        flags |= {
            "--dataset": real.dataset,
            "--draft": model.drafts or None,
            "--sparsity": model["sparsity"],
            "--lora": model["lora"] or None,
        }
        refuse_given(flags | dataset_flags, "with --report")
        bench_report(model, reporting, repeats, as_json)
        return
    refuse_given(
        {"--llama-cpp": reporting.llama_cpp, "--llama-flags": reporting.llama_flags}, "without --report"
    )
    if real.dataset is not None:
        refuse_given(flags | {"-r": repeats}, "with --dataset")
        bench_dataset(model, real, new_tokens, batch or 1, as_json, verbose)
        return
    refuse_given(dataset_flags, "without --dataset")
    baseline, tolerance = comparison.baseline(), parse_tolerance(comparison.tolerance)
    quants, is_sweep = comparison.quants(model["quant"], baseline)
    earlier = baseline.runs[0] if baseline else {}
    if model["model"] is None:
        model["model"] = earlier.get("model")
    given = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "depth": depth, "batch": batch}
    counts = {name: earlier.get(name, COUNTS[name]) if n is None else n for name, n in given.items()}
    workload = _workload(model, counts)
    counterparts = baseline.counterparts(quants, counts) if baseline else []

    runs, summaries = zip(*_measure(model, quants, workload, repeats, verbose), strict=True)
    if model.drafts:
        terminal.note(RANDOM_TOKENS)
    verdict = baseline and Verdict(baseline.name, list(zip(counterparts, runs, strict=True)), tolerance)
    if as_json:
        fields = {"model": model["model"], "sweep": runs} if is_sweep else runs[0]
        terminal.print_json(fields | ({"regression": verdict.fields()} if verdict else {}))
    else:
        print(_sweep_summary(runs, workload) if is_sweep else summaries[0])
        if verdict:
            print(f"\n{verdict.table()}")
    if verdict:
        verdict.enforce()


def _workload(model: DraftedModelOptions, counts: dict[str, int]) -> "Workload":
    from sluice.commands.bench.throughput import Workload

    keep = None
    if model["compress"] is not None and counts["prompt_tokens"] > (model["compress_above"] or 0):
        keep = DEFAULT_KEEP if model["keep"] is None else model["keep"]
    return Workload(**counts, keep=keep)


def _measure(
    model: DraftedModelOptions,
    quants: Sequence[str | None],
    workload: "Workload",
    repeats: int | None,
    verbose: bool,
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the JSON fields and the summary of each format, loading one engine at a time."""
    from sluice.checkpoint.recipes import find_recipe
    from sluice.commands.bench import throughput as tool
    from sluice.commands.preflight import rehearse
    from sluice.system import forget_peak_ram
    from sluice.system.processors import detect_cpu

    given = model.keywords()
    name, context = given.pop("model"), given.get("context")
    sizes: dict[str, Any] = tool.engine_sizes([workload], drafted=model.drafts)
    sizes["cache_tokens"] = "auto" if context == 0 else max(sizes["cache_tokens"], context or 0)
    if len(quants) > 1:
        for named in filter(None, quants):
            find_recipe(named)
        for quant in quants:
            rehearse(name, sizes | given | {"quant": quant})
    settings = {key: value for key, value in given.items() if key not in OWN_FIELDS}
    conditions = {"model": name, **asdict(workload), "settings": settings, "cpu": detect_cpu().model}
    for number, quant in enumerate(quants):
        if len(quants) > 1:
            terminal.note(f"Measuring {quant}, {number + 1} of {len(quants)}.")
        own_peak = number == 0 or forget_peak_ram()
        start = time.perf_counter()
        chosen: dict[str, Any] = sizes | given | {"quant": quant}
        with load_engine(name, **chosen) as engine:
            loading = {"load_s": time.perf_counter() - start}
            result = tool.bench(engine, workload, repeats or tool.REPEATS)
            fields = _fields(engine, result) | loading | ({} if own_peak else {"peak_ram_mb": None})
            yield fields | conditions | {"quant": quant}, _summary(engine, name, workload, result)
            if verbose:
                report.note_layer_times(engine)


def _fields(engine: "Engine", result: "BenchResult") -> dict[str, Any]:
    fields = asdict(result) | report.peak_memory_fields(engine) | tiers.weight_fields(engine.tiers())
    fields |= {name: getattr(engine.status(), name) for name in ("spilled_pages", "restored_pages")}
    phases = {"prefill_traffic": result.prefill_traffic, "decode_traffic": result.decode_traffic}
    fields |= {name: tiers.traffic_fields(traffic) for name, traffic in phases.items() if traffic}
    if traffic := result.decode_traffic or result.prefill_traffic:
        fields |= tiers.hit_rate_field(traffic.choices, engine.device)
    fields |= {"device": engine.device, "backend": engine.description}
    return fields | {"draft": engine.draft, "compress": engine.compress}


def _titles(workload: "Workload") -> dict[str, str]:
    """Return the title of each speed that is measured, by its JSON field."""
    phases = {"prefill": workload.prompt_tokens, "decode": workload.new_tokens}
    return {f"{phase}_tok_s": workload.title(decoding=phase == "decode") for phase, n in phases.items() if n}


def _sweep_summary(runs: Sequence[dict[str, Any]], workload: "Workload") -> str:
    labels = {"model": "Model", "backend": "Back end", "draft": "Draft"}
    shared = terminal.table({label: runs[0][key] for key, label in labels.items() if runs[0][key]})
    return f"{shared}\n\n{sweep_table(runs, _titles(workload))}"


def _summary(engine: "Engine", model: str, workload: "Workload", result: "BenchResult") -> str:
    titles = _titles(workload)
    rows = {"Model": model, "Back end": engine.description} | report.draft_row(engine)
    rows |= {"Adapter": engine.lora} if engine.lora else {}
    if workload.prompt_tokens:
        rows[titles["prefill_tok_s"]] = f"{result.prefill_tok_s:,.1f} tok/s"
        if result.kept_tokens is not None:
            rows["Kept"] = f"{result.kept_tokens:,} tokens, chosen by {engine.compress}"
        rows["First token"] = f"{result.ttft_s:.3f} s"
    if workload.new_tokens:
        rows[titles["decode_tok_s"]] = f"{result.decode_tok_s:,.1f} tok/s"
        rows["Step"] = f"{result.step_ms:,.3f} ms"
    rows |= report.spill_row(engine)
    rows |= {"Peak memory": report.peak_memory_summary(engine)} | tiers.weight_rows(engine.tiers())
    phases = {"In the timed prefills": result.prefill_traffic, "In the timed decodes": result.decode_traffic}
    return terminal.table(rows) + "".join(
        tiers.traffic_section(title, traffic) for title, traffic in phases.items() if traffic
    )
