"""Writes to the user. Results go to standard output and all else to standard error, as plain text."""

import io
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

from sluice.portability.console import takes_styles, write_as_posix_does

# A terminal obeys control characters, so it is shown their pictures. A carriage return could hide a line.
_HARMLESS = (
    {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\t\n"}
    | dict.fromkeys(range(0x7F, 0xA0), "\ufffd")
    | {ord("\r"): ""}
)


def write(text: str, stream: TextIO | None = None, end: str = "\n") -> None:
    """Print text that Sluice did not write, such as a model's. A file or a pipe gets it unchanged."""
    stream = stream or sys.stdout
    print(_harmless(text, stream), end=end, file=stream, flush=True)


def note(text: str, end: str = "\n") -> None:
    """Say something about the work, dimmed where the terminal allows."""
    print(_styled(_harmless(text, sys.stderr), "2"), end=end, file=sys.stderr, flush=True)


def error(message: str) -> None:
    print(
        _styled("error:", "1;31"), *_harmless(message, sys.stderr).splitlines(), file=sys.stderr, flush=True
    )


def warning(message: Warning | str, *where: object) -> None:
    """Print a warning. This replaces `warnings.showwarning`, which adds a line of source."""
    print(_styled("warning:", "1;33"), _harmless(str(message), sys.stderr), file=sys.stderr, flush=True)


def print_json(fields: Mapping[str, object]) -> None:
    print(json.dumps(fields))


def print_result(fields: Mapping[str, object], rows: Mapping[str, str], as_json: bool) -> None:
    print(json.dumps(fields) if as_json else table(rows))


def table(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{label:<{width}}  {value}" for label, value in rows.items())


def columns(rows: Sequence[Mapping[str, str]]) -> str:
    """Lay out the rows under their keys as titles: a column of labels, then columns of figures."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, rest, widths)]) for label, *rest in lines)


def section(title: str, rows: Mapping[str, str]) -> str:
    return f"{title}\n" + table({f"  {label}": value for label, value in rows.items()})


def _harmless(text: str, stream: TextIO) -> str:
    return text.translate(_HARMLESS) if stream.isatty() else text


def _styled(text: str, code: str) -> str:
    plain = os.environ.get("NO_COLOR") or not takes_styles(sys.stderr)
    return text if plain else f"\x1b[{code}m{text}\x1b[0m"


def tolerate_any_output() -> None:
    """Discard what is written to a closed stream, and print "?" for a character that an encoding lacks."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
        write_as_posix_does(getattr(sys, name))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Input is read as UTF-8 whatever the locale, so answer in it unless something else was asked for.
        chosen = os.environ.get("PYTHONIOENCODING") or (
            sys.stdout.isatty() and sys.stdout.encoding != "ascii"
        )
        sys.stdout.reconfigure(encoding=None if chosen else "utf-8", errors="replace")


def drop_unwritable_output() -> None:
    """After a closed pipe or a full disk, keep the interpreter's last flush from failing again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
