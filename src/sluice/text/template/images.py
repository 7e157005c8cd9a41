"""Takes a conversation's images through its chat template, and finds their places among the tokens.

While the conversation is shaped and rendered, an image is a secret mark in its message's text. The marks
become tokens last of all, so nothing that a user writes can stand for an image.
"""

import re
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from sluice.errors import ContextError, InputError
from sluice.text.template.chat_prompt import ImageRun, Tokenized
from sluice.text.template.messages import Message
from sluice.text.template.template import Template
from sluice.text.tokenizer.tokenizer import Tokenizer
from sluice.util.data_urls import DATA_URL, decoded_file
from sluice.vision import Picture, Vision

MAX_IMAGES = 64
_INDEX_DIGITS = 2
_ROLES_WITH_PARTS = (("user", "tool"), ("user",))  # The second is for a template that fails on the first.


class ChatImages:
    """The images of one conversation."""

    def __init__(self, vision: Vision | str, tokenizer: Tokenizer) -> None:
        """In place of a `vision`, a model that sees no images has the reason."""
        self._vision, self._tokenizer = vision, tokenizer
        self._secret = f"{secrets.randbits(128):039}"  # Digits survive a template's tojson, upper and trim.
        self._sources: list[object] = []
        self._pictures: list[Picture] = []

    def __bool__(self) -> bool:
        return bool(self._sources)

    def mark(self, source: object) -> str:
        """Note one more image, and return the text that stands for it."""
        if isinstance(self._vision, str):
            raise InputError(self._vision)
        if len(self._sources) == MAX_IMAGES:
            raise ContextError(f"the conversation has over {MAX_IMAGES} images; leave out the earlier ones")
        self._sources.append(source)
        return self._mark(len(self._sources) - 1)

    def read(self) -> None:
        """Check every image, and learn its size."""
        for number, source in enumerate(self._sources, 1):
            try:
                self._pictures.append(self._seeing.prepare(_content(source)))
            except InputError as error:
                raise (InputError(f"image {number}: {error}") if self._sources[1:] else error) from None

    def render(self, template: Template, variables: Mapping[str, Any]) -> str:
        """Give the template its images as parts, if it prints those, to place them as in training."""
        for roles in _ROLES_WITH_PARTS if self and not template.in_go else ():
            marks: list[str] = []
            messages = [
                self._with_parts(message, marks) if message["role"] in roles else message
                for message in variables["messages"]
            ]
            with suppress(InputError):
                between = template.render({**variables, "messages": messages}).split(self._seeing.marker)
                if len(between) == len(marks) + 1:
                    return "".join(chain(*zip_longest(between, marks, fillvalue="")))
        return template.render(variables)

    def check_printed(self, template: Template, text: str) -> None:
        if not all(self._mark(index) in text for index in range(len(self._sources))):
            raise InputError(f"{template.title} drops a message that has an image; leave that image out")

    def without_marks(self, text: str) -> str:
        return "".join(self._split(text)[::2])

    def tokenize(self, text: str) -> Tokenized:
        """Tokenize rendered text. A template prints the BOS itself."""
        pending, *rest = self._split(text)
        tokens: list[int] = []
        runs: list[ImageRun] = []
        for index, after in zip(rest[::2], rest[1::2], strict=True):
            picture, placeholder, first = self._pictures[int(index)], self._seeing.placeholder, 0
            opening, *pieces = re.split(f"((?:{re.escape(placeholder)})+)", picture.text)
            pending += opening
            for run, following in zip(pieces[::2], pieces[1::2], strict=True):
                tokens += self._tokenizer.encode(pending, special=False)
                runs.append(ImageRun(len(tokens), count := len(run) // len(placeholder), picture, first))
                tokens += [self._tokenizer.embedded_id(placeholder) or 0] * count
                pending, first = following, first + count
            pending += after
        last = self._tokenizer.encode(pending, special=False)
        return Tokenized(tokens + last if tokens else last, runs)

    @property
    def _seeing(self) -> Vision:
        assert not isinstance(self._vision, str)
        return self._vision

    def _mark(self, index: int) -> str:
        return f"{self._secret}{index:0{_INDEX_DIGITS}}"

    def _split(self, text: str) -> list[str]:
        """Return the texts around the marks, and between each two the index of an image."""
        return re.split(f"{self._secret}([0-9]{{{_INDEX_DIGITS}}})", text) if self else [text]

    def _with_parts(self, message: Message, marks: list[str]) -> Message:
        """Each text is escaped again, since a template may join those on both sides of an image."""
        pieces = self._split(message["content"])
        if len(pieces) == 1:
            return message
        escape = self._tokenizer.escape_markup if message["role"] == "tool" else self._tokenizer.escape
        marks += (self._mark(int(index)) for index in pieces[1::2])
        parts = [
            {"type": "image"} if at % 2 else {"type": "text", "text": escape(piece)}
            for at, piece in enumerate(pieces)
            if piece
        ]
        return {**message, "content": parts}


def _content(source: object) -> Any:
    """Return a file's bytes or a Pillow image. A string may be a stranger's, so it opens nothing."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Path):
        try:
            return source.read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror}; check the image's path") from None
    if isinstance(source, str) and DATA_URL.match(source):
        try:
            return decoded_file(source)
        except ValueError:
            raise InputError("the image's data: URL is not valid base64; encode the file again") from None
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        return source
    raise InputError(
        f"{source!r:.80} is not an image, and Sluice fetches no URL; "
        "give the file's bytes, a data: URL, a pathlib.Path or a PIL image"
    )
