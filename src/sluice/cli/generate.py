"""`sluice generate`: one prompt, one answer."""

import sys
from typing import Annotated

import typer

from sluice.cli import report, terminal
from sluice.cli.options import Json, ModelOptions, SamplingOptions, System, Verbose
from sluice.cli.text_input import STANDARD_INPUT, read_text, typed_text
from sluice.errors import InputError


def generate(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help='The text, or "-" to read standard input.')],
    model: ModelOptions,
    sampling: SamplingOptions,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    system: System = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Answer one prompt."""
    text = read_text(prompt).removesuffix("\n") if prompt == STANDARD_INPUT else typed_text(prompt)
    if not text:
        raise InputError('the prompt is empty; give some text, or pipe it in with "-"')
    if raw and system is not None:
        raise InputError("--system needs the chat template, which --raw turns off; leave one of them out")
    options = sampling.keywords() | {"reuse_prefix": False}  # no prompt follows, so keep no snapshot

    with model.load() as engine:
        if not (raw or engine.has_chat_template or system is not None):
            terminal.note("This model has no chat template, so the prompt is continued as with --raw.")
            raw = True
        if raw:
            answer = engine.stream(text, **options)
        else:
            opening = [] if system is None else [("system", typed_text(system))]
            answer = engine.stream_chat([*opening, ("user", text)], **options)
        if as_json:
            answer.wait()
            terminal.print_json(report.answer_fields(answer))
        else:
            for piece in answer:
                print(piece, end="", flush=True)
            print(flush=True)
        if verbose or sys.stderr.isatty():
            report.note_if_cut_short(engine, answer, remedy="raise -c")
            terminal.note(report.answer_summary(answer))
        if verbose:
            report.note_layer_times(engine)
