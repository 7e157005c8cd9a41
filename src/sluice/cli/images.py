"""Puts images into a message as data URLs, which the engine, a server and a saved chat all take."""

import base64
import mimetypes
import os
from collections.abc import Sequence
from pathlib import Path

from sluice.cli.session import Message
from sluice.errors import InputError

MAX_BYTES = 48 << 20  # In base64, this fills the largest body that a server takes.
LEFT_OUT = "[An image was left out here because you can read only text.]"


def read_image(name: str) -> str:
    """Return the file as a data URL. Whether it is a sound image is for the engine to say."""
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111 (pathlib's may raise)
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot read {name}: {reason}; give the path of an image file") from error
    if not 0 < len(content) <= MAX_BYTES:
        fault = f"is over {MAX_BYTES >> 20} MiB; give a smaller" if content else "is empty; give an"
        raise InputError(f"{name} {fault} image")
    media_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def user_message(text: str, images: Sequence[str] = ()) -> Message:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def text_of(message: Message, image: str) -> str:
    """Return a message's text, with a line that reads `image` in the place of each image."""
    if isinstance(content := message["content"], str):
        return content
    return "\n".join(part.get("text", image) for part in content)


def is_illustrated(content: object) -> bool:
    """Return whether this is content that `user_message` makes of images. Such content names no file."""
    match content:
        case [_, *_, {"type": "text", "text": str()}]:
            return all(map(_is_image, content[:-1]))
    return False


def _is_image(part: object) -> bool:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}, **others}:
            return url.startswith("data:") and not others
    return False
