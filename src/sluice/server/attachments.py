"""The images, audio and files in a request, and the notes that stand for those that a model cannot read."""

import base64
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sluice.server.errors import ApiError

PARAGRAPH = "\n\n"
_KINDS = {"image": "An image", "screenshot": "An image", "audio": "A recording", "video": "A video"}
_TEXT_FILE = re.compile(r"data:(?:text/|application/(?:json|xml|(?:x-)?yaml))[^,]{0,200};base64,", re.I)
_IMAGE_FILE = re.compile(r"data:image/(?:png|jpe?g|gif|webp)[;,]", re.I)
_MEDIA = ("base64", "computer_screenshot", "image", "input_audio", "input_image")  # values of "type"
_BOOKKEEPING = ("id", "call_id", "tool_use_id", "caller", "cache_control", "fingerprint", "signature")


@dataclass(frozen=True)
class Attachment:
    """`kind` is worded to start a sentence. An image has its `source`: base64, a data URL, or an address."""

    kind: str
    source: str | None = field(default=None, repr=False)

    def note(self, reason: str = "you can read only text") -> str:
        return f"[{self.kind} was left out here because {reason}. Say so if it matters.]"

    def __str__(self) -> str:
        return self.note()


@dataclass
class Mixed:
    """Text with attachments. What becomes of those is known only once the model is loaded."""

    pieces: Sequence["Piece"]
    separator: str
    removable: str | None = None  # the field of an image that its sender can still take out

    def __str__(self) -> str:
        return self.separator.join(map(str, self.pieces))


Piece = str | Attachment | Mixed


def joined(pieces: Iterable[Piece], separator: str = PARAGRAPH) -> str | Mixed:
    mixed = Mixed(list(filter(None, pieces)), separator)
    return str(mixed) if all(isinstance(piece, str) for piece in mixed.pieces) else mixed


def attachment(part_type: str) -> Attachment:
    """Returns a part that no model is given. Every protocol names the medium in the type: `input_audio`."""
    return Attachment(next((kind for word, kind in _KINDS.items() if word in part_type), "A file"))


def image(source: object) -> Attachment:
    """Takes a string, or an object that holds one. Nothing is refused yet, as a text model ignores it."""
    if isinstance(source, Mapping):
        source = source.get("data") or source.get("url")
    return Attachment(_KINDS["image"], source if isinstance(source, str) else "")


def file_piece(name: str, data: str) -> Piece:
    """Returns the text of a file that was sent as a data URL, or an attachment if it is not UTF-8 text."""
    other = Attachment("A file", data if _IMAGE_FILE.match(data) else None)
    if not (header := _TEXT_FILE.match(data)):
        return other
    try:
        text = base64.b64decode(data[header.end() :]).decode("utf-8-sig")
    except ValueError:
        return other
    return f"{name}\n\n{text}" if name else text


def refuse_attached(messages: Sequence[Mapping[str, Any]], pieces: Iterable[Piece], param: str) -> None:
    """Refuses an attachment among `pieces`, which are those of the last message of a request without tools.

    The sender of such a request can still remove it. An agent cannot: it sends its history again with every
    request, so a refusal there would end the session. An image is only marked, as the model may see it.
    """
    for index, piece in enumerate(pieces):
        if isinstance(piece, Attachment):
            place = f"{param}[{index}]"
            if piece.source is None:
                message = (
                    f"{place} is {piece.kind.lower()}; the model cannot read it, so send text in its place"
                )
                raise ApiError(400, message, "unsupported_value", place)
            if isinstance(content := messages[-1]["content"], Mixed):
                content.removable = content.removable or place


def record_text(record: object) -> str:
    """Returns the input or result of another server's built-in tool, without media or encrypted fields."""
    readable = _readable(record)
    return readable if isinstance(readable, str) else json.dumps(readable, ensure_ascii=False)


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, Mapping):
        return value
    kind = str(value.get("type"))
    if kind in _MEDIA:
        return str(attachment(kind))
    return {
        name: _readable(member)
        for name, member in value.items()
        if member is not None and name not in _BOOKKEEPING and not name.startswith("encrypted_")
    }
