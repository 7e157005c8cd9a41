"""Reads the user's text from files, standard input and arguments."""

import io
import sys
from collections.abc import Iterator
from typing import cast

from sluice.errors import InputError
from sluice.portability.console import is_ready, is_terminal
from sluice.util.text_files import file_text, stream_text, text_lines

STANDARD_INPUT = "-"
MAX_CHARACTERS = 32_000_000  # the longest text that a command holds whole


def source_name(source: str) -> str:
    return "standard input" if source == STANDARD_INPUT else source


def read_text(source: str) -> str:
    """Return all of a file, or of standard input for "-"."""
    if len(text := read_start(source, MAX_CHARACTERS + 1)) > MAX_CHARACTERS:
        raise InputError(f"{source_name(source)} has over {MAX_CHARACTERS:,} characters; give a shorter text")
    return text


def read_start(source: str, most: int) -> str:
    """Return the first `most` characters of what `read_text` would, and read little beyond them."""
    if source == STANDARD_INPUT:
        return stream_text(_standard_input(), source_name(source), most)
    return file_text(source, most)


def standard_input_lines() -> Iterator[str]:
    """Yield each line as soon as it arrives."""
    return text_lines(_standard_input(), source_name(STANDARD_INPUT))


def is_interactive() -> bool:
    return sys.stdin is not None and is_terminal(sys.stdin)


def input_is_redirected() -> bool:
    return sys.stdin is not None and not is_terminal(sys.stdin)


def has_input(*, wait: bool) -> bool | None:
    """Return whether standard input holds anything. Without `wait`, return None while a pipe is silent."""
    stream = _standard_input()
    try:
        if wait or is_ready(stream):
            return bool(stream.peek(1))
    except OSError:  # nohup leaves a standard input that cannot be read.
        return False
    return None


def _standard_input() -> io.BufferedReader:
    if sys.stdin is None:
        raise InputError("standard input is closed; pipe the text in")
    return cast(io.BufferedReader, sys.stdin.buffer)


def typed_text(text: str) -> str:
    """Repair an argument or a typed line: read the bytes that Python could not decode as UTF-8."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
