"""Gives a conversation's images to a model that sees them, and notes to one that does not."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count, groupby
from typing import Any

from sluice.catalog import Details
from sluice.engine.engine import Engine
from sluice.errors import InputError
from sluice.server.attachments import Mixed, Piece
from sluice.server.errors import ApiError
from sluice.server.models.served import ServedModel, details_of
from sluice.text.template.images import MAX_IMAGES
from sluice.util.data_urls import DATA_URL, decoded_file

Messages = Sequence[Mapping[str, Any]]


def described(served: ServedModel, sees_images: bool | None = None) -> Details:
    """Reads the disk. A loaded engine's `sees_images` decides, since not every device runs every tower."""
    details = details_of(served)
    if sees_images is None:
        sees_images = details.sees_images or bool(served.settings.get("mmproj"))
    return replace(details, sees_images=sees_images)


def readable(messages: Messages, engine: Engine) -> Messages:
    """Returns the messages as the engine takes them. It decodes base64, so use a worker thread."""
    numbers = count(1)

    def content(mixed: Mixed, role: str) -> str | list[dict[str, Any]]:
        if engine.sees_images:
            return [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
                for part in _parts(mixed, role, numbers, engine)
            ]
        if place := mixed.removable:
            raise ApiError(
                400, f"{place} is an image, but {engine.image_refusal}", "unsupported_value", place
            )
        return str(mixed)

    return [
        {**each, "content": content(each["content"], each["role"])}
        if isinstance(each["content"], Mixed)
        else each
        for each in messages
    ]


def _parts(piece: Piece, role: str, numbers: Iterator[int], engine: Engine) -> list[str | bytes]:
    """Returns runs of text and the files of images, in their order."""
    if isinstance(piece, str):
        return [piece]
    if isinstance(piece, Mixed):
        inner = chain.from_iterable(_parts(each, role, numbers, engine) for each in piece.pieces)
        runs = (
            [piece.separator.join(map(str, run))] if kind is str else run
            for kind, run in groupby(inner, type)
        )
        return list(chain.from_iterable(runs))
    if piece.source is None:
        return [piece.note("you can read only text and images")]
    if role not in ("user", "tool"):
        return [piece.note("you see only the images of the user and of tools")]
    number = next(numbers)
    if role == "user":
        return [_file(piece.source, number)]
    try:
        file = _file(piece.source, number)
        if number <= MAX_IMAGES:  # Too many are refused without decoding them all.
            engine.check_image(file)
    except (ApiError, InputError):  # An agent resends its tools' results, so a refusal would end its session.
        return [piece.note("it is damaged, too large, or not the file of a picture")]
    return [file]


def _file(source: str, number: int) -> bytes:
    """An address or a path is never followed."""
    with suppress(ValueError):
        if file := decoded_file(source):
            return file
    header = DATA_URL.match(source)
    fault = (
        "is not valid base64" if header else "is not base64, and this server opens no URL, path or file id"
    )
    raise ApiError(400, f"image {number} {fault}; send the bytes of its file in base64", "invalid_image")
