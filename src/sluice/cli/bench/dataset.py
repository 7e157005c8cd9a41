"""`sluice bench --dataset`: decode speed on real prompts, without a draft and with it."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from sluice.cli import terminal
from sluice.cli.options import DraftedModelOptions, load_engine, panel
from sluice.util.options import option

if TYPE_CHECKING:
    from sluice.commands.bench.speedup import Comparison, Task

NEW_TOKENS = 256
PANEL = "Real prompts"


@dataclass(frozen=True)
class DatasetOptions:
    dataset: str | None = option(PANEL, "NAME", "humaneval, math500 or a file: measure what --draft gains.")
    limit: Annotated[
        int | None, panel(PANEL)("--limit", metavar="N", min=1, help="Take the first N prompts (all).")
    ] = None
    temperature: float | None = option(PANEL, "X", "Sample the answers (0, greedy).", alias="--temp")
    reasoning: bool | None = option(PANEL, None, "Switch reasoning (off).")


def bench_dataset(
    model: DraftedModelOptions,
    options: DatasetOptions,
    new_tokens: int | None,
    batch: int,
    as_json: bool,
    verbose: bool,
) -> None:
    from sluice.commands.bench.datasets import load_dataset

    settings = model.keywords()
    if not model.drafts:
        settings.pop("draft", None)
    name, dataset = settings.pop("model"), str(options.dataset)
    conversations = load_dataset(dataset)[: options.limit]

    from sluice.commands.bench.speedup import Task, compare

    new_tokens = NEW_TOKENS if new_tokens is None else new_tokens
    task = Task(conversations, new_tokens, batch, options.temperature or 0.0, bool(options.reasoning))
    result = compare(task, name, settings, partial(load_engine, timed=verbose))
    rows = {"Model": name, "Back end": result.plain.description} | _rows(dataset, task, result)
    terminal.print_result({"model": name, "dataset": dataset} | _fields(task, result), rows, as_json)


def _fields(task: "Task", result: "Comparison") -> dict[str, Any]:
    plain, drafted = result.plain, result.speculative
    return {
        "prompts": len(task.conversations),
        "new_tokens": task.new_tokens,
        "batch": task.batch,
        "temperature": task.temperature,
        "reasoning": task.reasoning,
        "device": plain.device,
        "draft": drafted and drafted.draft,
        "plain_tokens": plain.tokens,
        "plain_tok_s": plain.tok_s,
        "speculative_tokens": drafted and drafted.tokens,
        "speculative_tok_s": drafted and drafted.tok_s,
        "speedup": result.speedup,
        "tokens_per_step": drafted and drafted.tokens_per_step,
        "identical": result.identical,
    }


def _rows(dataset: str, task: "Task", result: "Comparison") -> dict[str, str]:
    plain, drafted, count = result.plain, result.speculative, len(task.conversations)
    manner = f"temperature {task.temperature:g}" if task.temperature else "greedy"
    manner += ", reasoning" * task.reasoning + f", {task.batch} streams" * (task.batch > 1)
    rows = {
        "Prompts": f"{count:,} of {dataset}, up to {task.new_tokens:,} new tokens, {manner}",
        "Plain": f"{plain.tok_s:,.1f} tok/s over {plain.tokens:,} tokens",
    }
    if drafted is None:
        return rows
    return rows | {
        "Speculative": f"{drafted.tok_s:,.1f} tok/s over {drafted.tokens:,} tokens",
        "Draft": str(drafted.draft),
        "Speed-up": f"{result.speedup:.2f}x",
        "Tokens per step": f"{drafted.tokens_per_step:.2f}",
        "Identical answers": f"{result.identical:,} of {count:,}",
    }
