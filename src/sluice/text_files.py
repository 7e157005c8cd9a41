"""Lines of text from bytes: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, any line ending."""

import codecs
import io
import math
import os
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from sluice.errors import InputError

# UTF-32's marks come first, because the little-endian one begins with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def file_text(path: str | os.PathLike[str], enough: float = math.inf) -> str:
    """All of a file, or its lines until they hold `enough` characters."""
    name, lines = os.fspath(path), []
    try:
        with Path(name).expanduser().open("rb") as file, closing(text_lines(file, name)) as found:
            for line in found:
                lines.append(line)
                if (enough := enough - len(line)) <= 0:
                    break
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}; give the path of a text file") from error
    return "".join(lines)


def text_lines(stream: io.BufferedReader, name: str) -> Generator[str, None, None]:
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
