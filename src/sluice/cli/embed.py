"""`sluice embed`: the vector of each text, or its score for a query."""

from itertools import islice
from typing import Annotated

import typer

from sluice.cli import terminal
from sluice.cli.options import ModelOptions, Verbose, refuse_given
from sluice.cli.text_input import input_is_redirected, standard_input_lines, typed_text
from sluice.errors import ContextError, InputError

LINES_AT_ONCE = 1024


def embed(
    *,
    texts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TEXT]...", help="The texts (each line of standard input).", show_default=False
        ),
    ] = None,
    model: ModelOptions,
    query: Annotated[
        str | None, typer.Option("--query", metavar="TEXT", help="With a reranker, score the texts for this.")
    ] = None,
    dimensions: Annotated[
        int | None, typer.Option("--dimensions", metavar="N", min=1, help="Shorten each vector to N numbers.")
    ] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut a text that is too long.")] = False,
    verbose: Verbose = False,
) -> None:
    """Print a line of JSON for each text: its embedding, or with --query its score."""
    if query is not None:
        refuse_given({"--dimensions": dimensions}, "with --query")
    if not texts and not input_is_redirected():
        raise InputError("no text was given; give some in quotes, or pipe in one text a line")
    remaining = (
        map(typed_text, texts) if texts else (line.removesuffix("\n") for line in standard_input_lines())
    )
    with model.load() as engine:
        if (engine.task == "rerank") != (query is not None) and engine.task != "generate":
            remedy = "a reranker; give --query" if query is None else "no reranker; leave --query out"
            raise InputError(f"{engine.name} is {remedy}")
        done = 0
        while batch := list(islice(remaining, LINES_AT_ONCE)):
            try:
                if query is None:
                    vectors = engine.embed(batch, dimensions=dimensions, truncate=truncate).vectors
                    results = [{"embedding": vector.tolist()} for vector in vectors]
                else:
                    scores = engine.rerank(typed_text(query), batch, truncate=truncate).scores
                    results = [{"score": score} for score in scores]
            except ContextError as error:
                raise ContextError(f"after {done:,} texts, {error}" if done else error) from None
            for index, result in enumerate(results, done):
                terminal.print_json({"index": index, **result})
            done += len(batch)
