"""`sluice train-draft`: trains a DFlash draft for a model that has none."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from sluice.cli import terminal
from sluice.cli.options import Device, Json, Threads, Verbose, panel, setting_flag
from sluice.commands.train.recipe import PANEL, Recipe

if TYPE_CHECKING:
    from sluice.commands.train.run import Summary

SHOWN_DEPTHS = 8
_flag = panel(PANEL)


def train_draft(
    *,
    model: Annotated[str, setting_flag("model", help="The model to draft for.")],
    output: Annotated[
        str, _flag("-o", "--output", metavar="FOLDER", help="A new or empty folder, or one to resume.")
    ],
    prompts: Annotated[
        str | None,
        _flag("--prompts", metavar="FILE", help="JSONL, or one prompt a line (built-in ones, mostly code)."),
    ] = None,
    recipe: Recipe,
    quant: Annotated[str | None, setting_flag("quant")] = None,
    context: Annotated[
        str | None, setting_flag("context", help="Tokens of a prompt and its answer (1024).")
    ] = None,
    device: Device = None,
    threads: Threads = None,
    kv_quant: Annotated[str | None, setting_flag("kv_quant")] = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Train a draft on a model's own answers, for --draft. Run it again to resume."""

    from sluice.commands.train.run import train

    summary = train(
        model,
        output,
        recipe,
        prompts=None if prompts is None else Path(prompts),
        note=terminal.note,
        quant=quant,
        context=context,
        device=device,
        threads=threads,
        kv_quant=kv_quant,
    )
    terminal.print_result(asdict(summary), _rows(summary), as_json)


def _rows(summary: "Summary") -> dict[str, str]:
    rows = {
        "Draft": f"{summary.folder}, {summary.parameters:,} parameters",
        "Answers": f"{summary.answers:,} of {summary.answer_tokens:,} tokens in all",
        "Training": f"{summary.steps:,} steps, loss {summary.loss:.3f}",
    }
    if summary.held_out_loss is not None:
        shares = " ".join(f"{share:.0%}" for share in summary.accuracy_by_depth[:SHOWN_DEPTHS])
        rows["Held out"] = f"loss {summary.held_out_loss:.3f}, right by depth {shares}"
    return rows | {"Time": ", ".join(f"{phase} {spent:,.0f} s" for phase, spent in summary.seconds.items())}
