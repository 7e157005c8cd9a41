"""Reading the user's text from files, standard input and arguments."""

import io
import sys
from collections.abc import Iterator
from typing import cast

from sluice.errors import InputError
from sluice.text_files import file_text, text_lines

STANDARD_INPUT = "-"


def read_text(source: str) -> str:
    """All of a file, or of standard input for "-"."""
    return "".join(standard_input_lines()) if source == STANDARD_INPUT else file_text(source)


def standard_input_lines() -> Iterator[str]:
    """Each line as soon as it arrives."""
    if sys.stdin is None:
        raise InputError("standard input is closed; pipe the text in")
    return text_lines(cast(io.BufferedReader, sys.stdin.buffer), "standard input")


def typed_text(text: str) -> str:
    """An argument or a typed line. Python keeps the bytes that it could not decode; read those as UTF-8."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")
