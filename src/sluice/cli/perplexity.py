"""`sluice perplexity`: how well a model predicts a text, and how far from another model."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sluice.cli import report, terminal
from sluice.cli.options import Json, ModelOptions, Verbose, load_engine
from sluice.cli.text_input import read_text, source_name
from sluice.errors import InputError

if TYPE_CHECKING:
    from sluice.commands.evaluate.perplexity import Perplexity


def perplexity(
    file: Annotated[str, typer.Argument(metavar="FILE", help='A text file, or "-" for standard input.')],
    model: ModelOptions,
    base: Annotated[
        str | None,
        typer.Option("--base", metavar="MODEL", help="Add the KL divergence from this model, run as it is."),
    ] = None,
    second_half: Annotated[
        bool,
        typer.Option("--second-half", help="Score only each window's second half, as llama-perplexity does."),
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure perplexity on a text, in windows of -c tokens (8192, or the model's limit)."""
    if not (text := read_text(file)) or text.isspace():
        raise InputError(f"{source_name(file)} holds no text; give some to score")
    settings = model.keywords()
    name = settings.pop("model")
    if base is not None:
        terminal.print_result(*_against_base(text, name, settings, base, second_half, verbose), as_json)
        return

    from sluice.commands.evaluate import perplexity as tool

    with load_engine(name, **tool.with_window(name, settings)) as engine:
        result = tool.perplexity(engine, text, second_half=second_half)
        terminal.print_result(asdict(result), {"Perplexity": _figure(result)} | _extent(result), as_json)
        if verbose:
            report.note_layer_times(engine)


def _against_base(
    text: str, name: str, settings: dict[str, Any], base: str, second_half: bool, verbose: bool
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the JSON fields and the table's rows."""

    from sluice.commands.evaluate.divergence import Variant, divergences

    load = partial(load_engine, timed=verbose)
    (result,) = divergences(base, [Variant(name, settings)], text, second_half=second_half, load=load)
    fields = asdict(result)
    own, theirs = fields.pop("model"), fields.pop("base")
    fields |= {f"base_{key}": theirs[key] for key in ("perplexity", "standard_error")}
    rows = {
        "Perplexity": _figure(result.model),
        "Base's perplexity": _figure(result.base),
        "KL divergence": f"{result.kl_divergence:.6f} +/- {result.kl_standard_error:.6f} nats a token",
        "Same top token": f"{result.top_token_agreement:.2%}",
    }
    return own | {"base": base} | fields, rows | _extent(result.model)


def _figure(result: "Perplexity") -> str:
    return f"{result.perplexity:,.4f} +/- {result.standard_error:,.4f}"


def _extent(result: "Perplexity") -> dict[str, str]:
    return {
        "Tokens": f"{result.scored_tokens:,} scored of {result.tokens:,}",
        "Windows": f"{result.windows:,} of up to {result.context:,} tokens",
    }
