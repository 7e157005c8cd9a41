"""`sluice perplexity`: how well a model predicts a text."""

from dataclasses import asdict
from typing import Annotated

import typer

from sluice.cli import report, terminal
from sluice.cli.options import Json, ModelOptions, Verbose
from sluice.cli.text_input import STANDARD_INPUT, read_text
from sluice.errors import InputError


def perplexity(
    file: Annotated[str, typer.Argument(metavar="FILE", help='A text file, or "-" for standard input.')],
    model: ModelOptions,
    second_half: Annotated[
        bool,
        typer.Option("--second-half", help="Score only each window's second half, as llama-perplexity does."),
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure perplexity on a text, in windows of the context's length."""
    if not (text := read_text(file)).strip():
        name = "standard input" if file == STANDARD_INPUT else file
        raise InputError(f"{name} holds no text; give some to score")

    from sluice.tools import perplexity as tool

    with model.load() as engine:
        result = tool.perplexity(engine, text, second_half=second_half)
        if as_json:
            terminal.print_json(asdict(result))
        else:
            rows = {
                "Perplexity": f"{result.perplexity:,.4f} +/- {result.standard_error:,.4f}",
                "Tokens": f"{result.scored_tokens:,} scored of {result.tokens:,}",
                "Windows": f"{result.windows:,} of up to {result.context:,} tokens",
            }
            print(terminal.table(rows))
        if verbose:
            report.note_layer_times(engine)
