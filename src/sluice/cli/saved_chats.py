"""The files of the chat's /save and /load."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from sluice.cli.chat_settings import SETTABLE, checked
from sluice.cli.conversation import Conversation
from sluice.cli.images import is_illustrated
from sluice.cli.session import Message
from sluice.errors import InputError
from sluice.util.atomic import publish
from sluice.util.json_values import parsed_or_none
from sluice.util.text_files import file_text

FORMAT = "sluice-chat"
TEXT_VERSION, IMAGES_VERSION = 1, 2  # A chat without images is saved in the first, which every release reads.
MAX_CHARACTERS = 1 << 30  # A file holds its images.


class SavedChats:
    """Remembers the files that hold the present conversation, since only those are replaced unasked."""

    def __init__(self) -> None:
        self._own: dict[Path, bytes] = {}

    def save(self, name: str, conversation: Conversation, model: str, *, replace: bool) -> Path:
        has_images = any(is_illustrated(question["content"]) for question, _ in conversation.turns)
        fields = {
            "format": FORMAT,
            "version": IMAGES_VERSION if has_images else TEXT_VERSION,
            "model": model,
            "options": {key: value for key, value in conversation.options.items() if key in SETTABLE},
            "messages": conversation.transcript,
        }
        content = (json.dumps(fields, indent=2, ensure_ascii=False) + "\n").encode(errors="replace")
        path = _path(name)
        try:
            if path.exists() and not path.is_file():
                raise InputError(f"{name} is not a file; give /save a file's name")
            if path.exists() and not (replace or self._is_own(path)):
                raise InputError(f"{name} exists; choose another name, or replace it with /save! {name}")
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                (draft := Path(folder) / path.name).touch(0o600)
                draft.write_bytes(content)
                publish(draft, path)
        except OSError as error:
            raise InputError(f"cannot write {name}: {error.strerror}; choose another place") from error
        self._own[path] = content
        return path

    def load(self, name: str) -> tuple[Conversation, str]:
        """Return the conversation, and the model that it was saved with."""
        path = _path(name)
        loaded = _parsed(name, parsed_or_none(file_text(path, MAX_CHARACTERS)))
        self._own = {path: path.read_bytes()} if path.is_file() else {}
        return loaded

    def _is_own(self, path: Path) -> bool:
        return path in self._own and self._own[path] == path.read_bytes()


def _path(name: str) -> Path:
    """Unlike pathlib's, these functions accept an unknown ~user and a loop of links."""
    return Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111


def _parsed(name: str, fields: Any) -> tuple[Conversation, str]:
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise InputError(f"{name} is not a saved chat, or not all of one; give a file that /save wrote")
    if (version := fields.get("version")) not in (TEXT_VERSION, IMAGES_VERSION):
        raise InputError(f"{name} has version {version!r:.20} of the format; upgrade Sluice to load it")
    try:
        match fields:
            case {"model": str(model), "options": dict(options), "messages": list(messages)}:
                return _conversation(checked(options), messages), model
        raise InputError("it lacks its model, options or messages; restore them")
    except InputError as error:
        raise InputError(f"{name} cannot be loaded: {error}") from None


def _conversation(options: dict[str, Any], messages: list[Any]) -> Conversation:
    match messages:
        case [{"role": "system", "content": str(system)}, *_]:
            conversation, start = Conversation(system, options), 1
        case _:
            conversation, start = Conversation(None, options), 0
    for at in range(start, len(messages), 2):
        conversation.turns.append((_message(messages, at, "user"), _message(messages, at + 1, "assistant")))
    return conversation


def _message(messages: list[Any], at: int, role: str) -> Message:
    match messages[at : at + 1]:
        case [{"role": "user", "content": content}] if role == "user" and is_illustrated(content):
            return {"role": role, "content": content}
        case [{"role": found, "content": str()} as message] if found == role:
            kept = {key: message[key] for key in ("role", "content", "reasoning_content") if key in message}
            if isinstance(kept.get("reasoning_content", ""), str):
                return kept
    raise InputError(f"message {at + 1} should be the {role}'s, with text as its content; correct it")
