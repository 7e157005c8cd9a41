"""Reading the user's text: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, any line ending."""

import codecs
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from sluice.errors import InputError

STANDARD_INPUT = "-"
# UTF-32's marks come first, because the little-endian one begins with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def read_text(source: str) -> str:
    """All of a file, or of standard input for "-"."""
    if source == STANDARD_INPUT:
        return "".join(standard_input_lines())
    try:
        with Path(source).expanduser().open("rb") as file:
            return "".join(_lines(file, source))
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}; give the path of a text file") from error


def standard_input_lines() -> Iterator[str]:
    """Each line as soon as it arrives."""
    if sys.stdin is None:
        raise InputError("standard input is closed; pipe the text in")
    return _lines(cast(io.BufferedReader, sys.stdin.buffer), "standard input")


def typed_text(text: str) -> str:
    """An argument or a typed line. Python keeps the bytes that it could not decode; read those as UTF-8."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def _lines(stream: io.BufferedReader, name: str) -> Iterator[str]:
    if not (head := stream.peek(4)):
        return
    reader = io.TextIOWrapper(stream, encoding=_encoding(head))
    try:
        for line in reader:
            if "\0" in line:
                raise InputError(f"{name} holds NUL bytes, so it is not text; give plain UTF-8 text")
            yield line
    except UnicodeError as error:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text; save or convert it as UTF-8") from error
    finally:
        reader.detach()


def _encoding(head: bytes) -> str:
    for marks, encoding in _MARKS.items():
        if head.startswith(marks):
            return encoding
    # Unmarked UTF-16 shows in the zero half of every ASCII character.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
