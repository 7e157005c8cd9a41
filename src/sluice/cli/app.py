"""The table of commands, and the one place where a failure becomes a line and an exit code."""

import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from inspect import signature
from itertools import pairwise, takewhile
from typing import Annotated, Any

import typer

from sluice.cli import (
    chat,
    convert,
    embed,
    generate,
    hardware,
    models,
    moeify,
    perplexity,
    plan,
    ps,
    run,
    serve,
    terminal,
    train_draft,
)
from sluice.cli.bench import command as bench
from sluice.cli.options import with_groups
from sluice.commands.version import installed_version
from sluice.errors import InputError, SluiceError
from sluice.portability.console import is_closed_pipe

COMMANDS = (
    run.run,
    chat.chat,
    generate.generate,
    embed.embed,
    serve.serve,
    models.pull,
    models.list_,
    models.show,
    models.rm,
    ps.ps,
    bench.bench,
    convert.convert,
    convert.verify,
    moeify.moeify,
    train_draft.train_draft,
    perplexity.perplexity,
    plan.plan,
    hardware.hardware,
)
INTERRUPTED = 130
# Click's UsageError. Newer releases of typer carry a private copy of click, so it has no import path.
UsageError: Any = typer.BadParameter.__base__


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit code: 1 for a failure, 2 for bad input."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    terminal.tolerate_any_output()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = terminal.warning  # type: ignore[assignment]
            code = _dispatch(words)
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except Exception as error:
        if is_closed_pipe(error):
            return 1
        if {"-v", "--verbose"}.intersection(takewhile("--".__ne__, words)):
            traceback.print_exc()
        terminal.error(_explain(error, words))
        return 2 if isinstance(error, InputError | UsageError) else 1
    finally:
        terminal.drop_unwritable_output()
    return code or 0


def _dispatch(words: list[str]) -> int | None:
    """Typer imports pydantic and builds a validator for every flag, which `run` and `ps` have no time for.

    So they go without it when they have no flags, and otherwise only the command that is named is built.
    """
    match words:
        case ["ps"]:
            return _call(ps.ps)
        case ["run", model, *prompt] if not any(word.startswith("-") for word in words):
            return _call(run.run, model=model, words=prompt)
    commands = {command.__name__.strip("_").replace("_", "-"): command for command in COMMANDS}
    app = _build({words[0]: commands[words[0]]} if words and words[0] in commands else commands)
    return app.main(_command_first(words, app.commands), "sluice", standalone_mode=False)


def _call(command: Callable[..., None], **arguments: Any) -> int:
    flattened = with_groups(command)
    try:
        flattened(
            **{name: each.default for name, each in signature(flattened).parameters.items()} | arguments
        )
    except typer.Exit as ending:
        return ending.exit_code
    return 0


def _build(commands: Mapping[str, Callable[..., None]]) -> Any:
    app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(_top_level)
    for name, command in commands.items():
        app.command(name)(with_groups(command))
    return typer.main.get_command(app)


def _print_version(asked: bool) -> None:
    if asked:
        print("sluice", installed_version())
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run open language models on this machine.

    `sluice -m MODEL` is short for `sluice chat -m MODEL`, and `sluice --hardware` for `sluice hardware`.
    `sluice -m MODEL --serve` is `sluice serve -m MODEL`.
    """


def _command_first(words: list[str], commands: Mapping[str, Any]) -> list[str]:
    """Let flags come before the command, and take flags with no command to mean `chat`."""
    if not words or words[0] == "help":
        return [*words[1:], "--help"]
    if words[0] in ("-h", "--help", "--version") or not words[0].startswith("-"):
        return words
    options = [*commands["chat"].params, *commands["serve"].params]
    valued = {name for option in options if not option.is_flag for name in option.opts}
    for at, word in enumerate(words):
        is_value = at > 0 and words[at - 1] in valued
        if not is_value and (word in commands or word in ("--hardware", "--serve")):
            return [word.removeprefix("--"), *words[:at], *words[at + 1 :]]
    return ["chat", *words]


def _explain_usage(error: Any, words: list[str]) -> str:
    message = error.format_message().rstrip(".?")
    flags = getattr(getattr(error, "param", None), "opts", ())
    given = [value for flag, value in pairwise(words) if flag in flags]
    if given and given[-1] not in message:  # Newer releases of typer leave the value out.
        message += f" (got {given[-1]!r})"
    if "extra argument" in message:
        message += "; put -m before a model, and quotes around text with spaces"
    return f"{message}; see `{error.ctx.command_path if error.ctx else 'sluice'} --help`"


def _explain(error: Exception, words: list[str]) -> str:
    if isinstance(error, UsageError):
        return _explain_usage(error, words)
    if isinstance(error, SluiceError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller model, -q, or a shorter context (-c)"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"unexpected {type(error).__name__}: {error} (-v shows the traceback)"
