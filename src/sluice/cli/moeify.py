"""`sluice moeify`: converts a dense model to an MoE model."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

from sluice.cli import terminal
from sluice.cli.options import Device, Json, Model, OutputQuant, Threads, Verbose, panel
from sluice.util.options import option
from sluice.util.units import MIB

if TYPE_CHECKING:
    from sluice.commands.moeify.run import Summary

OUTPUT, EXPERTS, TEXTS = "Output", "Experts", "Texts"


@dataclass(frozen=True)
class MoeifyOptions:
    """The fields are named as the keywords of `run.moeify` are."""

    num_experts: int = option(EXPERTS, "N", "Experts to cut each feed-forward block into (16).", default=16)
    top_k: int | None = option(EXPERTS, "K", "Experts that a token runs; N loses nothing (3/4 of N).")
    method: str = option(
        EXPERTS, "NAME", "To group neurons: random, cluster or svd (cluster).", default="cluster"
    )
    seed: int = option(EXPERTS, "N", "Of the groups and any written text (0).", default=0)
    calib_data: str | None = option(TEXTS, "FILE", "Text to fit the routers on (the model writes its own).")
    calib_tokens: int | None = option(TEXTS, "N", "The most tokens of it to use (16384).")
    eval_data: str | None = option(TEXTS, "FILE", "Text to score (the end of the other, then not fitted on).")
    quant: OutputQuant = None
    force: bool = option(OUTPUT, None, "Replace a converted model that is there.", default=False)
    device: Device = None
    threads: Threads = None


def moeify(
    model: Model,
    output: Annotated[str, panel(OUTPUT)("-o", "--output", metavar="FOLDER", help="A new or empty folder.")],
    options: MoeifyOptions,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Cut a dense model's feed-forward blocks into routed experts. Lossy unless K is N."""
    from sluice.commands.moeify import run

    summary = run.moeify(model, output, **asdict(options), note=terminal.note)
    terminal.print_result(asdict(summary), _rows(summary), as_json)


def _rows(summary: "Summary") -> dict[str, str]:
    shared = f", {summary.shared_experts} of them always" if summary.shared_experts else ""
    return {
        "Output": f"{summary.output}, {summary.bytes / MIB:,.1f} MiB",
        "Experts": f"{summary.num_experts} of {summary.expert_width:,} neurons, by {summary.method}",
        "A token runs": f"{summary.top_k}{shared}: {summary.active_share:.0%} of the dense model's weights",
        "Fitted on": f"{summary.fitted_tokens:,} tokens of {summary.fitted_on}",
        "Scored on": f"{summary.scored_tokens:,} tokens of {summary.scored_on}",
        "Perplexity before": f"{summary.perplexity_before:,.4f}",
        "Perplexity after": f"{summary.perplexity_after:,.4f}",
    }
